"""Large arrays cross from a worker in shared-memory slots, which are reused once nothing refers to them.

A slot is a Linux memfd. It has no name, so nothing outlives a crash, and the size of /dev/shm does not limit
it. Without a slot (on another system, or when too many are in use) an array goes through the pipe.
"""

import contextlib
import ctypes
import errno
import functools
import math
import mmap
import os
import socket
import sys
import weakref
from collections.abc import Callable
from multiprocessing.connection import Connection
from pickle import PickleBuffer
from typing import Any, BinaryIO, NamedTuple

import numpy as np

SLOT_BYTES = 1 << 16  # A smaller array is quicker through the pipe.
MAX_SLOTS = 128  # Per worker. A user who keeps every batch must not run the process out of mappings.
_MFD_CLOEXEC = 1


class NewSlot(NamedTuple):
    """Announces a slot, which replaces any of the same number. Its descriptor follows on the socket."""

    number: int
    size: int


class Mapping:
    """A mapped file. `mmap.mmap` would hold a descriptor open for as long as a batch is kept."""

    def __init__(self, descriptor: int, size: int) -> None:
        libc, flags = _libc(), mmap.MAP_SHARED | mmap.MAP_POPULATE
        self.size = size
        self.address: int = libc.mmap(None, size, mmap.PROT_READ | mmap.PROT_WRITE, flags, descriptor, 0)
        if self.address == ctypes.c_void_p(-1).value:
            raise OSError(ctypes.get_errno(), f"DataLoader: cannot map {size} bytes of shared memory")
        weakref.finalize(self, libc.munmap, self.address, size).atexit = False

    def view(self, nbytes: int, on_release: Callable[[], object] | None = None) -> np.ndarray:
        """Return the first bytes. `on_release` is called when no array made from them is left."""
        return np.asarray(_Lease(self, nbytes, on_release))


class _Lease:
    def __init__(self, mapping: Mapping, nbytes: int, on_release: Callable[[], object] | None) -> None:
        self.mapping, self.on_release = mapping, on_release
        self.__array_interface__ = {
            "version": 3,
            "typestr": "|u1",
            "shape": (nbytes,),
            "data": (mapping.address, False),
        }

    def __del__(self) -> None:
        if self.on_release:
            self.on_release()


class Lender:
    """The worker's side: it makes slots, fills them, and takes them back when told."""

    def __init__(self, line: Connection) -> None:
        self.line = line
        self.socket = _socket_of(line) if sys.platform == "linux" else None
        self.slots: list[Mapping] = []
        self.free: list[int] = []
        self.filled: dict[int, int] = {}  # By address, the slots that the batch in hand was collated into.

    def empty(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> np.ndarray:
        nbytes = math.prod(shape) * dtype.itemsize
        if nbytes < SLOT_BYTES or (number := self._take(nbytes)) is None:
            return np.empty(shape, dtype)
        self.filled[self.slots[number].address] = number
        return self.slots[number].view(nbytes).view(dtype).reshape(shape)

    def lend(self, buffer: PickleBuffer) -> tuple[int, int] | None:
        """Return the slot that holds `buffer`, and its length, copying it into one if need be."""
        raw = buffer.raw()
        if raw.nbytes < SLOT_BYTES:
            return None
        data = np.frombuffer(raw, np.uint8)
        number = self.filled.pop(data.ctypes.data, None)
        if number is None:
            if (number := self._take(raw.nbytes)) is None:
                return None
            self.slots[number].view(raw.nbytes)[:] = data
        return number, raw.nbytes

    def reclaim(self, numbers: list[int]) -> None:
        """Take back these slots, and any that were filled but never lent."""
        self.free += [*numbers, *self.filled.values()]
        self.filled.clear()

    def _take(self, nbytes: int) -> int | None:
        if fitting := [number for number in reversed(self.free) if self.slots[number].size >= nbytes]:
            number = min(fitting, key=lambda number: self.slots[number].size)
            self.free.remove(number)
            return number
        if self.socket is None or (not self.free and len(self.slots) == MAX_SLOTS):
            return None
        step = 1 << (nbytes.bit_length() - 4)  # Up to an eighth spare, for batches that vary in size.
        size = -(-nbytes // step) * step
        if (file := memory_file()) is None:
            return None
        with file:
            try:
                os.posix_fallocate(file.fileno(), 0, size)  # A shortage shows here, not later as SIGBUS.
                mapping = Mapping(file.fileno(), size)
            except OSError:
                return None
            # A free slot that is too small gives way, so there are never more than were once in use together.
            number = self.free.pop() if self.free else len(self.slots)
            self.slots[number : number + 1] = [mapping]
            self.line.send(NewSlot(number, size))
            socket.send_fds(self.socket, [b"."], [file.fileno()])
        return number


class Borrower:
    """The training process's side: it maps one worker's slots and notes which have been let go."""

    def __init__(self, line: Connection) -> None:
        self.line = line
        self.slots: dict[int, Mapping] = {}
        self._released: list[int] = []

    def accept(self, slot: NewSlot) -> None:
        sent = b""
        with _socket_of(self.line) as sock, contextlib.suppress(ConnectionError):
            sent, descriptors, _, _ = socket.recv_fds(sock, 1, 1)
        if not sent:  # The worker has died, as the next read will find.
            return
        if not descriptors:
            raise OSError(errno.EMFILE, "DataLoader: too many open files. Raise `ulimit -n`.")
        with open(descriptors[0], "rb", buffering=0) as file:
            self.slots[slot.number] = Mapping(file.fileno(), slot.size)

    def borrow(self, number: int, nbytes: int) -> np.ndarray:
        return self.slots[number].view(nbytes, functools.partial(self._released.append, number))

    def released(self) -> list[int]:
        # One at a time: any thread, or the garbage collector, may append meanwhile.
        return [self._released.pop() for _ in range(len(self._released))]


def memory_file() -> BinaryIO | None:
    """A new memfd, if one can be had. conda's builds of Python have no `os.memfd_create`."""
    if sys.platform != "linux" or not hasattr(_libc(), "memfd_create"):
        return None
    descriptor = _libc().memfd_create(b"flowdata", _MFD_CLOEXEC)
    return open(descriptor, "r+b", buffering=0) if descriptor >= 0 else None


def _socket_of(line: Connection) -> socket.socket:
    sock = socket.fromfd(line.fileno(), socket.AF_UNIX, socket.SOCK_STREAM)
    sock.setblocking(True)  # `socket.setdefaulttimeout` would otherwise unblock `line` too.
    return sock


@functools.cache
def _libc() -> ctypes.CDLL:
    libc = ctypes.CDLL(None, use_errno=True)
    libc.mmap.restype = ctypes.c_void_p
    libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
    libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
    return libc
