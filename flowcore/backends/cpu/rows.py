"""Moves scattered lanes a row of the tile at a time, and transposes them in registers.

This is what makes a change of layout cost little more than a copy.
"""

from collections.abc import Sequence

from flowcore.backends.cpu.assembler import Assembler
from flowcore.backends.cpu.instructions import memory_type, shuffle
from flowcore.backends.cpu.point import Point
from flowcore.compiler.kernel import Element
from flowcore.symbolic.index import Axis, Index

Places = dict[Axis, Index]


class Rows:
    """One element of a buffer, at all the points of a tile. In `tile`, the places are still variables."""

    def __init__(self, tile: Point, points: Sequence[Places], element: Element, offset: Index, along: Axis) -> None:
        self.tile, self.buffer, self.offset, self.length = tile, element.buffer, offset, along.size
        self.scalar = memory_type(element.buffer.dtype)
        self.vector = f"<{tile.width} x {self.scalar}>"
        self.rows = [
            (start, [points.index({**start, along: Index.of(step)}) for step in range(along.size)])
            for start in points
            if start[along] == Index.of(0)
        ]

    @staticmethod
    def find(tile: Point, points: Sequence[Places], element: Element) -> "Rows | None":
        element = element.substitute(tile.values)
        offset = element.at[0]
        if tile.width == 1 or offset.stride(tile.lane) in (0, 1) or element.bounds or element.buffer.dtype.kind == "b":
            return None
        places = [place for place in points[0] if offset.stride(place) == 1 and place.size <= tile.width]
        return Rows(tile, points, element, offset, places[0]) if places else None

    def load(self) -> dict[int, str]:
        """Return the vector of each point, by its number."""
        asm, short = self.tile.asm, f"<{self.length} x {self.scalar}>"
        vectors: dict[int, str] = {}
        widen = [min(lane, self.length) for lane in range(self.tile.width)]
        for start, numbers in self.rows:
            lines = [asm.value(f"load {short}, {address}") for address in self._addresses(start)]
            columns = _transpose(asm, [shuffle(asm, line, short, widen) for line in lines], self.vector)
            vectors |= dict(zip(numbers, columns, strict=False))
        return vectors

    def store(self, vectors: Sequence[str]) -> None:
        asm = self.tile.asm
        for start, numbers in self.rows:
            columns = [vectors[number] for number in numbers] + ["poison"] * (self.tile.width - self.length)
            for line, address in zip(_transpose(asm, columns, self.vector), self._addresses(start), strict=True):
                short = shuffle(asm, line, self.vector, range(self.length))
                asm.do(f"store <{self.length} x {self.scalar}> {short}, {address}")

    def _addresses(self, start: Places) -> list[str]:
        offsets = [self.offset.substitute(start | lane) for lane in self.tile.lanes]
        return [f"ptr {self.tile.address(self.buffer, at)}, align {self.buffer.dtype.itemsize}" for at in offsets]


def _transpose(asm: Assembler, vectors: list[str], type_: str) -> list[str]:
    """Swap the two off-diagonal quarters of the square, then those of each quarter, and so on."""
    width = len(vectors)
    for gap in (width >> level for level in range(1, width.bit_length())):
        low = [width + lane - gap if lane & gap else lane for lane in range(width)]
        high = [width + lane if lane & gap else lane + gap for lane in range(width)]
        vectors = [
            shuffle(asm, vectors[row & ~gap], type_, high if row & gap else low, vectors[row | gap])
            for row in range(width)
        ]
    return vectors
