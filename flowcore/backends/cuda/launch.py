"""Launches a plan: step by step at first, and as one CUDA graph once it is clear which addresses stay put.

A graph has its addresses built in. Those of parameters seldom change, and the plan is captured again when they
do. Results, and arguments that keep moving, get a fixed stand-in, which is copied to or from them on each call.
"""

import itertools
import warnings
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

from flowcore.backends.cuda.branches import spread
from flowcore.backends.cuda.driver import Driver, Work
from flowcore.backends.cuda.problem import Routine
from flowcore.compiler.kernel import Buffer, Layout
from flowcore.compiler.memory import ALIGNMENT
from flowcore.compiler.plan import Code, Plan

VECTOR_BYTES = 16
PATIENCE = 16
"""An argument that moves twice within this many calls is taken to keep moving."""


class Needs(NamedTuple):
    """What it takes to launch a code."""

    run: str | Routine
    """The text to compile, or a library's routine."""
    aligned: frozenset[Buffer] = frozenset()
    """The buffers whose addresses must be multiples of VECTOR_BYTES."""


def compile_codes(driver: Driver, codes: Sequence[Code]) -> list[Any]:
    """Return for each code its kernel, or its routine."""
    runs = [code.detail.run for code in codes]
    kernels = iter(driver.compile([run for run in runs if isinstance(run, str)]))
    return [next(kernels) if isinstance(run, str) else run for run in runs]


class _Span(NamedTuple):
    """The bytes of an argument or result, counted from its address. Negative strides reach below that."""

    start: int
    nbytes: int


class _Frame(NamedTuple):
    """The memory of one run: the arena, and stand-ins for some arguments and results."""

    owner: object
    arena: int
    stand_ins: dict[int, int]


class LoadedPlan:
    """Arguments and results are numbered together, as slots."""

    def __init__(self, plan: Plan, driver: Driver, replayed: bool) -> None:
        self.driver, self.replayed, self.name = driver, replayed, plan.program.name
        self.arena_bytes, self.turns = plan.arena_bytes, spread(plan) if replayed else []
        self.steps = [
            (run, code.tasks, [plan.places[buffer] for buffer in _parameters(code)])
            for run, code in zip(compile_codes(driver, plan.codes), plan.codes, strict=True)
        ]

        def slots(buffers: Iterable[Buffer]) -> set[int]:
            return {plan.places[buffer].base - 1 for buffer in buffers} - {-1}

        nodes, count = [*plan.program.arguments, *plan.program.results], len(plan.program.arguments)
        self.spans: dict[int, _Span] = {}
        for slot in sorted(slots(buffer for code in plan.codes for buffer in code.kernel.buffers)):
            node = nodes[slot]
            extent = Layout.of(node).extent
            self.spans[slot] = _Span(extent.start * node.dtype.itemsize, len(extent) * node.dtype.itemsize)
        stored = [slots(element.buffer for element, _ in code.kernel.stores) for code in plan.codes]
        self.arguments = {slot for slot in self.spans if slot < count}
        self.written: set[int] = set().union(*stored)
        self.aligned = slots(buffer for code in plan.codes for buffer in code.detail.aligned) & self.arguments

        self.calls = 0
        self.steady = sorted(self.arguments)
        self.seen: list[int] | None = None
        """The addresses of the steady slots at the last call."""
        self.moved_at: dict[int, int] = {}
        self.captured: tuple[Any, _Frame] | None = None

    def __call__(self, addresses: Sequence[int]) -> None:
        driver = self.driver
        with driver:
            if self.replayed and self._is_settled(addresses) and (captured := self._captured(addresses)):
                graph, frame = captured
                self._run(frame, addresses, [graph.launch])
            else:
                # Whoever gets the frame's memory next is on the same stream, and so runs after these steps.
                frame = self._frame(self._misaligned(addresses))
                self._run(frame, addresses, self._works(frame, addresses))
            driver.throttle(driver.stream)

    def profile(self, addresses: Sequence[int]) -> list[float]:
        """Run the plan once, step by step, and return the seconds of each code."""
        seconds: list[float] = []
        with self.driver:
            frame = self._frame(self._misaligned(addresses))
            works = self._works(frame, addresses)
            self._run(frame, addresses, [lambda stream: seconds.extend(self.driver.time(works))])
        return seconds

    def _is_settled(self, addresses: Sequence[int]) -> bool:
        """Note which arguments have moved. Returns whether all of those are known to keep moving."""
        self.calls += 1
        now, before = [addresses[slot] for slot in self.steady], self.seen
        if now == before:
            return True
        moved = {slot for slot, old, new in zip(self.steady, before or now, now, strict=True) if old != new}
        restless = {slot for slot in moved if self.calls - self.moved_at.get(slot, -PATIENCE) < PATIENCE}
        self.moved_at |= dict.fromkeys(moved, self.calls)
        self.steady = [slot for slot in self.steady if slot not in restless]
        self.seen, self.captured = [addresses[slot] for slot in self.steady], None
        return before is not None and moved == restless

    def _captured(self, addresses: Sequence[int]) -> tuple[Any, _Frame] | None:
        if self.captured is None:
            frame = self._frame(self.spans.keys() - set(self.steady) | self._misaligned(addresses))
            try:
                self.captured = self.driver.capture(self._works(frame, addresses), self.turns), frame
            except RuntimeError as error:
                self.replayed = False
                warnings.warn(f"{self.name} runs kernel by kernel, since its capture failed: {error}", stacklevel=1)
        return self.captured

    def _misaligned(self, addresses: Sequence[int]) -> set[int]:
        """A view can start anywhere."""
        return {slot for slot in self.aligned if addresses[slot] % VECTOR_BYTES}

    def _frame(self, slots: Iterable[int]) -> _Frame:
        spans = {slot: self.spans[slot] for slot in slots}
        sizes = [self.arena_bytes, *[span.start % ALIGNMENT + span.nbytes for span in spans.values()]]
        *offsets, nbytes = itertools.accumulate((size + -size % ALIGNMENT for size in sizes), initial=0)
        owner, base = self.driver.allocate(nbytes) if nbytes else (None, 0)
        arena, *starts = (base + offset for offset in offsets)
        pairs = zip(spans.items(), starts, strict=True)
        return _Frame(owner, arena, {slot: at + s.start % ALIGNMENT - s.start for (slot, s), at in pairs})

    def _works(self, frame: _Frame, addresses: Sequence[int]) -> list[Work]:
        bases = [frame.arena, *map(frame.stand_ins.get, itertools.count(), addresses)]
        return [
            bind(self.driver, run, blocks, [bases[base] + offset for base, offset in places])
            for run, blocks, places in self.steps
        ]

    def _run(self, frame: _Frame, addresses: Sequence[int], works: Iterable[Work]) -> None:
        driver = self.driver
        for slot, stand_in in frame.stand_ins.items():
            if slot in self.arguments:
                start, nbytes = self.spans[slot]
                driver.copy(stand_in + start, addresses[slot] + start, nbytes)
        for work in works:
            work(driver.stream)
        for slot, stand_in in frame.stand_ins.items():
            if slot in self.written:
                start, nbytes = self.spans[slot]
                driver.copy(addresses[slot] + start, stand_in + start, nbytes)


def bind(driver: Driver, run: Any, blocks: int, addresses: Sequence[int]) -> Work:
    if isinstance(run, Routine):
        a, b, result, workspace = addresses
        return partial(run.run, a, b, result, workspace)
    return partial(driver.launch, run, blocks, addresses)


def _parameters(code: Code) -> list[Buffer]:
    """A routine takes its operands, its result and its workspace, even if the operands are one buffer."""
    buffers = code.kernel.buffers
    return [buffers[0], *buffers[-3:]] if isinstance(code.detail.run, Routine) else buffers
