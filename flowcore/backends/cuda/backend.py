"""Fits kernels to a GPU, and launches a plan's kernels one after another."""

import itertools
import time
from collections.abc import Iterator, Sequence

from flowcore.backends import Launch
from flowcore.backends.cuda.driver import Driver
from flowcore.backends.cuda.emit import BLOCK, ENTRY, REGISTRY, WARP, emit
from flowcore.compiler.kernel import Kernel, Layout, Layouts
from flowcore.compiler.plan import Code, Plan
from flowcore.compiler.split import split_fold

BUSY_THREADS = 1 << 16
"""About how many threads keep a large GPU occupied."""
TERMS_PER_THREAD = 16


class CudaBackend:
    registry = REGISTRY

    def __init__(self, driver: Driver) -> None:
        self.driver = driver

    def generate(self, kernels: Sequence[Kernel], layouts: Layouts) -> list[Code]:
        scheduled = [pair for kernel in kernels for pair in _schedule(kernel)]
        for kernel, _ in scheduled:
            for buffer in kernel.buffers:
                layouts.setdefault(buffer, Layout.dense(buffer.shape))
        return [emit(kernel, layouts, team) for kernel, team in scheduled]

    def load(self, plan: Plan) -> Launch:
        return _LoadedPlan(self.driver, plan)


class _LoadedPlan:
    def __init__(self, driver: Driver, plan: Plan) -> None:
        self.driver, self.arena_bytes = driver, plan.arena_bytes
        self.steps = [
            (driver.compile(code.source, ENTRY), code.tasks, [plan.places[b] for b in code.kernel.buffers])
            for code in plan.codes
        ]

    def __call__(self, addresses: Sequence[int]) -> None:
        for _ in self._launches(addresses):
            pass

    def profile(self, addresses: Sequence[int]) -> list[float]:
        times = [time.perf_counter()]
        for _ in self._launches(addresses):
            self.driver.synchronize()
            times.append(time.perf_counter())
        return [end - start for start, end in itertools.pairwise(times)]

    def _launches(self, addresses: Sequence[int]) -> Iterator[None]:
        # Everything is queued on one stream, so whoever gets this memory next runs after these kernels.
        arena, arena_address = self.driver.allocate(self.arena_bytes)
        bases = [arena_address, *addresses]
        for function, blocks, places in self.steps:
            self.driver.launch(function, blocks, BLOCK, [bases[base] + offset for base, offset in places])
            yield
        del arena


def _schedule(kernel: Kernel) -> Iterator[tuple[Kernel, int]]:
    """Yield the kernels that do `kernel`'s work, each with the threads that share one of its results."""
    fold = kernel.fold
    if fold is None or fold.length < 2 * WARP or kernel.size >= BUSY_THREADS // 2:
        yield kernel, 1
        return
    parts = min(BUSY_THREADS // (kernel.size * WARP), fold.length // (WARP * TERMS_PER_THREAD), fold.axes[0].size)
    if parts < 2:
        yield kernel, WARP
        return
    first, rest = split_fold(kernel, -(-fold.axes[0].size // parts))
    yield first, WARP
    yield from _schedule(rest)
