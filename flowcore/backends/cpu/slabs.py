"""Cuts kernels along an axis, so that a loop can run several of them on one slab of their buffers in each turn."""

from __future__ import annotations

import math
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from typing import NamedTuple

from flowcore.backends.cpu.lanes import blocked, layout_for
from flowcore.compiler.kernel import Buffer, Element, Kernel, Layout, Layouts, Slab
from flowcore.compiler.split import split_fold
from flowcore.symbolic.index import Axis, Index, with_item

MIN_REUSE = 6
"""A product that uses each operand fewer times than this waits for its loads."""


class Turns(NamedTuple):
    """Each turn takes `each` of the `whole` equal parts of an axis. What is left over runs after the loop."""

    whole: int
    each: int = 1

    @property
    def full(self) -> int:
        return self.whole // self.each

    def share(self, axis: Axis) -> int:
        return axis.size // self.whole * self.each


class Cut(NamedTuple):
    """Along `dim`, turn n reaches no element of a buffer but the `size` from n * size on."""

    dim: int
    size: int


class Member(NamedTuple):
    """A kernel as part of a loop."""

    whole: Fitted
    axis: Axis
    cuts: Mapping[Buffer, Cut | None]
    """None stands for a buffer that all turns read alike."""
    merge: Fitted | None
    """If a fold is cut, each turn leaves its totals, and this joins them after the loop."""


@dataclass(eq=False)
class Fitted:
    """A kernel whose buffers are laid out. It has `lanes` along the axis named `lane`, or 0 if that is still open."""

    kernel: Kernel
    lane: str | None = None
    lanes: int = 0
    _members: dict[tuple[Axis, Turns], Member | None] = field(default_factory=dict)

    @property
    def lane_axis(self) -> Axis | None:
        folded = self.kernel.fold.axes if self.kernel.fold else ()
        return next((axis for axis in (*self.kernel.axes, *folded) if axis.name == self.lane), None)

    def ways(self, turns: Turns, layouts: Layouts) -> Iterator[Member]:
        """Yield each way in which the kernel can be cut into these turns."""
        for axis in (*self.kernel.axes, *(self.kernel.fold.axes[:1] if self.kernel.fold else ())):
            if axis.size % turns.whole == 0:
                if (axis, turns) not in self._members:
                    self._members[axis, turns] = self._cut(axis, turns, layouts)
                if member := self._members[axis, turns]:
                    yield member

    def _cut(self, axis: Axis, turns: Turns, layouts: Layouts) -> Member | None:
        if not self.lanes or (axis == self.lane_axis and turns.share(axis) % self.lanes):
            return None
        for factor in self.kernel.factors:
            readers = [each for each in self.kernel.axes if each not in factor.axes]
            if axis in readers and math.prod(each.size for each in readers) < MIN_REUSE * turns.full:
                return None
        whole, merge = self, None
        if axis not in self.kernel.axes:
            first, rest = split_fold(self.kernel, turns.share(axis))
            ((totals, total),) = first.stores
            layouts[totals.buffer] = layout_for(totals, self.lane_axis, self.lanes)
            own = Element(totals.buffer, with_item(totals.at, 0, Index.of(axis) // turns.share(axis)))
            whole, merge = Fitted(replace(self.kernel, stores=((own, total),)), self.lane, self.lanes), Fitted(rest)
        cuts = _cuts(whole.kernel, axis, turns, layouts)
        return None if cuts is None else Member(whole, axis, cuts, merge)


def _cuts(kernel: Kernel, axis: Axis, turns: Turns, layouts: Layouts) -> dict[Buffer, Cut | None] | None:
    """Return how the buffers are cut along with `axis`, or None if the turns would differ in more than addresses."""
    if any(axis in index.axes for index in kernel.conditions):
        return None
    turn, within = Axis("turn", -(-turns.whole // turns.each)), Axis(axis.name, turns.share(axis))
    values, cuts = {axis: Index.of(turn) * within.size + Index.of(within)}, dict[Buffer, Cut | None]()
    for element in kernel.elements:
        buffer, cut = element.buffer, None
        at = {dim: index.substitute(values) for dim, index in enumerate(element.at) if axis in index.axes}
        if dims := [dim for dim in at if turn in at[dim].axes]:
            cut, layout = Cut(dims[0], at[dims[0]].stride(turn) or 0), layouts[buffer]
            first = at[cut.dim].substitute({turn: Index.of(0)})
            reach = max(element.at[cut.dim].high + 1, turns.full * cut.size)
            fits = first.low >= 0 and first.high < cut.size and reach <= buffer.shape[cut.dim]
            if len(dims) > 1 or not fits or (cut.dim == layout.lane_dim and cut.size % layout.lanes):
                return None
        if cuts.setdefault(buffer, cut) != cut:
            return None
    return cuts


def one_turn(
    members: Sequence[Member], turns: Turns, private: Container[Buffer], layouts: Layouts, left_over: bool = False
) -> Iterator[Fitted]:
    """Yield the kernels of a turn. A buffer that is `private` to the loop shrinks to the size of one slab."""
    first, parts = (turns.full, turns.whole % turns.each) if left_over else (0, turns.each)

    @cache
    def slab_of(buffer: Buffer, cut: Cut) -> Buffer:
        layout, size = layouts[buffer], min(cut.size, buffer.shape[cut.dim] - first * cut.size)
        if buffer in private:
            spare = max(buffer.shape[cut.dim] - cut.size * turns.whole // turns.each, 0)  # Against shared cache sets.
            slab = Buffer(shape := with_item(buffer.shape, cut.dim, size + spare), buffer.dtype)
            dim = layout.lane_dim
            layouts[slab] = Layout.dense(shape) if dim is None else blocked(shape, dim, layout.lanes)
        else:
            step = layout.step(*cut)
            slab = Slab(with_item(buffer.shape, cut.dim, size), buffer.dtype, buffer, first * step, step)
            layouts[slab] = replace(layout, shape=slab.shape)
        return slab

    for whole, axis, cuts, _ in members:
        kernel = _shortened(whole.kernel, axis, axis.size // turns.whole * parts)
        slabs = {buffer: slab_of(buffer, cut) for buffer, cut in cuts.items() if cut}
        yield Fitted(_on(kernel, slabs), whole.lane, whole.lanes)


def _shortened(kernel: Kernel, axis: Axis, size: int) -> Kernel:
    def renamed(axes: Sequence[Axis]) -> tuple[Axis, ...]:
        return tuple(short if each == axis else each for each in axes if each != axis or size > 1)

    kernel = kernel.substitute({axis: Index.of(short := Axis(axis.name, size))})
    fold = kernel.fold and replace(kernel.fold, axes=renamed(kernel.fold.axes))
    return replace(kernel, axes=renamed(kernel.axes), fold=fold)


def _on(kernel: Kernel, instead: Mapping[Buffer, Buffer]) -> Kernel:
    return kernel.map_elements(lambda element: Element(instead.get(element.buffer, element.buffer), element.at))
