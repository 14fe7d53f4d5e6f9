"""Tensors on a GPU share their memory with other libraries' arrays."""

import numpy as np
import pytest

import flowcore as flow
from tests.conftest import REAL_GPU
from tests.emulator import cupy
from tests.flowcore.support import Function, assert_close
from tests.flowcore.test_cuda import X, cuda


@pytest.fixture
def xp(gpu):
    return pytest.importorskip("cupy") if REAL_GPU else cupy.module


@pytest.mark.parametrize("protocol", ["from_dlpack", "asarray"])
def test_cupy_and_tensors_share_memory(protocol, xp):
    tensor = cuda(X)
    theirs = getattr(xp, protocol)(tensor.T[1:])
    back = flow.from_dlpack(theirs)
    assert theirs.data.ptr == back._value.address == tensor._value.address + 4 and back.device is tensor.device
    back.mul_(2)
    assert_close([theirs.get(), tensor[:, 1:], flow.as_tensor(theirs, flow.float32)], [2 * X.T[1:], 2 * X[:, 1:], back])
    assert_close([Function(lambda x: x + 1)(theirs), back + theirs], [back + 1, back * 2])
    assert not hasattr(flow.ones(1), "__cuda_array_interface__")


def test_an_array_with_only_the_interface_or_negative_strides_is_taken(xp):
    tensor = cuda(X)
    described = {**tensor[3:].__cuda_array_interface__, "shape": (4, 3), "strides": (-12, 4)}
    flipped = flow.as_tensor(type("Foreign", (), {"__cuda_array_interface__": described})())
    assert_close([flipped, flipped * 2, np.from_dlpack(flipped[1], device="cpu")], [X[::-1], X[::-1] * 2, X[2]])


def test_another_stream_waits_for_an_exported_tensor(xp):
    result = cuda(X) * 3
    with xp.cuda.Stream(non_blocking=True):
        assert_close([xp.from_dlpack(result).get()], [X * 3])
