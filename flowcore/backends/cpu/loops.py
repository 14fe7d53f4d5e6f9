"""The one template behind every CPU kernel: a loop nest around a tile of vector registers.

A map is the template with no fold. A contraction is the template with fused multiply-add as its step.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext
from typing import NamedTuple

from flowcore.backends.cpu import prefetch, tasks
from flowcore.backends.cpu.assembler import Assembler
from flowcore.backends.cpu.cost import LANE, Schedule
from flowcore.backends.cpu.instructions import literal, shuffle, vector_type
from flowcore.backends.cpu.objects import HOT
from flowcore.backends.cpu.point import ZEROS, Point
from flowcore.backends.cpu.rows import Places, Rows
from flowcore.backends.cpu.threads import PARAMETERS
from flowcore.backends.host import CACHE_LINE
from flowcore.compiler.kernel import Element, Kernel, Layouts, loads, total
from flowcore.compiler.plan import Code
from flowcore.symbolic.index import Axis, Guard, Index
from flowcore.symbolic.scalar import Scalar

MAX_BORDER = 7
"""The most passes that are cut off each end of a loop."""

# Wide vectors are split in two on some processors unless the function asks for them.
_ATTRIBUTES = 'nounwind "min-legal-vector-width"="512" "prefer-vector-width"="512"'


class _Nest(NamedTuple):
    """The loops entered so far: each axis in terms of counters, the lane and its place in the tile."""

    values: Mapping[Axis, Index]
    tile: Mapping[Axis, Axis]

    def points(self) -> list[Places]:
        """The shorter side of the tile runs fastest, so that its operands are the ones kept in registers."""
        places = sorted(self.tile.values(), key=lambda place: -place.size)
        choices = itertools.product(*[map(Index.of, range(place.size)) for place in places])
        return [dict(zip(places, choice, strict=True)) for choice in choices]


def emit(kernel: Kernel, schedule: Schedule, layouts: Layouts) -> Code:
    """Write the function `kernel`, for a step of the threads.

    A buffer's place is four words: the number of its base, its offset, and what each turn and each slot add to it.
    """
    emitter = _Emitter(kernel, schedule, layouts)
    emitter.parallel_loops(kernel.axes, _Nest({}, {}))
    parameters = "".join(f"ptr noalias {name}, " for name in emitter.parameters.values())
    work = emitter.asm.define(f"internal void @work({parameters}i64 %task) {_ATTRIBUTES}")

    asm, addresses = Assembler(), []
    for number in range(len(kernel.buffers)):
        base, offset, *steps = (asm.value(f"load i64, ptr {asm.field('%places', 4 * number + k)}") for k in range(4))
        for step, count in zip(steps, ("%turn", "%slot"), strict=True):
            offset = asm.value(f"add i64 {offset}, {asm.value(f'mul i64 {step}, {count}')}")
        base = asm.value(f"load ptr, ptr {asm.field('%bases', base)}")
        addresses.append(f"ptr {asm.value(f'getelementptr i8, ptr {base}, i64 {offset}')}, ")
    asm.do(f"call void @work({''.join(addresses)}i64 %task)")
    entry = asm.define(f"void @kernel({PARAMETERS}) {_ATTRIBUTES}")
    return Code(kernel, f"{HOT * kernel.is_contraction}{ZEROS}\n{work}{entry}", emitter.tasks)


class _Emitter:
    def __init__(self, kernel: Kernel, schedule: Schedule, layouts: Layouts) -> None:
        self.kernel, self.schedule, self.layouts = kernel, schedule, layouts
        self.asm = Assembler()
        self.parameters = {buffer: f"%b{number}" for number, buffer in enumerate(kernel.buffers)}
        self.lane = Axis(LANE, schedule.lanes)
        self.guards = list(kernel.fold.guards) if kernel.fold else []
        if kernel.fold and (axis := schedule.lane_axis) in kernel.fold.axes:
            self.guards.append(Guard(Index.of(axis), axis.size))
        self.ranges: dict[Axis, tuple[str, str]] = {}
        self.tasks, self.ahead = self._share_out(), prefetch.distances(kernel, schedule)
        self.spreads = prefetch.spreads_ends(kernel, schedule)

    def _share_out(self) -> int:
        """Work out which passes belong to this task, and return the number of tasks."""
        shares = tasks.shares(self.kernel, self.schedule)
        asm, rest = self.asm, "%task"
        for axis, count in reversed(shares.items()):
            if count > 1:
                share, rest = (asm.value(f"{opcode} i64 {rest}, {count}") for opcode in ("urem", "udiv"))
                first = asm.value(f"mul i64 {share}, {self.schedule.passes(axis)}")
                last = asm.value(f"add i64 {first}, {self.schedule.passes(axis)}")
                self.ranges[axis] = (asm.value(f"udiv i64 {first}, {count}"), asm.value(f"udiv i64 {last}, {count}"))
        return math.prod(shares.values())

    def parallel_loops(self, axes: Sequence[Axis], nest: _Nest) -> None:
        if axes:
            for inner in self._loop(axes[0], nest):
                self.parallel_loops(axes[1:], inner)
            return
        points = nest.points()
        totals = self._fold(nest, points) if self.kernel.fold else [""] * len(points)
        self._finish(nest, points, totals)

    def _finish(self, nest: _Nest, points: list[Places], totals: list[str]) -> None:
        """Compute and store the tile's results."""
        kernel = self.kernel
        lane = self.lane if self.schedule.lane_axis in kernel.axes else Axis(LANE, 1)
        tile = self._point(nest, {}, lane)
        self._prefetch(nest, points, () if self.spreads else kernel.ends)
        given = [_totals(kernel.body, result) for result in totals]
        for load in (scalar for scalar in kernel.body if scalar.instruction == "load"):
            if rows := Rows.find(tile, points, load.detail):
                for number, vector in rows.load().items():
                    given[number][load] = vector
        by_rows = {element: Rows.find(tile, points, element) for element, _ in kernel.stores}
        for number, places in enumerate(points):
            point = self._point(nest, places, lane)
            given[number] = point.evaluate(kernel.body, given[number])
            for element, value in kernel.stores:
                if not by_rows[element]:
                    point.store(element, value, given[number])
        for element, value in kernel.stores:
            if rows := by_rows[element]:
                rows.store([registers[value] for registers in given])

    def _fold(self, nest: _Nest, points: list[Places]) -> list[str]:
        fold, asm = self.kernel.fold, self.asm
        assert fold is not None
        type_ = vector_type(fold.start.dtype, self.lane.size)
        accumulators = [asm.variable(type_) for _ in points]
        for accumulator in accumulators:
            asm.do(f"store {type_} {literal(fold.start.detail, fold.start.dtype)}, ptr {accumulator}")
        axis, late = self.schedule.lane_axis, []
        if axis in fold.axes and self.schedule.vectors(axis) == 1:
            # A lane that is outside is so at every step, and can be cleared once, after the last.
            late = [guard for guard in self.guards if guard.value.axes.intersection(fold.axes) == {axis}]
        early = [guard for guard in self.guards if guard not in late]
        self._fold_loops(fold.axes, nest, early, list(zip(points, accumulators, strict=True)))
        totals = [asm.fresh(f"load {type_}, ptr {accumulator}") for accumulator in accumulators]
        if axis not in fold.axes:
            return totals
        nest = nest._replace(values={**nest.values, axis: Index.of(self.lane)})
        for number, places in enumerate(points):
            point = self._point(nest, places, self.lane)
            totals[number] = point.where(late, totals[number], point.formula(fold.start, {}), fold.start.dtype)
        return list(map(self._merge_lanes, totals))

    def _fold_loops(
        self, axes: Sequence[Axis], nest: _Nest, guards: list[Guard], tile: list[tuple[Places, str]]
    ) -> None:
        # A guard that is the same across the tile skips all the loops inside it.
        varying = {self.lane, *nest.tile.values()}
        known = {guard: guard.substitute(nest.values) for guard in guards if guard.value.axes.isdisjoint(axes)}
        uniform = {guard: bound for guard, bound in known.items() if bound.value.axes.isdisjoint(varying)}
        guards = [guard for guard in guards if guard not in uniform]
        with self.asm.when(self._point(nest, {}, self.lane).condition(list(uniform.values()))):
            if not axes:
                with self.asm.scope():
                    self._steps(nest, guards, tile)
                return
            for inner in self._loop(axes[0], nest):
                if self.spreads and len(nest.values) == len(self.kernel.axes):
                    self._prefetch_ends(inner, axes[0])
                self._fold_loops(axes[1:], inner, guards, tile)

    def _steps(self, nest: _Nest, guards: list[Guard], tile: list[tuple[Places, str]]) -> None:
        fold, asm = self.kernel.fold, self.asm
        assert fold is not None
        type_ = vector_type(fold.start.dtype, self.lane.size)
        for places, accumulator in tile:
            point = self._point(nest, places, self.lane)
            point.reloads = self.kernel.is_contraction and bool(guards)
            if any(guard.substitute(point.values).never for guard in guards):
                continue
            before = asm.fresh(f"load {type_}, ptr {accumulator}")
            after = point.evaluate(self.kernel.step, _totals(self.kernel.step, before))[fold.step]
            asm.do(f"store {type_} {point.where(guards, after, before, fold.start.dtype)}, ptr {accumulator}")
        self._prefetch(nest, [places for places, _ in tile], loads(self.kernel.step))

    def _prefetch(self, nest: _Nest, points: list[Places], elements: Sequence[Element]) -> None:
        """Ask for what a later pass will need, once for each cache line of the tile."""
        for element in filter(self.ahead.__contains__, elements):
            lines = {}
            for places in points:
                point = self._point(nest, places, self.lane)
                offset = element.substitute(point.values).at[0].substitute(point.lanes[0]) + self.ahead[element]
                lines[Index(offset.terms), offset.constant * element.buffer.dtype.itemsize // CACHE_LINE] = offset
            offsets = list(lines.values())
            if len({terms for terms, _ in lines}) > 2:  # The tile starts anywhere in a block, so it lies in two.
                offsets = [offsets[0], offsets[-1]]
            for offset in offsets:
                self.asm.declarations["declare void @llvm.prefetch.p0(ptr, i32, i32, i32)"] = None
                self.asm.do(
                    f"call void @llvm.prefetch.p0(ptr {point.address(element.buffer, offset)}, i32 0, i32 2, i32 1)"
                )

    def _prefetch_ends(self, nest: _Nest, axis: Axis) -> None:
        """In each pass of the fold's outermost loop, take the next share of the tile's longer side."""
        long = max(nest.tile.values(), key=lambda place: place.size)
        count = -(-long.size // axis.size)
        share = [{long: (nest.values[axis] * count + number) % long.size} for number in range(count)]
        across = [places for places in nest.points() if places[long] == Index.of(0)]
        self._prefetch(nest, [places | along for along in share for places in across], self.kernel.ends)

    def _merge_lanes(self, register: str) -> str:
        fold, width = self.kernel.fold, self.lane.size
        assert fold is not None
        left, right = total(fold.start.dtype), total(fold.start.dtype)
        while width > 1:
            type_, width = vector_type(fold.start.dtype, width), width // 2
            low, high = (shuffle(self.asm, register, type_, range(k, k + width)) for k in (0, width))
            point = self._point(_Nest({}, {}), {}, Axis(LANE, width))
            register = point.formula(fold.merge(left, right), {left: low, right: high})
        return register

    def _point(self, nest: _Nest, places: Mapping[Axis, Index], lane: Axis) -> Point:
        values = {axis: index.substitute(places) for axis, index in nest.values.items()}
        return Point(self.asm, self.parameters, self.layouts, values, lane)

    def _loop(self, axis: Axis, nest: _Nest) -> Iterator[_Nest]:
        """Emit a loop for each segment of `axis`. The caller emits the body at each yield."""
        asm, width, size = self.asm, self.schedule.width(axis), self.schedule.tile.get(axis, 1)
        for segment in self._segments(axis, nest):
            start: str | int = 0
            stop: str | int = len(segment)
            if axis in self.ranges:
                first, last = (asm.value(f"sub i64 {end}, {segment.start}") for end in self.ranges[axis])
                start = asm.value(f"select i1 {asm.value(f'icmp sgt i64 {first}, 0')}, i64 {first}, i64 0")
                stop = asm.value(f"select i1 {asm.value(f'icmp slt i64 {last}, {stop}')}, i64 {last}, i64 {stop}")
            with nullcontext("") if stop == 1 else asm.count(start, stop) as register:
                counter = Axis(register, len(segment))
                place = Axis(f"{axis}.tile", min(size, self.schedule.vectors(axis) - segment.start * size))
                value = ((Index.of(counter) + segment.start) * size + Index.of(place)) * width
                value += Index.of(self.lane) if width > 1 else 0
                yield _Nest({**nest.values, axis: value}, {**nest.tile, axis: place})

    def _segments(self, axis: Axis, nest: _Nest) -> list[range]:
        """Cut off, one by one, the passes that are short or in which part of the tile fails a guard.

        What is left runs with no checks, and in each pass that was cut off the checks are constants.
        """
        passes, span = self.schedule.passes(axis), self.schedule.width(axis) * self.schedule.tile.get(axis, 1)
        tiled = {self.schedule.lane_axis, *self.schedule.tile}
        guards = [g for g in self.guards if axis in g.value.axes and not g.value.axes.isdisjoint(tiled)]

        def clear(start: int, stop: int) -> bool:
            stretch = Index.of(Axis("stretch", (stop - start) * span)) + start * span
            return all(guard.substitute({**nest.values, axis: stretch}).always for guard in guards)

        start, stop = 0, axis.size // span
        while start < min(stop, MAX_BORDER) and not clear(start, start + 1):
            start += 1
        while stop > max(start, passes - MAX_BORDER) and not clear(stop - 1, stop):
            stop -= 1
        if start < stop and not clear(start, stop):
            start, stop = 0, axis.size // span
        cuts = sorted({*range(start + 1), *range(stop, passes + 1)})
        return [range(*pair) for pair in itertools.pairwise(cuts)]


def _totals(scalars: Sequence[Scalar], register: str) -> dict[Scalar, str]:
    return {scalar: register for scalar in scalars if scalar.instruction == "total"}
