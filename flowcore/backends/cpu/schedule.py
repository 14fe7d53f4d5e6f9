"""Fits kernels to the CPU, in running order: each takes its inputs as they lie, and lays out its results."""

from collections import ChainMap
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from flowcore.backends.cpu import pairs, tasks, winograd
from flowcore.backends.cpu.addresses import addressed
from flowcore.backends.cpu.cost import Outline, Schedule, best_schedule
from flowcore.backends.cpu.lanes import Choice, blocked, choices, layout_for
from flowcore.backends.cpu.slabs import Fitted
from flowcore.backends.cpu.stages import stages
from flowcore.backends.cpu.target import Target
from flowcore.compiler.kernel import Buffer, Element, Kernel, Layout, Layouts
from flowcore.compiler.plan import Loop
from flowcore.compiler.split import split_fold, split_groups, split_strides, split_terms
from flowcore.symbolic.index import Axis, make_axes, position

HORIZON = 16
"""How many kernels ahead the effect of a layout is followed."""
DIVIDING = 1.1
"""A product that divides an index at every step is this much slower than its estimate."""


def schedule(
    kernels: Sequence[Kernel], layouts: Layouts, target: Target
) -> Iterator[tuple[Kernel, Schedule, Loop | None]]:
    """Yield the kernels that do the work of `kernels`, and add the layouts of the buffers that they write."""
    outside, scheduler, fitted = set(layouts), _Scheduler(kernels, layouts, target), list[Fitted]()
    for scheduler.next, kernel in enumerate(kernels, 1):
        fitted += scheduler.fit(kernel)
    for turns, group in stages(fitted, outside, layouts):
        loop = Loop(turns) if turns > 1 else None
        yield from ((*part, loop) for each in group for part in scheduler.finish(each))


class _Scheduler:
    def __init__(self, kernels: Sequence[Kernel], layouts: Layouts, target: Target) -> None:
        self.layouts, self.target = layouts, target
        self.packed: dict[tuple[Element, Layout], Buffer] = {}
        self.paired: pairs.Copies = {}
        self.kernels, self.next = kernels, 0

    def fit(self, kernel: Kernel) -> Iterator[Fitted]:
        """Choose the lanes and the layouts, with the rewrites and copies that they call for."""
        if parts := split_strides(kernel) or winograd.rewrite(kernel, self.layouts, self.target.vector_bytes // 4):
            for part in parts:
                yield from self.fit(part)
            return
        if self.target.multiplies_pairs and (paired := pairs.rewrite(kernel, self.paired)):
            yield from self._on_pairs(paired)
            return
        kernel = split_groups(kernel)
        choice = self._choose(kernel)
        if (split := split_terms(kernel)) is not kernel:
            other = self._choose(split)
            kernel, choice = (
                (split, other) if self._cycles(other) < DIVIDING * self._cycles(choice) else (kernel, choice)
            )
        for source, layout, _ in choice.packs.values():
            if (source, layout) not in self.packed:
                packed = self.packed[source, layout] = Buffer(layout.shape, source.buffer.dtype)
                self.layouts[packed] = layout
                yield from self.fit(_copy(f"{kernel.name}_pack", source, packed))
        if choice.packs:
            kernel = _reading(kernel, {old: Element(self.packed[new[:2]], new.at) for old, new in choice.packs.items()})
        self.layouts |= choice.layouts
        yield Fitted(kernel, choice.schedule.lane_axis and choice.schedule.lane_axis.name, choice.schedule.lanes)

    def finish(self, fitted: Fitted) -> Iterator[tuple[Kernel, Schedule]]:
        """Choose the loops and the tile, and cut a long fold into parts."""
        kernel = fitted.kernel
        if fitted.lane_axis or fitted.lanes == 1:
            chosen = best_schedule(Outline.of(kernel, self.layouts, {}), fitted.lane_axis, fitted.lanes, self.target)
        else:
            in_place = [choice for choice in choices(kernel, self.layouts, self.target) if not choice.packs]
            chosen = min(in_place, key=self._cycles).schedule
        kernel = addressed(kernel, self.layouts).substitute(chosen.merged) if chosen.merged else kernel
        kernel = replace(kernel, axes=chosen.axes, fold=kernel.fold and replace(kernel.fold, axes=chosen.fold))
        kernel = addressed(kernel, self.layouts, chosen.lane_axis)
        if chunks := tasks.chunks(kernel, chosen):
            yield from self._in_parts(kernel, chosen, chunks)
        else:
            yield kernel, chosen

    def _on_pairs(self, kernel: Kernel) -> Iterator[Fitted]:
        """A copy is blocked as its source is. The product lays out the others, so it is fitted first."""
        copies = {key: copy for key, copy in self.paired.items() if copy not in self.layouts}
        for (source, _), copy in copies.items():
            if (layout := self.layouts[source]).lane_dim is not None:
                self.layouts[copy] = blocked(copy.shape, layout.lane_dim, layout.lanes)
        product = list(self.fit(kernel))
        for (source, dim), copy in copies.items():
            yield from self.fit(pairs.pairing(f"{kernel.name}_pairs", source, dim, copy))
        yield from product

    def _choose(self, kernel: Kernel) -> Choice:
        best, *others = sorted(choices(kernel, self.layouts, self.target), key=self._cycles)
        close = [choice for choice in others if self._cycles(choice) < 2 * self._cycles(best) and kernel.is_contraction]
        return min([best, *close], key=lambda choice: self._cycles(choice) + self._aftermath(choice)) if close else best

    def _cycles(self, choice: Choice) -> float:
        return choice.cycles(self.packed)

    def _aftermath(self, choice: Choice) -> float:
        """The cycles of the kernels that a contraction's result flows through, as far as the next contraction."""
        layouts, cycles = dict(choice.layouts), 0.0
        for kernel in self.kernels[self.next : self.next + HORIZON]:
            if not layouts.keys().isdisjoint(kernel.buffers):
                # A direct product reads any layout alike, but the transform that stands in for it does not.
                first, *_ = winograd.rewrite(kernel, layouts, self.target.vector_bytes // 4) or [split_groups(kernel)]
                best = min(choices(first, ChainMap(layouts, self.layouts), self.target), key=self._cycles)
                layouts, cycles = layouts | best.layouts, cycles + self._cycles(best)
                if kernel.is_contraction:
                    break
        return cycles

    def _in_parts(self, kernel: Kernel, chosen: Schedule, chunks: list[int]) -> Iterator[tuple[Kernel, Schedule]]:
        first, rest = split_fold(kernel, *chunks)
        totals, axis = first.stores[0][0], chosen.lane_axis
        self.layouts[totals.buffer] = layout_for(totals, axis, chosen.lanes)
        first = replace(first, stores=addressed(first, self.layouts, axis).stores)
        cut = {old: Axis(old.name, chunk) for old, chunk in zip(chosen.fold, chunks, strict=False)}
        yield first, replace(chosen, lane_axis=axis and cut.get(axis, axis))
        yield from self.finish(Fitted(rest))


def _copy(name: str, source: Element, to: Buffer) -> Kernel:
    axes = make_axes("i", to.shape)
    return Kernel(name, tuple(axis for axis in axes if axis.size > 1), ((Element(to, position(axes)), source.load()),))


def _reading(kernel: Kernel, instead: Mapping[Element, Element]) -> Kernel:
    return kernel.map_leaves(
        lambda x: instead[x.detail].load() if x.instruction == "load" and x.detail in instead else x
    )
