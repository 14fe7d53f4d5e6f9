"""The state of the emulated GPUs: their memory, and streams whose work runs as late as CUDA allows.

Nothing runs until the host waits for it, so a buffer that is reused too early gives a wrong result. With
`hasty`, side streams instead run as early as they may, which shows a wait that they lack.
"""

import bisect
import ctypes
import threading
from collections import Counter, defaultdict, deque

import numpy as np

from tests.emulator.kernels import Compiler
from tests.guarded import guarded_memory

DEVICES = 2


class CudaError(RuntimeError):
    pass


class Queue:
    """A stream's work: callables, and (queue, count) for a wait until that queue has done so many."""

    def __init__(self, machine, device):
        self.machine, self.device = machine, device
        self.pending, self.done = deque(), 0
        self.capture, self.tails = None, set()
        """The capture that it is part of, and the works there that its next one follows."""

    @property
    def end(self):
        return self, self.done + len(self.pending)

    def put(self, work):
        if self.machine.local.device != self.device:
            raise CudaError("cudaErrorInvalidResourceHandle: the stream belongs to another device")
        if self.capture:
            self.capture.works.append((work, self.tails))
            self.tails = {len(self.capture.works) - 1}
            return
        with self.machine.lock:
            self.pending.append(work)
            if self.machine.hasty and self not in self.machine.defaults:
                self.advance(self.end[1])

    def advance(self, count):
        with self.machine.lock:
            while self.done < count:
                work = self.pending.popleft()
                self.done += 1
                work() if callable(work) else work[0].advance(work[1])

    def wait(self):
        if self.capture:
            self.capture.spoilt = True
            raise CudaError("cudaErrorStreamCaptureUnsupported")
        self.machine.counts["wait"] += 1
        self.advance(self.end[1])


class Pool:
    """Hands freed memory out again at once, like CuPy's. Each block ends at a forbidden page."""

    def __init__(self):
        self.blocks, self.starts = {}, []
        self.free = defaultdict(list)
        self.used, self.limit = 0, 1 << 32

    def take(self, nbytes):
        nbytes += -nbytes % 16
        if self.used + nbytes > self.limit:
            raise MemoryError(f"Out of memory allocating {nbytes:,} bytes")
        self.used += nbytes
        if self.free[nbytes]:
            return self.free[nbytes].pop()
        memory, address = guarded_memory(nbytes)
        self.blocks[address] = memory
        bisect.insort(self.starts, address)
        return address

    def give(self, address):
        self.used -= self.blocks[address].nbytes
        self.free[self.blocks[address].nbytes].append(address)

    def release(self):
        for addresses in list(self.free.values()):
            while addresses:
                self.starts.remove(address := addresses.pop())
                del self.blocks[address]

    def holds(self, address, nbytes=1):
        place = bisect.bisect(self.starts, address)
        return bool(place) and address + nbytes <= (start := self.starts[place - 1]) + self.blocks[start].nbytes


class _Local(threading.local):
    device = 0

    def __init__(self):
        self.devices, self.streams = [], defaultdict(list)


class Machine:
    def __init__(self, folder):
        self.compiler, self.lock, self.local = Compiler(folder), threading.RLock(), _Local()
        self.pools, self.pinned = [Pool() for _ in range(DEVICES)], Pool()
        self.defaults = [Queue(self, device) for device in range(DEVICES)]
        self.queues = {}
        self.reverse = self.hasty = False
        self.launched, self.counts = [], Counter()
        """The source of each kernel that ran or is queued, and how often each kind of call was made."""
        self.clock = 0.0
        self.seconds = {"kernel": 1e-3, "cuBLAS": 1e-5, "cuDNN": 1e-5}
        """What each takes on the emulated clock."""
        self.faults = {}
        """A library's name to "absent", "refuses", "wrong", "idle" or "uncapturable"."""

    @property
    def pool(self):
        return self.pools[self.local.device]

    def queue(self, pointer):
        return self.queues[pointer] if pointer else self.defaults[self.local.device]

    def drain(self):
        for queue in (*self.defaults, *self.queues.values()):
            queue.advance(queue.end[1])

    def submit(self, kind, pointer, addresses, work):
        """Queue work that uses the current device's memory."""
        pool = self.pool

        def run():
            assert all(map(pool.holds, addresses)), f"a {kind} call uses memory that is not its GPU's"
            self.clock += self.seconds.get(kind, 0)
            work()

        self.counts[kind] += 1
        self.queue(pointer).put(run)

    def call_library(self, name, pointer, addresses, compute, result):
        """Queue `result[...] = compute()`, as spoilt by the library's fault, if it has one."""
        fault, queue = self.faults.get(name), self.queue(pointer)
        if fault == "refuses" or (fault == "uncapturable" and queue.capture):
            if queue.capture:
                queue.capture.spoilt = True
            raise CudaError(f"{name} refuses")

        def work():
            if fault != "idle":
                with np.errstate(all="ignore"):
                    result[...] = compute() * (1.1 if fault == "wrong" else 1)

        self.submit(name, pointer, addresses, work)

    def view(self, address, shape, strides, dtype):
        """Device memory as an array. Strides count elements."""
        spans = [(size - 1) * step for size, step in zip(shape, strides, strict=True)]
        low, high = (sum(pick(span, 0) for span in spans) * dtype.itemsize for pick in (min, max))
        nbytes = high - low + dtype.itemsize
        assert any(pool.holds(address + low, nbytes) for pool in self.pools), "a matrix overruns its memory"
        memory = (ctypes.c_char * nbytes).from_address(address + low)
        return np.ndarray(shape, dtype, memory, -low, [step * dtype.itemsize for step in strides])
