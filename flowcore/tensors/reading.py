"""Tensor methods that hand its values to Python or to another library. In a graph's build there are none to give."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from flowcore import dtypes
from flowcore.devices import CPU
from flowcore.runtime import trace
from flowcore.runtime.array import DLPACK_CPU, DLPACK_CUDA, GpuArray

if TYPE_CHECKING:
    from flowcore.tensors.tensor import Tensor


def numpy(tensor: Tensor) -> NDArray[Any]:
    """The values: shared with a tensor on the CPU, and a copy of them from a GPU."""
    return concrete(tensor, ".numpy()")


def item(tensor: Tensor) -> Any:
    return _single(tensor, ".item()")


def tolist(tensor: Tensor) -> Any:
    return concrete(tensor, ".tolist()").tolist()


def concrete(tensor: Tensor, action: str) -> NDArray[Any]:
    value = tensor._read()
    if isinstance(value, trace.Lazy):
        raise AssertionError(
            f"{action} is not allowed in nn.Graph.build, where tensors have no values yet. "
            "Return the tensor from build and read it outside"
        )
    return value.numpy()


def _single(tensor: Tensor, action: str) -> Any:
    values = concrete(tensor, action)
    if values.size != 1:
        raise RuntimeError(f"{action} needs a tensor with one element, got shape {tensor.shape}")
    return values.item()


def as_array(tensor: Tensor, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
    return np.array(concrete(tensor, "np.asarray"), dtype, copy=copy)


def dlpack(tensor: Tensor, **options: Any) -> Any:
    if isinstance(value := tensor._read(), GpuArray) and options.get("dl_device") != (DLPACK_CPU, 0):
        return value.export(lambda array: array.__dlpack__(**options))
    return concrete(tensor, "DLPack export").__dlpack__(**options)


def dlpack_device(tensor: Tensor) -> tuple[int, int]:
    return (DLPACK_CPU, 0) if tensor.device.index is None else (DLPACK_CUDA, tensor.device.index)


def cuda_array_interface(tensor: Tensor) -> Any:
    if not isinstance(tensor._value, GpuArray):
        raise AttributeError("only a tensor in a GPU's memory has a __cuda_array_interface__")
    return tensor._value.export(lambda array: array.__cuda_array_interface__)


def as_bool(tensor: Tensor) -> bool:
    return bool(_single(tensor, "`if tensor:`"))


def as_int(tensor: Tensor) -> int:
    return int(_single(tensor, "int()"))


def as_float(tensor: Tensor) -> float:
    return float(_single(tensor, "float()"))


def as_index(tensor: Tensor) -> int:
    if tensor.is_floating_point() or tensor.numel() != 1:
        raise TypeError(f"only a tensor of one integer is an index, and this is {tensor.dtype} {tensor.shape}")
    return int(tensor)


def formatted(tensor: Tensor, spec: str) -> str:
    return format(tensor.item(), spec) if spec or not (tensor.shape or trace.state.trace) else repr(tensor)


def described(tensor: Tensor) -> str:
    if isinstance(tensor._value, trace.Lazy):
        return f"tensor(..., size={tensor.shape}, dtype={tensor.dtype}, is_lazy='True')"
    values = tensor._value.numpy().astype(dtypes.widened(tensor.dtype), copy=False)
    parts = [np.array2string(values, precision=4, separator=", ", prefix="tensor(")]
    parts += [f"device='{tensor.device}'"] * (tensor.device is not CPU)
    parts += [f"dtype={tensor.dtype}"] * (tensor.dtype not in dtypes.OF_NUMBER.values())
    parts += [f"grad_fn={tensor.grad_fn}" if tensor.grad_fn else "requires_grad=True"] * tensor._requires_grad
    return f"tensor({', '.join(parts)})"
