"""The memory and cores of this machine. Nothing here needs llvmlite."""

import os

import numpy as np
from numpy.typing import NDArray

CACHE_LINE = 64


def host_memory(nbytes: int) -> tuple[NDArray[np.uint8], int]:
    """Return bytes that start on a cache line, and their address."""
    memory = np.empty(nbytes + CACHE_LINE, np.uint8)
    address = memory.ctypes.data
    skip = -address % CACHE_LINE
    return memory[skip : skip + nbytes], address + skip


def keep_freed_memory() -> None:
    """Keep glibc from handing an eager step's tensors back to the system, only to fault them in again in the next.

    It keeps up to twice the largest block that has been freed, if that was under 32 MiB.
    """
    np.empty(31 << 20, np.uint8)


def usable_cores() -> set[int]:
    return os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 1))


def _default_threads() -> int:
    cores = len(usable_cores())
    wanted = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return min(int(wanted), cores) if wanted.isdecimal() and int(wanted) else cores


_threads = _default_threads()


def get_num_threads() -> int:
    """The most threads that a CPU kernel uses: at first the cores open to us, or `OMP_NUM_THREADS`."""
    return _threads


def set_num_threads(count: int) -> None:
    """Change the speed of CPU kernels, and never their results."""
    global _threads
    if not isinstance(count, int) or count < 1:
        raise ValueError(f"set_num_threads: expected a positive integer, got {count!r}")
    _threads = count
