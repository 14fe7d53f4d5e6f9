import numpy as np
import pytest

from flowdata import recycling

SHAPE = (3, 1 << 19)


@pytest.mark.parametrize("keep", [lambda x: x[1:, ::2].T, memoryview, np.from_dlpack, lambda x: x.view(np.uint8)])
def test_memory_comes_back_only_when_its_last_view_is_gone(keep):
    first = recycling.empty(SHAPE, np.float32)
    address, kept = first.ctypes.data, keep(first)
    del first
    others = [recycling.empty(SHAPE, np.float32) for _ in range(3)]
    assert address not in [other.ctypes.data for other in others]
    del kept
    assert recycling.empty(SHAPE, np.float32).ctypes.data == address
