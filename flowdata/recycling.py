"""Large arrays take turns in the same memory: the system clears every new page, which costs as much as filling it."""

import math
import weakref
from collections import deque
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

_LARGE_BYTES = 1 << 22
_batches: deque[NDArray[np.uint8]] = deque(maxlen=2)


def empty(shape: tuple[int, ...], dtype: DTypeLike, free: deque[NDArray[np.uint8]] = _batches) -> NDArray[Any]:
    """As `np.empty`. The memory goes to `free` for the next caller, once the array and all its views are gone."""
    nbytes = math.prod(shape) * np.dtype(dtype).itemsize
    if nbytes < _LARGE_BYTES or np.dtype(dtype).hasobject:
        return np.empty(shape, dtype)
    block = None
    with suppress(IndexError):
        block = free.pop()
    if block is None or not nbytes <= block.size <= 2 * nbytes:
        block = np.empty(nbytes, np.uint8)
    # By way of a memoryview, so that views refer to `lease` and not past it to the block.
    lease = np.frombuffer(block.data, dtype, math.prod(shape))
    weakref.finalize(lease, free.append, block)
    return lease.reshape(shape)
