"""A value in a device's memory: an address, a shape and strides."""

from __future__ import annotations

import math
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from flowcore import backends, dtypes
from flowcore.backends.cuda.alarm import alarm_of
from flowcore.backends.host import host_memory
from flowcore.compiler.kernel import Layout
from flowcore.devices import CPU, Device
from flowcore.dtypes import DType, Shape, checked
from flowcore.symbolic.index import row_major

DLPACK_CPU, DLPACK_CUDA = 1, 2
_DLPACK_GPUS = (DLPACK_CUDA, 13)  # The second is managed memory.


class Storage:
    """What a value shares with its views: the memory, and counts of the writes to it."""

    def __init__(self, owner: object = None) -> None:
        self.owner = owner
        self.version = 0
        self.recorded_writes = 0
        """The writes made under autograd or tracing, which views taken earlier know nothing about."""


class Spec(NamedTuple):
    """All that a plan assumes about an argument. Strides count elements."""

    shape: Shape
    dtype: DType
    strides: Shape
    device: Device


class Array(ABC):
    storage: Storage
    shape: Shape
    dtype: DType
    device: Device
    address: int
    spec: Spec
    writeable: bool

    @staticmethod
    def of(data: Any) -> Array:
        """Wrap a NumPy array or scalar, or another library's array, with no copy if kernels can read it."""
        foreign = not isinstance(data, np.ndarray) and hasattr(data, "__dlpack__")
        if data.__dlpack_device__()[0] in _DLPACK_GPUS if foreign else hasattr(data, "__cuda_array_interface__"):
            return GpuArray.adopt(data)
        if foreign and (torch := sys.modules.get("torch")) and getattr(data, "dtype", None) is torch.bfloat16:
            return HostArray(np.from_dlpack(data.view(torch.int16)).view(dtypes.bfloat16))  # NumPy has no such type.
        values = np.from_dlpack(data) if foreign else np.asarray(data)
        checked(values.dtype)
        # A view of our own, because the caller can reshape theirs in place.
        return HostArray(values.view() if values.flags.aligned else values.copy())

    @abstractmethod
    def numpy(self) -> NDArray[Any]:
        """The values: shared with the array on the CPU, and a copy of them from a GPU."""

    def to(self, device: Device) -> Array:
        if device is self.device:
            return self
        values = self.numpy()
        if device is CPU:
            return HostArray(values)
        moved = GpuArray.empty(self.shape, self.dtype, device)
        moved.upload(values)
        return moved


class HostArray(Array):
    device = CPU

    def __init__(self, values: NDArray[Any], storage: Storage | None = None, address: int = 0) -> None:
        """NumPy is slow to tell an `address`, so a caller that knows it can give it."""
        self.values, self.storage = values, storage or Storage()
        self.shape, self.dtype, self.writeable = values.shape, values.dtype, values.flags.writeable
        self.address, self.spec = address or values.ctypes.data, _host_spec(values.shape, values.dtype, values.strides)

    def numpy(self) -> NDArray[Any]:
        return self.values.view()


class GpuArray(Array):
    def __init__(self, storage: Storage, address: int, spec: Spec, writeable: bool = True) -> None:
        self.storage, self.writeable, self.address = storage, writeable, address
        self.shape, self.dtype, _, self.device = spec
        self.spec = Spec(self.shape, self.dtype, _significant(spec.shape, spec.strides), self.device)
        self._driver = backends.cuda_driver(self.device.index)

    @staticmethod
    def empty(shape: Shape, dtype: DType, device: Device) -> GpuArray:
        owner, address = backends.cuda_driver(device.index).allocate(math.prod(shape) * dtype.itemsize)
        return GpuArray(Storage(owner), address, Spec(shape, dtype, row_major(shape), device))

    @staticmethod
    def adopt(data: Any) -> GpuArray:
        """Share the memory of an array that offers DLPack or `__cuda_array_interface__`."""
        index = data.__dlpack_device__()[1] if hasattr(data, "__dlpack__") else Device("cuda").index
        theirs = backends.cuda_driver(index).adopt(data)
        dtype = checked(theirs.dtype)
        if any(number % dtype.itemsize for number in (theirs.data.ptr, *theirs.strides)):
            raise ValueError(f"a GPU array's elements must be aligned, and these of {dtype} are not: copy it first")
        strides = tuple(step // dtype.itemsize for step in theirs.strides)
        spec = Spec(theirs.shape, dtype, strides, Device("cuda", theirs.device.id))
        repeats = any(size > 1 and not step for size, step in zip(spec.shape, strides, strict=True))
        return GpuArray(Storage(theirs), theirs.data.ptr, spec, not repeats)

    def export[T](self, ask: Callable[[Any], T]) -> T:
        """`ask` a CuPy array over this memory. CuPy takes its current stream, then ours, to be the producer's."""
        # A stride of 0 on a dimension of size 1 would hide from others that the array is contiguous.
        strides = row_major(self.shape) if is_dense(self.shape, self.spec.strides) else self.spec.strides
        with self._driver:
            return ask(self._driver.export(self.storage, self.address, self.shape, self.dtype, strides))

    def numpy(self) -> NDArray[Any]:
        alarm_of(self._driver).check()
        if not math.prod(self.shape):
            return np.empty(self.shape, self.dtype)
        extent, size = Layout(self.shape, self.spec.strides).extent, self.dtype.itemsize
        span = np.empty(len(extent) * size, np.uint8)
        self._driver.download(span, self.address + extent.start * size)
        return np.ndarray(self.shape, self.dtype, span, -extent.start * size, [n * size for n in self.spec.strides])

    def upload(self, values: NDArray[Any]) -> None:
        """Fill this array, which must be dense, without waiting for the GPU."""
        self._driver.upload(self.address, values)


def empty(shape: Shape, dtype: DType, device: Device) -> Array:
    if device is not CPU:
        return GpuArray.empty(shape, dtype, device)
    if not shape:
        return HostArray(np.empty((), dtype))
    memory, address = host_memory(math.prod(shape) * dtype.itemsize)
    return HostArray(np.ndarray(shape, dtype, memory), address=address)


def is_dense(shape: Shape, strides: Shape) -> bool:
    return strides == _significant(shape, row_major(shape))


@lru_cache(4096)
def _host_spec(shape: Shape, dtype: DType, byte_strides: Shape) -> Spec:
    return Spec(shape, dtype, _significant(shape, [stride // dtype.itemsize for stride in byte_strides]), CPU)


def _significant(shape: Shape, strides: Shape | list[int]) -> Shape:
    """The stride of a dimension of size 1 means nothing, and must not lead to a second plan."""
    return tuple([stride if size > 1 else 0 for size, stride in zip(shape, strides, strict=True)])
