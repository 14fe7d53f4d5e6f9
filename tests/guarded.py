"""Memory with a forbidden page on each side, so that a kernel which leaves its buffer crashes the test."""

import ctypes
import mmap

import numpy as np

_mprotect = ctypes.CDLL(None).mprotect
_mprotect.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


def guarded_memory(nbytes, at_start=False):
    """Return (bytes, address), flush with the page after them or before them. Unwritten floats are NaN."""
    inner = -(-nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    whole = np.frombuffer(mmap.mmap(-1, inner + 2 * mmap.PAGESIZE), np.uint8)
    whole[:] = 0xFF
    for page in (0, mmap.PAGESIZE + inner):
        assert _mprotect(whole.ctypes.data + page, mmap.PAGESIZE, 0) == 0
    start = mmap.PAGESIZE + (0 if at_start else inner - nbytes)
    return whole[start : start + nbytes], whole.ctypes.data + start


def guarded_copy(array, at_start=False):
    copy = guarded_memory(array.nbytes, at_start)[0].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy
