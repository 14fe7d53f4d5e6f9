"""A dataset's large arrays reach workers that are not forks through one memory file, and not down each one's pipe.

Every worker maps it copy-on-write, so they share the pages, and what one of them writes is its own, as after a fork.
"""

import mmap
import os
from multiprocessing import reduction
from pickle import PickleBuffer
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from flowdata.slots import SLOT_BYTES, memory_file

ALIGNMENT = 64


class Claim(NamedTuple):
    """What one worker needs to find its arrays."""

    descriptor: Any
    spans: list[slice]

    def buffers(self) -> list[memoryview]:
        with open(self.descriptor.detach(), "rb") as file:
            whole = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY))
        return [whole[span] for span in self.spans]


class Stock:
    def __init__(self) -> None:
        self._file: BinaryIO | None = None
        self._size = 0
        self._known: dict[tuple[int, int], tuple[slice, object]] = {}
        """By address and length. Each array is held too, so that no other gets its address."""

    def add(self, buffer: PickleBuffer) -> slice | None:
        """Return where `buffer` lies in the file. None if it is small, or if there is no room."""
        if (raw := buffer.raw()).nbytes < SLOT_BYTES:
            return None
        data = np.frombuffer(raw, np.uint8)
        if (key := (data.ctypes.data, data.size)) not in self._known:
            if (file := self._file or memory_file()) is None:
                return None
            self._file, start, done = file, self._size + -self._size % ALIGNMENT, 0
            try:
                while done < data.size:  # One call writes at most 2 GiB.
                    done += os.pwrite(file.fileno(), raw[done:], start + done)
            except OSError:
                return None
            self._size = start + data.size
            self._known[key] = slice(start, self._size), data
        return self._known[key][0]

    def claim(self, spans: list[slice]) -> Claim | None:
        """Call this while the worker is being started."""
        return Claim(reduction.DupFd(self._file.fileno()), spans) if self._file and spans else None

    def close(self) -> None:
        """The memory lasts until the last worker that has claimed it ends."""
        self._known.clear()
        if self._file:
            self._file.close()
