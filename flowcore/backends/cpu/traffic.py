"""Estimates what a kernel gains by joining a loop, in the time that so many bytes take to come from memory."""

import math
from collections.abc import Mapping
from typing import NamedTuple

from flowcore.backends.cpu.cost import streamed
from flowcore.backends.cpu.slabs import Cut, Member, Turns
from flowcore.compiler.kernel import Buffer, Kernel, Layouts

CACHE_BYTES = 48 << 20
"""After so much other traffic, a value has left all the caches."""
MEETING = 30_000
"""What the threads lose in waiting for each other after a kernel. In a loop they do not."""
CALL = 2_000
"""What a kernel costs in each further turn."""
JUMP = 300
"""What it costs to go on to another run of bytes."""
STEPS_PER_BYTE = 4
"""Multiply-adds that take as long as one byte."""
NARROW = 0.2
"""How much slower a matrix product is whose tile is only one vector wide."""


class Touch(NamedTuple):
    cut: Cut | None
    time: int
    """How many bytes the loop had touched by then."""
    exposed: float


class Traffic:
    """The buffers that a loop's kernels have touched so far. `users` counts a buffer's kernels in the whole plan."""

    def __init__(self, turns: Turns, users: Mapping[Buffer, int], layouts: Layouts) -> None:
        self.turns, self.users, self.layouts = turns, users, layouts
        self.touches: dict[Buffer, list[Touch]] = {}
        self.time = self.uncut = 0

    def has_cut(self, buffer: Buffer) -> bool:
        return buffer in self.touches and self.touches[buffer][-1].cut is not None

    def gain(self, member: Member) -> float:
        kernel, axis, turns = member.whole.kernel, member.axis, self.turns.full
        gain = float(MEETING - turns * CALL)
        is_one_vector = axis == member.whole.lane_axis and self.turns.share(axis) == member.whole.lanes
        if is_one_vector and streamed(kernel.axes, kernel.factors, axis):
            gain -= NARROW * _work(kernel)
        for buffer, cut in member.cuts.items():
            size, earlier = buffer.nbytes, self.touches.get(buffer)
            if cut is None:
                gain -= (turns - 1) * size * _missed(self.uncut + size)
            elif earlier and earlier[-1].cut == cut:
                since = self.time - earlier[-1].time
                # What no later kernel reads need not have been written to memory either.
                write = earlier[0].exposed if len(earlier) + 1 == self.users[buffer] else 0
                gain += size * (_missed(since) - _missed(since / turns)) * (_exposed(kernel) + write)
            elif member.merge and buffer in kernel.written:
                gain -= 2 * size * _missed(size)
            else:
                run = abs(self.layouts[buffer].step(*cut)) * buffer.dtype.itemsize
                gain -= size * _missed(size) * JUMP / max(run, JUMP)
        return gain

    def add(self, member: Member) -> None:
        for buffer, cut in member.cuts.items():
            self.touches.setdefault(buffer, []).append(Touch(cut, self.time, _exposed(member.whole.kernel)))
        self.time += sum(buffer.nbytes * (1 if cut else self.turns.full) for buffer, cut in member.cuts.items())
        self.uncut += sum(buffer.nbytes for buffer, cut in member.cuts.items() if cut is None)


def _missed(since: float) -> float:
    """The cost of a byte that was last touched so many bytes ago. It grows from one level of cache to the next."""
    return min(1, math.sqrt(since / CACHE_BYTES))


def _exposed(kernel: Kernel) -> float:
    """The share of its waiting for memory that a kernel cannot hide behind arithmetic."""
    return 1 / (1 + (_work(kernel) / sum(buffer.nbytes for buffer in kernel.buffers)) ** 2)


def _work(kernel: Kernel) -> float:
    return kernel.size * kernel.fold.length / STEPS_PER_BYTE if kernel.fold and kernel.is_contraction else 0
