"""Chooses a kernel's loops and register tile, from an estimate of its cycles.

The estimate depends on shapes and the target alone, never on timing, so results repeat bit for bit.
"""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import NamedTuple

from flowcore.backends.cpu.addresses import merge, offset_of
from flowcore.backends.cpu.instructions import LIBM
from flowcore.backends.cpu.runs import find_runs
from flowcore.backends.cpu.target import Target
from flowcore.compiler.kernel import Buffer, Element, Kernel, Layout, loads
from flowcore.symbolic.index import Axis, Index
from flowcore.symbolic.scalar import Scalar

PER_CYCLE = 2
"""Vector operations, or loads, that a core starts in each cycle."""
LATENCY = 4
"""Cycles before an accumulator can be used again."""
VECTOR_TRAFFIC, BROADCAST_TRAFFIC = 0.25, 0.06
"""Cycles that a load of new data costs in the caches, on average, beyond its turn in the core."""
STREAM_TRAFFIC = 0.6
"""The same, if the lanes are summed. Then no operand is small enough to stay in the first cache."""
JUMP = 8
"""The operations that an access is worth if it does not follow on from the one before."""
FEW_TERMS = 32
WITHOUT_LANES = 3
"""A scalar loop through blocked buffers fetches a cache line for each element, so it should not win a near tie."""
ROW = 12
"""The operations that a transposed vector is worth. Beyond its shuffles, later kernels often have to undo it."""
RUN = 3
"""The operations that a masked access is worth, with its shuffles."""
FEW_ROWS, NEW_ROW = 8, 24
"""Memory keeps up with so many separate rows that a product's tile ends in. Each further one costs these cycles."""
MANY_RESULTS = 1 << 14
"""Vectors. Fewer are likely to be in a cache."""
FAR = 256
"""A fold whose vectors lie this many elements apart meets a new page, or the same few cache sets, at every step."""
MAX_TILE_INSTRUCTIONS = 600
LANE = "lane"

Tile = dict[Axis, int]


class Outline(NamedTuple):
    """All that an estimate needs of a kernel. Layers that repeat have the same one."""

    axes: tuple[Axis, ...]
    fold: tuple[Axis, ...] | None
    serial: Axis | None
    is_contraction: bool
    operands: tuple[Index, ...]
    """The offsets that the fold reads."""
    ends: tuple[Index, ...]
    """The offsets that are read after it, and then those that are written."""
    conditions: tuple[Index, ...]
    step: int
    body: int

    @staticmethod
    def of(kernel: Kernel, layouts: Mapping[Buffer, Layout], packed: Mapping[Element, Index]) -> Outline:
        """`packed` has the offsets of the elements that will be read from a copy."""

        def offsets(elements: Sequence[Element]) -> tuple[Index, ...]:
            return tuple([_moving(packed.get(element) or offset_of(element, layouts)) for element in elements])

        bounded = [guard.value for element in kernel.elements for guard in element.bounds]
        return Outline(
            kernel.axes,
            kernel.fold.axes if kernel.fold else None,
            kernel.serial,
            kernel.is_contraction,
            offsets(loads(kernel.step)),
            offsets(kernel.ends),
            tuple(dict.fromkeys(map(_moving, [*bounded, *kernel.conditions]))),
            _operations(kernel.step),
            _operations(kernel.body),
        )


@dataclass(frozen=True)
class Schedule:
    """`lanes` neighbours along `lane_axis` share a vector. One pass through the innermost loop computes
    `tile[axis]` vectors along each tiled axis."""

    merged: Mapping[Axis, Index]
    """The kernel's axes in terms of these."""
    axes: tuple[Axis, ...]
    """From the outermost loop in."""
    fold: tuple[Axis, ...]
    lane_axis: Axis | None
    lanes: int
    tile: Tile
    cycles: float

    def width(self, axis: Axis) -> int:
        return self.lanes if axis == self.lane_axis else 1

    def vectors(self, axis: Axis) -> int:
        return -(-axis.size // self.width(axis))

    def passes(self, axis: Axis) -> int:
        return -(-self.vectors(axis) // self.tile.get(axis, 1))


@lru_cache(4096)
def best_schedule(outline: Outline, lane_axis: Axis | None, lanes: int, target: Target) -> Schedule:
    return _Estimate(outline, lane_axis, lanes).best(target)


class _Access(NamedTuple):
    """How a schedule reaches an offset. If its lanes are scattered, `row` may be an axis that is contiguous."""

    offset: Index
    scattered: bool
    row: Axis | None
    runs: int = 0
    """How many masked accesses would do instead, if few would."""


class _Estimate:
    def __init__(self, outline: Outline, lane_axis: Axis | None, lanes: int) -> None:
        indices, merged = [*outline.operands, *outline.ends, *outline.conditions], dict[Axis, Axis | None]()
        for axes in (outline.axes, outline.fold or ()):
            merged |= merge([axis for axis in axes if axis != outline.serial], indices, lane_axis)
        self.merged = {old: Index.of(new or 0) for old, new in merged.items() if new != old}
        self.axes, self.fold = [
            tuple(filter(None, [merged.get(axis, axis) for axis in axes]))
            for axes in (outline.axes, outline.fold or ())
        ]
        self.outline, self.lane_axis, self.lanes = outline, lane_axis and merged[lane_axis], lanes
        self.operands, self.ends = [
            [access_of(offset.substitute(self.merged), self.lane_axis, lanes) for offset in offsets]
            for offsets in (outline.operands, outline.ends)
        ]
        self.vectors = {a: -(-a.size // lanes) if a == self.lane_axis else a.size for a in (*self.axes, *self.fold)}
        self.results = math.prod(self.vectors[axis] for axis in self.axes)
        self.streams = [access for access in self.ends if access.offset.axes >= set(self.axes)]
        self.fastest = Counter(filter(None, map(cache(self._fastest), self.streams)))
        """How many of the streams move least along each axis."""

    def best(self, target: Target) -> Schedule:
        if self.outline.fold is None:
            orders = dict.fromkeys(
                [self._order(stream.offset) for stream in dict.fromkeys(self.streams[::-1])] or [self.axes]
            )
            choices = [(order, tile) for order in orders for tile in self._map_tiles(order)]
            costs = [self._ends(tile) + self._jumps(order, tile) for order, tile in choices]
        else:
            order = self._fold_order()
            choices = [(order, tile) for tile in self._fold_tiles(target)]
            costs = [self._ends(tile) + self._fold(tile) + self._rows(tile) for _, tile in choices]
        order, tile = choices[costs.index(min(costs))]
        return Schedule(self.merged, order, self.fold, self.lane_axis, self.lanes, tile, min(costs))

    def _distance(self, offset: Index, axis: Axis) -> float:
        """How far one pass along `axis` moves `offset`, on average."""
        return span(offset, axis) / max(1, self.vectors[axis] - 1) if axis in offset.axes else math.inf

    def _order(self, offset: Index) -> tuple[Axis, ...]:
        return tuple(sorted(self.axes, key=lambda axis: -self._distance(offset, axis)))

    def _fold_order(self) -> tuple[Axis, ...]:
        """A product keeps a panel of its vector operand in the first cache, while the other streams past.

        Other folds go through their largest operand once, and one with few terms goes through its result in order.
        """
        if not self.outline.is_contraction or self.lane_axis in self.fold:
            offsets = [access.offset for access in self.operands or self.ends]
            largest = max(offsets, key=lambda offset: math.prod(axis.size for axis in offset.axes))
            return tuple(sorted(self._order(largest), key=lambda axis: axis not in largest.axes))
        order = self._order(self.ends[-1].offset)
        others = streamed(self.axes, [access.offset for access in self.operands], self.lane_axis)
        if others and math.prod(axis.size for axis in self.fold) >= FEW_TERMS:
            return tuple(sorted(order, key=lambda axis: 2 if axis in others else axis == self.lane_axis))
        return order

    def _fastest(self, access: _Access) -> Axis | None:
        moving = [axis for axis in self.axes if self.vectors[axis] > 1]
        nearest = min(moving, key=lambda axis: self._distance(access.offset, axis), default=None)
        return access.row if access.row in moving else nearest

    def _jumps(self, order: Sequence[Axis], tile: Tile) -> float:
        innermost = next((axis for axis in order[::-1] if self.vectors[axis] > tile.get(axis, 1)), None)
        jumps = [count / tile.get(axis, 1) for axis, count in self.fastest.items() if axis != innermost]
        return self.results * JUMP * sum(jumps) / PER_CYCLE

    def _rows(self, tile: Tile) -> float:
        if self.results < MANY_RESULTS or not self.outline.is_contraction:
            return 0
        size = math.prod(tile.values())
        rows = sum(count * size / tile.get(axis, 1) for axis, count in self.fastest.items())
        return self.results / size * NEW_ROW * max(0, rows - FEW_ROWS)

    def _ends(self, tile: Tile) -> float:
        """Cycles outside the fold. Scattered lanes come one by one, or a row of the tile at a time."""
        lanes, operations = self.lanes, float(self.outline.body)
        for _, scattered, row, runs in self.ends:
            operations += 1 if not scattered else ROW + lanes / tile[row] if row in tile else RUN * runs or 2 * lanes
        if self.lane_axis is None:
            operations *= WITHOUT_LANES
        if self.lane_axis in self.fold:
            operations += 4 * math.log2(lanes)
        return self.results * operations / PER_CYCLE

    def _fold(self, tile: Tile) -> float:
        vectors, cycles = self.vectors.__getitem__, 0.0
        for pieces in itertools.product(*[_pieces(vectors(axis), size) for axis, size in tile.items()]):
            sizes = dict(zip(tile, (size for size, _ in pieces), strict=True))
            cycles += self._pass(sizes) * math.prod(repeats for _, repeats in pieces)
        return cycles * self.results / math.prod(map(vectors, tile)) * math.prod(map(vectors, self.fold))

    def _pass(self, tile: Tile) -> float:
        """Cycles of one step of the fold, for a whole tile."""
        reads = traffic = 0.0
        for offset, scattered, *_ in self.operands:
            own = [axis for axis in tile if axis in offset.axes]
            count = math.prod([tile[axis] for axis in own])
            reads += count * (2 * self.lanes if scattered else 1)
            # Along a sliding window, the tile reads much of what it read in the step before.
            step = abs(offset.terms.get(self.fold[-1], 0)) if self.fold else 0
            slides = step and any(step <= offset.terms.get(axis, 0) < step * self.fold[-1].size for axis in own)
            each = VECTOR_TRAFFIC if self.lane_axis in offset.axes else BROADCAST_TRAFFIC
            each = STREAM_TRAFFIC if self.outline.is_contraction and self.lane_axis in self.fold else each
            traffic += count * each / (2 if slides else 1)
            traffic += JUMP / PER_CYCLE * (step >= FAR and self.lane_axis in offset.axes)
        return max(self.outline.step * math.prod(tile.values()) / PER_CYCLE, reads / PER_CYCLE, LATENCY) + traffic

    def _fold_tiles(self, target: Target) -> Iterator[Tile]:
        """Every tile of one or two axes whose accumulators and operands fit in the registers."""
        most = min(target.registers - 2, MAX_TILE_INSTRUCTIONS // max(1, self.outline.step + self.outline.body))
        if not self.outline.is_contraction:
            most = min(most, PER_CYCLE * LATENCY)
        sizes = {axis: range(2, min(self.vectors[axis], most) + 1) for axis in self.axes[::-1]}
        yield {}
        yield from ({axis: size} for axis in sizes for size in sizes[axis])
        for a, b in itertools.combinations(sizes, 2):
            for m, n in itertools.product(sizes[a], sizes[b]):
                if m * n <= most and m * n + min(m, n) < target.registers:
                    yield {a: m, b: n}

    def _map_tiles(self, order: Sequence[Axis]) -> Iterator[Tile]:
        """Unrolling the innermost axis by its small divisors takes the divisions out of the loop."""
        if self.outline.serial:
            yield {}
            return
        for axis in [axis for axis in order if self.vectors[axis] > 1][-1:]:
            divisions = [d for access in self.ends for d in access.offset.divisions if axis in d.of.axes]
            size = math.lcm(*[division.by for division in divisions])
            if axis != self.lane_axis and 1 < size <= min(4, axis.size):
                yield {axis: size}
        yield {}
        if (self.outline.body + len(self.ends)) * self.lanes <= MAX_TILE_INSTRUCTIONS:
            yield from ({axis: min(self.vectors[axis], self.lanes)} for axis in self.fastest)


def streamed(axes: Sequence[Axis], operands: Sequence[Index | Element], lane_axis: Axis | None) -> list[Axis]:
    """If the lanes' axis is all that one operand of a product has to itself, the axes that the other one has."""
    own = [
        [axis for axis in axes if axis in a.axes and axis not in b.axes] for a, b in itertools.permutations(operands, 2)
    ]
    return next((other for mine, other in itertools.permutations(own, 2) if mine == [lane_axis]), [])


@lru_cache(16384)
def access_of(offset: Index, axis: Axis | None, lanes: int) -> _Access:
    if axis is None or axis not in offset.axes:
        return _Access(offset, False, None)
    lane, block = Axis(LANE, min(lanes, axis.size)), Axis("block", -(-axis.size // lanes))
    in_block = offset.substitute({axis: Index.of(block) * lanes + Index.of(lane)})
    if in_block.stride(lane) in (0, 1):
        return _Access(offset, False, None)
    if runs := find_runs(in_block, lane, range(lane.size), lanes):
        return _Access(offset, True, None, len(runs))
    for other in sorted(offset.axes - {axis}):
        along = Axis(LANE, min(lanes, other.size))
        if offset.substitute({other: Index.of(along)}).stride(along) == 1:
            return _Access(offset, True, other)
    return _Access(offset, True, None)


@lru_cache(16384)
def span(offset: Index, axis: Axis) -> int:
    start = dict.fromkeys(offset.axes, Index.of(0))
    return abs(offset.substitute(start | {axis: Index.of(axis.size - 1)}).constant - offset.substitute(start).constant)


@lru_cache(16384)
def _moving(index: Index) -> Index:
    """Without its constant. Most accesses of a large kernel are then alike, and are looked into once."""
    return Index(index.terms)


def _operations(scalars: list[Scalar]) -> int:
    return sum(12 if scalar.instruction in LIBM else 1 for scalar in scalars if scalar.arguments)


def _pieces(count: int, size: int) -> list[tuple[int, int]]:
    """(size, repeats) of the tiles that cover `count`."""
    return [(size, count // size), *([(count % size, 1)] if count % size else [])]
