"""Every call to CuPy passes through this class.

All work is queued in order on the default stream. That is also where CuPy and PyTorch work unless told
otherwise, and it is what makes freed memory safe to hand out again at once.
"""

import gc
import itertools
import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from flowcore.backends.cuda.install import OutOfMemoryError, explain
from flowcore.backends.host import get_num_threads

ENTRY = "kernel"
OPTIONS = ("--fmad=false",)
"""A product and a sum are fused only where a formula says so, as on the CPU."""
BLOCK = 256
"""The threads in a block of every kernel."""
MAX_IN_FLIGHT = 32
"""The most launches and uploads that are queued and unfinished. The next one waits."""
UPLOAD_BYTES = 1 << 24
"""An upload goes in pieces of this size, which with MAX_IN_FLIGHT bounds the pinned memory in use."""
BRANCHES = 8

type Stream = Any
type Work = Callable[[Stream], None]
"""Queues something on a stream."""


class Turn(NamedTuple):
    """Where a work goes in a graph: after what is on its branch, and after the works that it waits for."""

    branch: int = 0
    waits: Sequence[int] = ()


class Driver:
    """One GPU. Entering it takes its lock, and makes it and the default stream CuPy's current ones."""

    def __init__(self, index: int) -> None:
        self.index, self.peak_bytes = index, 0
        self._lock = threading.RLock()
        self._outer: list[Stream] = []
        self._kernels: dict[str, Any] = {}
        _check_not_forked()
        try:
            import cupy

            self._cupy, self._cuda, self._runtime = cupy, cupy.cuda, cupy.cuda.runtime
            self.count: int = self._runtime.getDeviceCount()
            if index < self.count:
                self._open()
        except Exception as error:
            raise RuntimeError(f"cuda:{index} cannot be used: {explain(error)}") from error
        if index >= self.count:
            raise RuntimeError(f"cuda:{index} cannot be used: the last GPU here is cuda:{self.count - 1}")

    def _open(self) -> None:
        self._device, self.stream = self._cuda.Device(self.index), self._cuda.Stream.null
        self._pool = self._cupy.get_default_memory_pool()
        _Process.started = True
        with self:
            properties = self._runtime.getDeviceProperties(self.index)
            self._branches = [self.new_stream() for _ in range(BRANCHES)]
            self._in_flight = deque((self._cuda.Event(disable_timing=True), object()) for _ in range(MAX_IN_FLIGHT))
        self.name: str = properties["name"].decode()
        self.capability: tuple[int, int] = properties["major"], properties["minor"]
        self.processors: int = properties["multiProcessorCount"]
        # CuPy imports without a compiler, and looks for one only when asked.
        self.compile([f'extern "C" __global__ void {ENTRY}() {{}}\n'])

    def __enter__(self) -> None:
        _check_not_forked()
        self._device.__enter__()
        self._lock.acquire()
        # Not by `with`, which would forget a stream that the caller chose by `use()`.
        self._outer.append(self._cuda.get_current_stream())
        self.stream.use()

    def __exit__(self, *error: object) -> None:
        self._outer.pop().use()
        self._lock.release()
        self._device.__exit__()

    def select(self) -> None:
        """Make this the calling thread's GPU for CuPy too."""
        self._device.use()

    def versions(self) -> str:
        return f"CuPy {self._cupy.__version__}, NVRTC {'.'.join(map(str, self._cuda.nvrtc.getVersion()))}"

    # Memory

    def allocate(self, nbytes: int) -> tuple[object, int]:
        """Return the owner of new memory, which frees it when collected, and the address."""
        with self:
            try:
                memory = self._pool.malloc(nbytes)
            except MemoryError:
                free, total = self._runtime.memGetInfo()
                raise OutOfMemoryError(
                    f"cuda:{self.index} is out of memory: {nbytes / 2**20:,.0f} MiB more were needed, with "
                    f"{self._pool.used_bytes() / 2**20:,.0f} MiB in use here and {free / 2**20:,.0f} of "
                    f"{total / 2**20:,.0f} MiB free. Use a smaller batch or mixed precision, or drop tensors and graphs"
                ) from None
            self.peak_bytes = max(self.peak_bytes, self._pool.used_bytes())
        return memory, memory.ptr

    def memory(self) -> tuple[int, int, int, int]:
        """The bytes in use, those held by the pool, and the GPU's free and total bytes."""
        with self:
            return self._pool.used_bytes(), self._pool.total_bytes(), *self._runtime.memGetInfo()

    def empty_cache(self) -> None:
        with self:
            self._pool.free_all_blocks()

    def upload(self, address: int, array: NDArray[Any], stream: Stream = None) -> None:
        """Queue a copy of `array`, which may be changed as soon as this returns."""
        source, stream = np.ascontiguousarray(array).reshape(-1).view(np.uint8), stream or self.stream
        with self:
            for start in range(0, source.size, UPLOAD_BYTES):
                # From pageable memory CUDA may wait for the stream; from the caller's pinned memory it reads late.
                piece = source[start : start + UPLOAD_BYTES]
                pinned = self._cuda.alloc_pinned_memory(piece.size)
                np.frombuffer(pinned, np.uint8, piece.size)[:] = piece
                runtime = self._runtime
                runtime.memcpyAsync(address + start, pinned.ptr, piece.size, runtime.memcpyHostToDevice, stream.ptr)
                self.throttle(stream, keep=pinned)

    def download(self, array: NDArray[Any], address: int) -> None:
        """Wait for the queued work, then fill a contiguous array. Other threads can go on queueing."""
        _check_not_forked()
        with self._device:
            self._runtime.memcpy(array.ctypes.data, address, array.nbytes, self._runtime.memcpyDeviceToHost)

    def synchronize(self) -> None:
        _check_not_forked()
        with self._device:
            self.stream.synchronize()

    # Exchange with other libraries

    def export(self, owner: object, address: int, shape: Sequence[int], dtype: Any, strides: Sequence[int]) -> Any:
        """A CuPy array over our memory. Strides count elements."""
        span = 1 + sum(max(size - 1, 0) * abs(step) for size, step in zip(shape, strides, strict=True))
        memory = self._cuda.UnownedMemory(address, span * dtype.itemsize, owner, self.index)
        pointer = self._cuda.MemoryPointer(memory, 0)
        return self._cupy.ndarray(shape, dtype, pointer, tuple(step * dtype.itemsize for step in strides))

    def adopt(self, data: Any) -> Any:
        """Another library's GPU array as a CuPy array, which the default stream of its GPU may then read."""
        cupy = self._cupy
        if not isinstance(data, cupy.ndarray):
            data = cupy.from_dlpack(data) if hasattr(data, "__dlpack__") else cupy.asarray(data)
        with data.device:
            if (theirs := self._cuda.get_current_stream()).ptr != self.stream.ptr:
                self.stream.wait_event(theirs.record())
        return data

    # Kernels

    def compile(self, sources: Sequence[str]) -> list[Any]:
        """NVRTC releases the GIL, so new kernels compile side by side. CuPy also keeps them on disk."""

        def build(source: str) -> Any:
            kernel = self._cupy.RawKernel(source, ENTRY, OPTIONS)
            with self._device:
                kernel.compile()
            return self._kernels.setdefault(source, kernel)

        _check_not_forked()
        if len(new := set(sources) - self._kernels.keys()) > 1:
            with ThreadPoolExecutor(get_num_threads()) as threads:
                for source in new:
                    threads.submit(build, source)
        # NVRTC's own start-up can fail in a race, so what failed there is tried again alone, and raises here.
        return [self._kernels.get(source) or build(source) for source in sources]

    # The rest is called with the driver entered.

    def launch(self, kernel: Any, blocks: int, addresses: Iterable[int], stream: Stream) -> None:
        # CuPy passes a Python int by value in 64 bits, which is what a pointer takes.
        kernel((blocks,), (BLOCK,), tuple(addresses), stream=stream)

    def copy(self, target: int, source: int, nbytes: int) -> None:
        self._runtime.memcpyAsync(target, source, nbytes, self._runtime.memcpyDeviceToDevice, self.stream.ptr)

    def new_stream(self) -> Stream:
        """A stream that neither waits for the default one nor holds it up."""
        return self._cuda.Stream(non_blocking=True)

    def throttle(self, stream: Stream, keep: object = None) -> None:
        """Count what was just queued as in flight, and hold `keep` until it has finished."""
        event, _ = self._in_flight[0]
        event.synchronize()
        event.record(stream)
        self._in_flight[0] = event, keep
        self._in_flight.rotate(-1)

    def capture(self, works: Sequence[Work], turns: Sequence[Turn] = ()) -> Any:
        """Record works as a CUDA graph without running them. The graph keeps alive nothing that it uses."""
        turns = turns or [Turn()] * len(works)
        origin, done = self._branches[0], list[Any]()
        others = [self._branches[branch] for branch in sorted({turn.branch for turn in turns} - {0})]
        origin.begin_capture()
        try:
            for stream in others:
                stream.wait_event(origin.record())
            for work, (branch, waits) in zip(works, turns, strict=True):
                stream = self._branches[branch]
                for number in waits:
                    stream.wait_event(done[number])
                work(stream)
                done.append(stream.record())
            for stream in others:
                origin.wait_event(stream.record())
        except BaseException:
            with suppress(RuntimeError):  # Ending a spoilt capture fails, but frees the streams.
                origin.end_capture()
            raise
        return origin.end_capture()

    def time(self, works: Sequence[Work]) -> list[float]:
        """Run the works in turn, and return the seconds that the GPU spent on each."""
        events = [self._cuda.Event() for _ in range(len(works) + 1)]
        events[0].record(self.stream)
        for work, event in zip(works, events[1:], strict=True):
            work(self.stream)
            event.record(self.stream)
        events[-1].synchronize()
        return [self._cuda.get_elapsed_time(*pair) / 1e3 for pair in itertools.pairwise(events)]


class _Process:
    started = False
    forked = False
    """Whether this process was forked from one in which CUDA had started."""


def _after_fork() -> None:
    _Process.forked = _Process.started
    if _Process.forked:
        gc.freeze()  # Collecting an inherited graph or event would call CUDA.


def _check_not_forked() -> None:
    if _Process.forked:
        raise RuntimeError(
            "CUDA cannot be used in a process forked after it had started. Keep a loader's workers on NumPy and "
            "upload with DataLoader(to=flow.cuda.Uploader()), or start processes with the 'spawn' method"
        )


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
