"""Chooses a kernel's vector axis and register tile, from an estimate of its cycles.

The estimate depends on shapes and the target alone, never on timing, so results repeat bit for bit.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from flowcore.backends.cpu.target import Target
from flowcore.compiler.kernel import Buffer, Element, Kernel, Layout, Layouts, loads
from flowcore.dtypes import Shape, float32
from flowcore.symbolic.index import Axis, Index, row_major
from flowcore.symbolic.scalar import Scalar

PER_CYCLE = 2
"""Vector operations, or loads, that a core starts in each cycle."""
LATENCY = 4
"""Cycles before an accumulator can be used again."""
MAX_UNROLL = 7
MAX_TILE_INSTRUCTIONS = 600
LANE = "lane"


@dataclass(frozen=True)
class Schedule:
    """`lanes` neighbours along `lane_axis` share a vector. One pass through the innermost loop computes
    `tile[axis]` vectors along each tiled axis."""

    lane_axis: Axis | None
    lanes: int
    tile: Mapping[Axis, int] = field(default_factory=dict)
    cycles: float = 0
    repacks: Layouts = field(default_factory=dict)
    """The layouts into which operands are first copied."""

    def width(self, axis: Axis) -> int:
        return self.lanes if axis == self.lane_axis else 1

    def vectors(self, axis: Axis) -> int:
        return -(-axis.size // self.width(axis))

    def passes(self, axis: Axis) -> int:
        return -(-self.vectors(axis) // self.tile.get(axis, 1))

    def layout_for(self, element: Element) -> Layout:
        """The layout in which this schedule reads or writes `element` a vector at a time, if there is one."""
        if self.lane_axis is None or Index.of(self.lane_axis) not in element.at:
            return Layout.dense(element.buffer.shape)
        return _blocked(element.buffer.shape, element.at.index(Index.of(self.lane_axis)), self.lanes)

    def is_scattered(self, element: Element, layout: Layout) -> bool:
        if (axis := self.lane_axis) is None or axis not in element.axes:
            return False
        lane = Axis(LANE, min(self.lanes, axis.size))
        vector = Index.of(Axis("block", self.vectors(axis))) * self.lanes + Index.of(lane)
        return layout.offset(element.substitute({axis: vector}).at).stride(lane) not in (0, 1)


def choose(kernel: Kernel, layouts: Layouts, target: Target) -> Schedule:
    lanes = vector_lanes(kernel, target)
    axes = [*kernel.axes[::-1], *(kernel.fold.axes[::-1] if kernel.fold else ())]
    if kernel.is_contraction:
        # Not an axis that a window slides along: whatever came next would find its result hard to read.
        indices = [index for element in loads(kernel.step) for index in element.at]
        axes = [axis for axis in axes if Index.of(axis) in indices and not _slides(axis, indices)]
    options = [*[Schedule(axis, lanes) for axis in axes], Schedule(None, 1)]
    return min((_estimate(kernel, option, layouts, target) for option in options), key=lambda s: s.cycles)


def vector_lanes(kernel: Kernel, target: Target) -> int:
    floats = [scalar.dtype for scalar in kernel.step if scalar.dtype.kind == "f"]
    floats += [element.buffer.dtype for element, _ in kernel.stores if element.buffer.dtype.kind == "f"]
    return target.vector_bytes // min(dtype.itemsize for dtype in floats or [float32])


def _slides(axis: Axis, indices: list[Index]) -> bool:
    return any(axis in index.terms and len(index.axes) > 1 for index in indices)


def _blocked(shape: Shape, dim: int, lanes: int) -> Layout:
    if dim == len(shape) - 1 and shape[dim] % lanes == 0:
        return Layout.dense(shape)
    blocks = (*shape[:dim], -(-shape[dim] // lanes), *shape[dim + 1 :], lanes)
    strides = list(row_major(blocks)[:-1])
    # Blocks a large power of two apart would compete for a few cache sets.
    strides[0] += 16 * (strides[0] % 256 == 0)
    return Layout(shape, tuple(strides), dim, lanes)


def _estimate(kernel: Kernel, schedule: Schedule, layouts: Layouts, target: Target) -> Schedule:
    repacks: dict[Buffer, Layout] = {}

    def accesses(element: Element) -> float:
        layout = repacks.get(element.buffer) or layouts.get(element.buffer) or schedule.layout_for(element)
        return 2 * schedule.lanes if schedule.is_scattered(element, layout) else 1

    ends = [*loads(kernel.body), *[element for element, _ in kernel.stores]]
    results = math.prod(map(schedule.vectors, kernel.axes))
    if kernel.fold is None:
        cycles = results * (sum(map(accesses, ends)) + _operations(kernel.body)) / PER_CYCLE
        return Schedule(schedule.lane_axis, schedule.lanes, _map_tile(kernel, schedule), cycles)

    cycles = results * (sum(map(accesses, ends)) + _operations(kernel.body)) / PER_CYCLE
    if schedule.lane_axis in kernel.fold.axes:
        cycles += results * 2 * math.log2(schedule.lanes)
    for element in loads(kernel.step) if kernel.is_contraction else ():
        packed = schedule.layout_for(element)
        if accesses(element) > 1 and not schedule.is_scattered(element, packed):
            repacks[element.buffer] = packed
            cycles += element.buffer.size

    operands = [(element.axes, accesses(element)) for element in loads(kernel.step)]
    steps = math.prod(map(schedule.vectors, kernel.fold.axes))
    operations = _operations(kernel.step)

    def fold_cycles(tile: dict[Axis, int]) -> float:
        untiled = results / math.prod(map(schedule.vectors, tile))
        cycles = 0.0
        for pieces in itertools.product(*[_pieces(schedule.vectors(axis), size) for axis, size in tile.items()]):
            sizes = dict(zip(tile, (size for size, _ in pieces), strict=True))
            memory = sum(cost * math.prod(sizes[a] for a in sizes if a in axes) for axes, cost in operands)
            arithmetic = operations * math.prod(sizes.values())
            each = max(arithmetic / PER_CYCLE, memory / PER_CYCLE, LATENCY) + memory / 8
            cycles += each * math.prod(repeats for _, repeats in pieces)
        return cycles * untiled * steps

    tile = min(_fold_tiles(kernel, schedule, target), key=fold_cycles)
    cycles += fold_cycles(tile)
    innermost = kernel.fold.axes[-1:]
    if innermost and innermost[0] != schedule.lane_axis and innermost[0].size <= MAX_UNROLL:
        tile[innermost[0]] = innermost[0].size
    return Schedule(schedule.lane_axis, schedule.lanes, tile, cycles, repacks)


def _operations(scalars: list[Scalar]) -> int:
    return sum(12 if scalar.instruction in ("exp", "log") else 1 for scalar in scalars if scalar.arguments)


def _pieces(count: int, size: int) -> list[tuple[int, int]]:
    """(size, repeats) of the tiles that cover `count`."""
    return [(size, count // size), *([(count % size, 1)] if count % size else [])]


def _fold_tiles(kernel: Kernel, schedule: Schedule, target: Target) -> Iterator[dict[Axis, int]]:
    """Every tile of one or two axes whose accumulators and operands fit in the registers."""
    most = min(target.registers - 2, MAX_TILE_INSTRUCTIONS // _operations([*kernel.step, *kernel.body]))
    if not kernel.is_contraction:
        most = min(most, PER_CYCLE * LATENCY)
    sizes = {axis: range(2, min(schedule.vectors(axis), most) + 1) for axis in kernel.axes[::-1]}
    yield {}
    yield from ({axis: size} for axis in sizes for size in sizes[axis])
    for a, b in itertools.combinations(sizes, 2):
        for m, n in itertools.product(sizes[a], sizes[b]):
            if m * n <= most and m * n + min(m, n) < target.registers:
                yield {a: m, b: n}


def _map_tile(kernel: Kernel, schedule: Schedule) -> dict[Axis, int]:
    """Unroll the innermost axis by its small divisors, which takes the divisions out of the loop."""
    if not kernel.axes or (axis := kernel.axes[-1]) == schedule.lane_axis:
        return {}
    divisions = [d for element in kernel.elements for index in element.at for d in index.divisions]
    size = math.lcm(*[division.by for division in divisions if axis in division.of.axes])
    return {axis: size} if 1 < size <= min(4, axis.size) else {}
