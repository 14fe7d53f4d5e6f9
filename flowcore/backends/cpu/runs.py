"""Lanes that are not one whole vector in memory may still lie in a few runs, each of which is one masked access.

So it is for a slice or a concatenation that starts inside a block, a ragged end, and a small stride.
"""

from collections.abc import Iterable
from typing import NamedTuple

from flowcore.backends.cpu.assembler import Assembler
from flowcore.backends.cpu.instructions import memory_type, shuffle
from flowcore.dtypes import DType
from flowcore.symbolic.index import Axis, Index

MIN_LANES = 4
"""For each run, on average. With fewer it is no slower to move them one by one."""


class Run(NamedTuple):
    start: Index
    slots: dict[int, int]
    """How far beyond `start` each of its lanes lies."""

    def load(self, asm: Assembler, address: str, mask: str, into: str, dtype: DType, width: int) -> str:
        """Return `into`, with this run's lanes read where `mask` is set."""
        vector = f"<{width} x {memory_type(dtype)}>"
        function = f"{vector} @llvm.masked.load.{_suffix(dtype, width)}"
        asm.declarations[f"declare {function}(ptr, i32, <{width} x i1>, {vector})"] = None
        wanted = self._by_slot(asm, mask, f"<{width} x i1>", width)
        read = asm.value(
            f"call {function}(ptr {address}, i32 {dtype.itemsize}, <{width} x i1> {wanted}, {vector} zeroinitializer)"
        )
        return shuffle(asm, read, vector, [self.slots.get(lane, width + lane) for lane in range(width)], into)

    def store(self, asm: Assembler, address: str, mask: str, values: str, dtype: DType, width: int) -> None:
        vector, flags = f"<{width} x {memory_type(dtype)}>", f"<{width} x i1>"
        function = f"void @llvm.masked.store.{_suffix(dtype, width)}"
        asm.declarations[f"declare {function}({vector}, ptr, i32, {flags})"] = None
        values, mask = self._by_slot(asm, values, vector, width), self._by_slot(asm, mask, flags, width)
        asm.do(f"call {function}({vector} {values}, ptr {address}, i32 {dtype.itemsize}, {flags} {mask})")

    def _by_slot(self, asm: Assembler, register: str, type_: str, width: int) -> str:
        lanes = {slot: lane for lane, slot in self.slots.items()}
        return shuffle(asm, register, type_, [lanes.get(slot, width) for slot in range(width)], "zeroinitializer")


def find_runs(offset: Index, lane: Axis, numbers: Iterable[int], width: int) -> list[Run]:
    """Group the lanes of these `numbers`. There are no runs if they would be short, or if two lanes meet."""
    if abs(offset.stride(lane) or 0) * MIN_LANES > width:
        return []
    offsets = {number: offset.substitute({lane: Index.of(number)}) for number in numbers}
    found: list[Run] = []
    for number, at in sorted(offsets.items(), key=lambda item: item[1].constant):
        if near := [run for run in found if run.start.terms == at.terms and at.constant - run.start.constant < width]:
            near[0].slots[number] = at.constant - near[0].start.constant
        else:
            found.append(Run(at, {number: 0}))
    return found if len(found) * MIN_LANES <= len(offsets) == len({*offsets.values()}) else []


def _suffix(dtype: DType, width: int) -> str:
    return f"v{width}{'i' if memory_type(dtype).startswith('i') else 'f'}{8 * dtype.itemsize}.p0"
