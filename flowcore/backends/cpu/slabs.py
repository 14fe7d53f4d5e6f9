"""Cuts kernels along an axis, so that a loop can run several of them on one slab of their buffers in each turn."""

from __future__ import annotations

import math
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

from flowcore.backends.cpu.lanes import blocked, layout_for
from flowcore.compiler.kernel import Buffer, Element, Kernel, Layout, Layouts, Slab
from flowcore.compiler.split import split_fold
from flowcore.symbolic.index import Axis, Index, with_item

MIN_REUSE = 6
"""A product that uses each operand fewer times than this waits for its loads."""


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
    _members: dict[tuple[Axis, int], Member | None] = field(default_factory=dict)

    @cached_property
    def writes(self) -> set[Buffer]:
        return {element.buffer for element, _ in self.kernel.stores}

    @property
    def lane_axis(self) -> Axis | None:
        folded = self.kernel.fold.axes if self.kernel.fold else ()
        return next((axis for axis in (*self.kernel.axes, *folded) if axis.name == self.lane), None)

    def ways(self, turns: int, layouts: Layouts) -> Iterator[Member]:
        """Yield each way in which the kernel can be cut into so many turns."""
        for axis in (*self.kernel.axes, *(self.kernel.fold.axes[:1] if self.kernel.fold else ())):
            if axis.size % turns == 0:
                if (axis, turns) not in self._members:
                    self._members[axis, turns] = self._cut(axis, turns, layouts)
                if member := self._members[axis, turns]:
                    yield member

    def _cut(self, axis: Axis, turns: int, layouts: Layouts) -> Member | None:
        if not self.lanes or (axis == self.lane_axis and axis.size // turns % self.lanes):
            return None
        for factor in self.kernel.factors:
            readers = [each for each in self.kernel.axes if each not in factor.axes]
            if axis in readers and math.prod(each.size for each in readers) < MIN_REUSE * turns:
                return None
        whole, merge = self, None
        if axis not in self.kernel.axes:
            first, rest = split_fold(self.kernel, axis.size // turns)
            ((totals, _),) = first.stores
            layouts[totals.buffer] = layout_for(totals, self.lane_axis, self.lanes)
            whole, axis, merge = Fitted(first, self.lane, self.lanes), first.axes[0], Fitted(rest)
        cuts = _cuts(whole.kernel, axis, turns, layouts)
        return None if cuts is None else Member(whole, axis, cuts, merge)


def _cuts(kernel: Kernel, axis: Axis, turns: int, layouts: Layouts) -> dict[Buffer, Cut | None] | None:
    """Return how the buffers are cut along with `axis`, or None if the turns would differ in more than addresses."""
    if any(axis in index.axes for index in kernel.conditions):
        return None
    turn, within = Axis("turn", turns), Axis(axis.name, axis.size // turns)
    values, cuts = {axis: Index.of(turn) * within.size + Index.of(within)}, dict[Buffer, Cut | None]()
    for element in kernel.elements:
        buffer, cut = element.buffer, None
        at = {dim: index.substitute(values) for dim, index in enumerate(element.at) if axis in index.axes}
        if dims := [dim for dim in at if turn in at[dim].axes]:
            cut, layout = Cut(dims[0], at[dims[0]].stride(turn) or 0), layouts[buffer]
            first = at[cut.dim].substitute({turn: Index.of(0)})
            fits = first.low >= 0 and first.high < cut.size <= buffer.shape[cut.dim] // turns
            if len(dims) > 1 or not fits or (cut.dim == layout.lane_dim and cut.size % layout.lanes):
                return None
        if cuts.setdefault(buffer, cut) != cut:
            return None
    return cuts


def one_turn(members: Sequence[Member], turns: int, private: Container[Buffer], layouts: Layouts) -> Iterator[Fitted]:
    """Yield the kernels of a turn. A buffer that is `private` to the loop shrinks to the size of one slab."""
    made: dict[tuple[Buffer, Cut], Buffer] = {}
    for whole, axis, cuts, _ in members:
        for buffer, cut in cuts.items():
            if cut and (buffer, cut) not in made:
                old = layouts[buffer]
                part, layout = _shrunk(buffer, old, cut, turns) if buffer in private else _slab(buffer, old, cut)
                made[buffer, cut], layouts[part] = part, layout
        within = Axis(axis.name, axis.size // turns)
        axes = [within if each == axis else each for each in whole.kernel.axes if each != axis or within.size > 1]
        kernel = replace(whole.kernel.substitute({axis: Index.of(within)}), axes=tuple(axes))
        yield Fitted(_on(kernel, {b: made[b, cut] for b, cut in cuts.items() if cut}), whole.lane, whole.lanes)


def _shrunk(whole: Buffer, layout: Layout, cut: Cut, turns: int) -> tuple[Buffer, Layout]:
    spare = whole.shape[cut.dim] - turns * cut.size  # It keeps neighbours out of the same cache sets.
    shape = with_item(whole.shape, cut.dim, cut.size + spare)
    layout = Layout.dense(shape) if layout.lane_dim is None else blocked(shape, layout.lane_dim, layout.lanes)
    return Buffer(shape, whole.dtype), layout


def _slab(whole: Buffer, layout: Layout, cut: Cut) -> tuple[Buffer, Layout]:
    shape = with_item(whole.shape, *cut)
    return Slab(shape, whole.dtype, whole, layout.step(*cut)), replace(layout, shape=shape)


def _on(kernel: Kernel, instead: Mapping[Buffer, Buffer]) -> Kernel:
    return kernel.map_elements(lambda element: Element(instead.get(element.buffer, element.buffer), element.at))
