"""The part of CuPy that flowcore calls. A test holds every name and parameter here to the installed CuPy."""

import ctypes
import graphlib
import itertools
from types import SimpleNamespace

import numpy as np

from tests.emulator.kernels import parameter_types
from tests.emulator.machine import DEVICES, CudaError, Queue

HOST_TO_DEVICE, DEVICE_TO_HOST, DEVICE_TO_DEVICE = 1, 2, 3
machine = None
"""Set by the fixture."""
_pointers = itertools.count(1 << 40, 64)


class Device:
    def __init__(self, device=None):
        self.id = device

    def __enter__(self):
        machine.local.devices.append(machine.local.device)
        self.use()

    def __exit__(self, *args):
        machine.local.device = machine.local.devices.pop()

    def use(self):
        machine.local.device = self.id


class Event:
    def __init__(self, block=False, disable_timing=False, interprocess=False):
        self._timed, self._place, self._capture, self._time = not disable_timing, None, None, None

    def record(self, stream=None):
        queue = (stream or get_current_stream())._queue
        self._capture, self._tails = queue.capture, queue.tails
        if not queue.capture:
            queue.put(lambda: setattr(self, "_time", machine.clock))
        self._place = queue.end

    def synchronize(self):
        assert not self._capture
        if self._place:
            self._place[0].advance(self._place[1])


def get_elapsed_time(start_event, end_event):
    assert start_event._timed and end_event._timed
    return (end_event._time - start_event._time) * 1e3


class Stream:
    def __init__(self, null=False, non_blocking=False, ptds=False, priority=None):
        assert null or non_blocking, "a blocking stream would tie a capture to the default stream"
        self.ptr = 0 if null else next(_pointers)
        if not null:
            machine.queues[self.ptr] = Queue(machine, machine.local.device)

    @property
    def _queue(self):
        return machine.queue(self.ptr)

    def __enter__(self):
        machine.local.streams[machine.local.device].append(self)

    def __exit__(self, *args):
        machine.local.streams[machine.local.device].pop()

    def use(self):
        machine.local.streams[machine.local.device][-1:] = [self]

    def synchronize(self):
        self._queue.wait()

    def record(self, event=None):
        event = event or Event()
        event.record(self)
        return event

    def wait_event(self, event):
        queue, capture = self._queue, event._capture
        if capture:
            # Waiting draws a stream into the capture, and being waited for by the origin joins it back.
            assert self.ptr, "the default stream cannot be captured"
            queue.capture, queue.tails = capture, queue.tails | event._tails
            capture.members.add(queue)
        else:
            assert not queue.capture, "a capture cannot wait for work outside it"
            queue.put(event._place)

    def begin_capture(self, mode=None):
        if not self.ptr:
            raise RuntimeError("cannot capture on the default (legacy) stream")
        queue = self._queue
        assert not queue.capture
        queue.capture = SimpleNamespace(works=[], spoilt=False, origin=queue, members={queue})

    def end_capture(self):
        capture = self._queue.capture
        unjoined = len(_ancestors(capture.works, self._queue.tails)) < len(capture.works)
        for queue in capture.members:
            queue.capture, queue.tails = None, set()
        if capture.spoilt or unjoined:
            raise CudaError("cudaErrorStreamCaptureInvalidated" if capture.spoilt else "cudaErrorStreamCaptureUnjoined")
        machine.counts["capture"] += 1
        return Graph(capture.works)


Stream.null = Stream(null=True)


def _ancestors(nodes, tails):
    found = set(tails)
    for number in reversed(range(len(nodes))):
        if number in found:
            found |= nodes[number][1]
    return found


def get_current_stream(device_id=-1):
    return (machine.local.streams[machine.local.device] or [Stream.null])[-1]


class Graph:
    def __init__(self, *args):
        """Of the works that may run, the one captured last goes first, which shows a wait that it lacks."""
        (nodes,), ready, self._works = args, [], []
        order = graphlib.TopologicalSorter({number: needs for number, (_, needs) in enumerate(nodes)})
        order.prepare()
        while ready := sorted([*ready, *order.get_ready()]):
            order.done(number := ready.pop())
            self._works.append(nodes[number][0])

    def launch(self, stream=None):
        machine.counts["replay"] += 1
        for work in self._works:
            (stream or get_current_stream())._queue.put(work)


class RawKernel:
    def __init__(self, code, name, options=(), backend="nvrtc"):
        assert f" {name}(" in code
        self._code, self._arity = code, len(parameter_types(code))

    def compile(self, log_stream=None):
        machine.compiler.add(self._code)

    def __call__(self, grid, block, args, **kwargs):
        assert type(grid) is type(block) is tuple and 0 < grid[0] < 2**31 and block == (256,)
        assert all(type(argument) is int for argument in args), "only an int is sure to take a pointer's 64 bits"
        assert len(args) == self._arity <= 4096 // 8
        machine.launched.append(self._code)
        stream = kwargs.pop("stream", None) or get_current_stream()
        assert not kwargs
        machine.submit(
            "kernel", stream.ptr, args, lambda: machine.compiler.run(self._code, *grid, args, machine.reverse)
        )


class UnownedMemory:
    def __init__(self, ptr, size, owner, device_id=-1):
        self.ptr, self.size, self.device_id, self._owner = ptr, size, device_id, owner


class _Pooled:
    def __init__(self, pool, size):
        self.ptr = 0
        self._pool, self.device_id = pool, machine.local.device
        self.ptr = pool.take(size) if size else 0

    def __del__(self):
        if self.ptr:
            self._pool.give(self.ptr)


class MemoryPointer:
    def __init__(self, mem, offset):
        self.mem, self.ptr = mem, mem.ptr + offset


class MemoryPool:
    def malloc(self, size):
        assert get_current_stream() is Stream.null, "the pool keeps each stream's memory apart"
        return MemoryPointer(_Pooled(machine.pool, size), 0)

    def used_bytes(self):
        return machine.pool.used

    def total_bytes(self):
        return sum(block.nbytes for block in machine.pool.blocks.values())

    def free_all_blocks(self, stream=None):
        machine.drain()
        machine.pool.release()


def get_default_memory_pool():
    return MemoryPool()


def alloc_pinned_memory(size):
    memory = _Pooled(machine.pinned, size)
    pinned = (ctypes.c_byte * size).from_address(memory.ptr)
    pinned.mem, pinned.ptr = memory, memory.ptr
    return pinned


class ndarray:
    """Only describes memory. It is its own DLPack capsule."""

    def __init__(self, shape, dtype=float, memptr=None, strides=None, order="C"):
        self.shape, self.dtype, self.data, self.strides = tuple(shape), np.dtype(dtype), memptr, tuple(strides)
        self.device = Device(memptr.mem.device_id)

    def __dlpack_device__(self):
        return 2, self.device.id

    def __dlpack__(self, *, stream=None, max_version=None, dl_device=None, copy=None):
        theirs = machine.queue(0 if stream in (None, 1) else stream)
        theirs.put(get_current_stream()._queue.end)
        return self

    @property
    def __cuda_array_interface__(self):
        described = {"shape": self.shape, "typestr": self.dtype.str, "strides": self.strides, "version": 3}
        return {**described, "data": (self.data.ptr, False), "stream": get_current_stream().ptr or 1}

    def get(self):
        get_current_stream().synchronize()
        steps = [step // self.dtype.itemsize for step in self.strides]
        return machine.view(self.data.ptr, self.shape, steps, self.dtype).copy()


def from_dlpack(array, *, device=None, copy=None):
    with Device(array.__dlpack_device__()[1]):
        return array.__dlpack__(stream=get_current_stream().ptr or 1, max_version=(1, 0), copy=copy)


def asarray(a, dtype=None, order=None):
    described = a.__cuda_array_interface__
    address = described["data"][0]
    device = next(number for number, pool in enumerate(machine.pools) if pool.holds(address))
    pointer = MemoryPointer(UnownedMemory(address, 0, a, device), 0)
    return ndarray(described["shape"], described["typestr"], pointer, described["strides"])


def getDeviceCount():
    return DEVICES


def getDeviceProperties(device):
    # With one multiprocessor, small tensors reach the schedules that a real GPU keeps for large ones.
    return {"name": b"Emulated GPU", "major": 9, "minor": 0, "multiProcessorCount": 1 if device == 0 else 132}


def getVersion():
    return 13, 0


def memGetInfo():
    return machine.pool.limit - machine.pool.used, machine.pool.limit


def memcpy(dst, src, size, kind):
    assert kind == DEVICE_TO_HOST and machine.pool.holds(src, size)
    machine.queue(0).wait()
    ctypes.memmove(dst, src, size)


def memcpyAsync(dst, src, size, kind, stream):
    source = {HOST_TO_DEVICE: machine.pinned, DEVICE_TO_DEVICE: machine.pool}[kind]
    assert source.holds(src, size) and machine.pool.holds(dst, size)
    assert not machine.queue(stream).capture, "a captured copy would keep its addresses"
    machine.submit("copy", stream, [dst], lambda: ctypes.memmove(dst, src, size))


def _gather(*members, **constants):
    return SimpleNamespace(**{member.__name__: member for member in members}, **constants)


runtime = _gather(
    *(getDeviceCount, getDeviceProperties, memGetInfo, memcpy, memcpyAsync),
    memcpyHostToDevice=HOST_TO_DEVICE,
    memcpyDeviceToHost=DEVICE_TO_HOST,
    memcpyDeviceToDevice=DEVICE_TO_DEVICE,
)
cuda = _gather(
    *(Device, Event, Graph, MemoryPointer, MemoryPool, Stream, UnownedMemory),
    *(alloc_pinned_memory, get_current_stream, get_elapsed_time),
    runtime=runtime,
    nvrtc=_gather(getVersion),
)
module = _gather(RawKernel, asarray, from_dlpack, get_default_memory_pool, ndarray, cuda=cuda, __version__="emulated")
