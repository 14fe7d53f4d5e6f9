"""Chooses a kernel's vector axis and register tile, from an estimate of its cycles.

The estimate depends on shapes and the target alone, never on timing, so results repeat bit for bit.
"""

from __future__ import annotations

import itertools
import math
from collections import ChainMap
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import NamedTuple

from flowcore.backends.cpu.instructions import LIBM
from flowcore.backends.cpu.target import Target
from flowcore.compiler.kernel import Buffer, Element, Kernel, Layout, Layouts, loads
from flowcore.dtypes import Shape, float32, is_float, widened
from flowcore.symbolic.index import Axis, Index, Position, row_major
from flowcore.symbolic.scalar import Scalar

PER_CYCLE = 2
"""Vector operations, or loads, that a core starts in each cycle."""
LATENCY = 4
"""Cycles before an accumulator can be used again."""
VECTOR_TRAFFIC, BROADCAST_TRAFFIC = 0.25, 0.06
"""Cycles that a load of new data costs in the caches, on average, beyond its turn in the core."""
MAX_TILE_INSTRUCTIONS = 600
LANE = "lane"

Tile = dict[Axis, int]


@dataclass(frozen=True)
class Schedule:
    """`lanes` neighbours along `lane_axis` share a vector. One pass through the innermost loop computes
    `tile[axis]` vectors along each tiled axis."""

    lane_axis: Axis | None
    lanes: int
    tile: Tile = field(default_factory=dict)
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
        return blocked(element.buffer.shape, element.at.index(Index.of(self.lane_axis)), self.lanes)


def options(kernel: Kernel, layouts: Mapping[Buffer, Layout], target: Target) -> list[Schedule]:
    """The best schedule for each choice of vector axis. A buffer with no layout is taken to get the best."""
    axes = [*kernel.axes[::-1], *(kernel.fold.axes[::-1] if kernel.fold else ())]
    if kernel.is_contraction:
        # Not an axis that a window slides along: whatever came next would find its result hard to read.
        indices = [index for element in loads(kernel.step) for index in element.at]
        sliding = {axis for index in indices if len(index.axes) > 1 for axis in index.terms}
        axes = [axis for axis in axes if Index.of(axis) in indices and axis not in sliding]
    values = [*kernel.step, *[value for _, value in kernel.stores]]
    floats = [widened(value.dtype) for value in values if is_float(value.dtype)] or [float32]
    lanes = target.vector_bytes // min(dtype.itemsize for dtype in floats)
    schedules = [*[Schedule(axis, lanes) for axis in axes if axis != kernel.serial], Schedule(None, 1)]
    return [_Estimate(kernel, schedule, layouts).best(target) for schedule in schedules]


class _Access(NamedTuple):
    """How a schedule reaches an element. If its lanes are scattered, `row` may be an axis that is contiguous."""

    element: Element
    scattered: bool
    row: Axis | None


class _Estimate:
    def __init__(self, kernel: Kernel, schedule: Schedule, layouts: Mapping[Buffer, Layout]) -> None:
        self.kernel, self.schedule = kernel, schedule
        self.repacks: Layouts = {}
        for element in loads(kernel.step) if kernel.is_contraction else ():
            if self._access(element, layouts).scattered and not self._access(element, {}).scattered:
                self.repacks[element.buffer] = schedule.layout_for(element)
        layouts = ChainMap(self.repacks, layouts)  # type: ignore[arg-type]
        self.operands = [self._access(element, layouts) for element in loads(kernel.step)]
        self.ends = [self._access(e, layouts) for e in [*loads(kernel.body), *[e for e, _ in kernel.stores]]]
        self.results = math.prod(map(schedule.vectors, kernel.axes))
        self.step, self.body = _operations(kernel.step), _operations(kernel.body)
        self.innermost = set(kernel.fold.axes[-1:] if kernel.fold else ())

    def best(self, target: Target) -> Schedule:
        tiles = self._fold_tiles(target) if self.kernel.fold else self._map_tiles()
        cycles, tile = min(((self._ends(tile) + self._fold(tile), tile) for tile in tiles), key=lambda pair: pair[0])
        cycles += sum(buffer.size for buffer in self.repacks) / PER_CYCLE
        return replace(self.schedule, tile=tile, cycles=cycles, repacks=self.repacks)

    def _access(self, element: Element, layouts: Mapping[Buffer, Layout]) -> _Access:
        axis = self.schedule.lane_axis
        if axis is None or axis not in element.axes:
            return _Access(element, False, None)
        layout = layouts.get(element.buffer) or self.schedule.layout_for(element)
        return _Access(element, *_scatter(element.at, layout, axis, self.schedule.lanes))

    def _ends(self, tile: Tile) -> float:
        """Cycles outside the fold. Scattered lanes come one by one, or a row of the tile at a time."""
        lanes, operations = self.schedule.lanes, float(self.body)
        for _, scattered, row in self.ends:
            operations += 1 if not scattered else 3 + lanes / tile[row] if row in tile else 2 * lanes
        if self.kernel.fold and self.schedule.lane_axis in self.kernel.fold.axes:
            operations += 4 * math.log2(lanes)
        return self.results * operations / PER_CYCLE

    def _fold(self, tile: Tile) -> float:
        if self.kernel.fold is None:
            return 0
        vectors, cycles = self.schedule.vectors, 0.0
        for pieces in itertools.product(*[_pieces(vectors(axis), size) for axis, size in tile.items()]):
            sizes = dict(zip(tile, (size for size, _ in pieces), strict=True))
            cycles += self._pass(sizes) * math.prod(repeats for _, repeats in pieces)
        return cycles * self.results / math.prod(map(vectors, tile)) * math.prod(map(vectors, self.kernel.fold.axes))

    def _pass(self, tile: Tile) -> float:
        """Cycles of one step of the fold, for a whole tile."""
        reads = traffic = 0.0
        for element, scattered, _ in self.operands:
            count = math.prod(size for axis, size in tile.items() if axis in element.axes)
            reads += count * (2 * self.schedule.lanes if scattered else 1)
            # Along a sliding window, the tile reads much of what it read in the step before.
            slides = any(index.axes & tile.keys() and index.axes & self.innermost for index in element.at)
            each = VECTOR_TRAFFIC if self.schedule.lane_axis in element.axes else BROADCAST_TRAFFIC
            traffic += count * each / (2 if slides else 1)
        return max(self.step * math.prod(tile.values()) / PER_CYCLE, reads / PER_CYCLE, LATENCY) + traffic

    def _fold_tiles(self, target: Target) -> Iterator[Tile]:
        """Every tile of one or two axes whose accumulators and operands fit in the registers."""
        assert self.kernel.fold is not None
        most = min(target.registers - 2, MAX_TILE_INSTRUCTIONS // (self.step + self.body))
        if not self.kernel.is_contraction:
            most = min(most, PER_CYCLE * LATENCY)
        sizes = {}
        for axis in self.kernel.axes[::-1]:
            # Each tile must meet a stride in the same phase, or its guards would not be constants.
            period = _period(axis, [guard.value for guard in self.kernel.fold.guards])
            sizes[axis] = range(max(2, period), min(self.schedule.vectors(axis), most) + 1, period)
        yield {}
        yield from ({axis: size} for axis in sizes for size in sizes[axis])
        for a, b in itertools.combinations(sizes, 2):
            for m, n in itertools.product(sizes[a], sizes[b]):
                if m * n <= most and m * n + min(m, n) < target.registers:
                    yield {a: m, b: n}

    def _map_tiles(self) -> Iterator[Tile]:
        """Unrolling the innermost axis by its small divisors takes the divisions out of the loop."""
        if self.kernel.serial:
            yield {}
            return
        for axis in self.kernel.axes[-1:]:
            size = _period(axis, [index for element in self.kernel.elements for index in element.at])
            if axis != self.schedule.lane_axis and 1 < size <= min(4, axis.size):
                yield {axis: size}
        yield {}
        if self.body * self.schedule.lanes <= MAX_TILE_INSTRUCTIONS:
            yield from ({row: min(row.size, self.schedule.lanes)} for _, _, row in self.ends if row)


@lru_cache(4096)
def _scatter(at: Position, layout: Layout, axis: Axis, lanes: int) -> tuple[bool, Axis | None]:
    lane, block = Axis(LANE, min(lanes, axis.size)), Axis("block", -(-axis.size // lanes))
    vector = Index.of(block) * lanes + Index.of(lane)
    offset = layout.offset(tuple(index.substitute({axis: vector}) for index in at))
    if offset.stride(lane) in (0, 1):
        return False, None
    rows = [other for other in sorted(offset.axes - {lane, block}) if offset.stride(other) == 1]
    if layout.lane_dim is not None:
        rows += [other for other in at[layout.lane_dim].axes - {axis} if at[layout.lane_dim] == Index.of(other)]
    return True, rows[0] if rows else None


def blocked(shape: Shape, dim: int, lanes: int) -> Layout:
    if dim == len(shape) - 1 and shape[dim] % lanes == 0:
        return Layout.dense(shape)
    blocks = (*shape[:dim], -(-shape[dim] // lanes), *shape[dim + 1 :], lanes)
    strides = list(row_major(blocks)[:-1])
    # Blocks a large power of two apart would compete for a few cache sets.
    strides[0] += 16 * (strides[0] % 256 == 0)
    return Layout(shape, tuple(strides), dim, lanes)


def _period(axis: Axis, indices: list[Index]) -> int:
    return math.lcm(*[division.by for index in indices for division in index.divisions if axis in division.of.axes])


def _operations(scalars: list[Scalar]) -> int:
    return sum(12 if scalar.instruction in LIBM else 1 for scalar in scalars if scalar.arguments)


def _pieces(count: int, size: int) -> list[tuple[int, int]]:
    """(size, repeats) of the tiles that cover `count`."""
    return [(size, count // size), *([(count % size, 1)] if count % size else [])]
