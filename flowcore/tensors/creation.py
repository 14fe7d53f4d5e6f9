"""Functions that make tensors."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from flowcore import dtypes
from flowcore.devices import CPU, Device
from flowcore.dtypes import DType, Shape
from flowcore.ops import sources
from flowcore.runtime import trace
from flowcore.runtime.array import Array
from flowcore.tensors.shapes import sizes
from flowcore.tensors.tensor import Tensor

Where = Device | str | None


class TensorTuple(tuple[Tensor, ...]):
    """OneFlow's name for a tuple of tensors."""

    def __new__(cls, tensors: Iterable[Any] = ()) -> Self:
        return super().__new__(cls, map(as_tensor, tensors))


def is_array(data: Any) -> bool:
    """Whether `data` is a NumPy array or scalar, or another library's array, on either device."""
    return isinstance(data, np.generic) or hasattr(data, "__dlpack__") or hasattr(data, "__cuda_array_interface__")


def as_tensor(data: Any, dtype: DType | None = None, device: Where = None) -> Tensor:
    """Share the memory of a tensor or array where `dtype` and `device` allow. Other data is copied."""
    if not isinstance(data, Tensor):
        if not is_array(data):
            return tensor(data, dtype, device)
        on_host = not hasattr(data, "__cuda_array_interface__")
        convert = dtype is not None and on_host and not dtypes.is_supported(np.asarray(data).dtype)
        array = Array.of(np.asarray(data, dtype) if convert else data)
        # A graph could not tell an array that build makes on each call from one that lasts.
        array.writeable &= trace.state.trace is None
        data = Tensor(array)
    result: Tensor = data.to(device=device, dtype=dtype)
    return result


def from_numpy(array: np.ndarray[Any, Any]) -> Tensor:
    return as_tensor(array)


def from_dlpack(array: Any) -> Tensor:
    return as_tensor(array)


def tensor(data: Any, dtype: DType | None = None, device: Where = None, requires_grad: bool = False) -> Tensor:
    """Copy `data`. Python floats become float32."""
    if not isinstance(data, Tensor) and not is_array(data):
        data = np.array(data, dtype)
        dtype = dtypes.float32 if dtype is None and data.dtype == dtypes.float64 else dtype
    return as_tensor(data, dtype, device).detach().clone().requires_grad_(requires_grad)


def checked_shape(size: Sequence[Any]) -> Shape:
    shape = sizes(size)
    if min(shape, default=0) < 0:
        raise RuntimeError(f"a tensor's sizes cannot be negative, got {shape}")
    return shape


def full(
    size: Sequence[int],
    fill_value: Any,
    *,
    dtype: DType | None = None,
    device: Where = None,
    requires_grad: bool = False,
) -> Tensor:
    shape = checked_shape([size])
    fill_value = fill_value.item() if isinstance(fill_value, Tensor | np.generic) else fill_value
    dtype = dtypes.checked(dtypes.OF_NUMBER.get(type(fill_value), type(fill_value)) if dtype is None else dtype)
    filled = Tensor._source(sources.full, Device(device or CPU), shape=shape, value=fill_value, dtype=dtype)
    return filled.requires_grad_(requires_grad)


def zeros(*listed: Any, size: Any = None, **options: Any) -> Tensor:
    return full(sizes(listed, size), 0.0, **options)


def ones(*listed: Any, size: Any = None, **options: Any) -> Tensor:
    return full(sizes(listed, size), 1.0, **options)


@dataclass(frozen=True)
class TensorType:
    """PyTorch's old constructors, such as `FloatTensor`. NumPy takes one for its `dtype`, so `x.type(...)` does too."""

    dtype: DType

    def __call__(self, *given: Any) -> Tensor:
        """A copy of some data, or zeros if `given` are sizes."""
        if all(isinstance(size, int | np.integer) for size in given):
            return zeros(given or 0, dtype=self.dtype)
        (data,) = given
        if type(data) is tuple and data and all(isinstance(size, int) for size in data):
            raise TypeError(f"{data} may be a shape or values: use flow.zeros(shape) or flow.tensor(values)")
        return tensor(data, self.dtype)


def like(make: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """`make`, with the shape, and by default the dtype and device, taken from a tensor."""

    def make_like(input: Any, *arguments: Any, dtype: Any = None, device: Where = None, **options: Any) -> Tensor:
        input = as_tensor(input)
        return make(input.shape, *arguments, dtype=dtype or input.dtype, device=device or input.device, **options)

    return make_like


zeros_like, ones_like, full_like = like(zeros), like(ones), like(full)
empty, empty_like = zeros, zeros_like


def arange(
    start: float,
    end: float | None = None,
    step: float = 1,
    *,
    dtype: DType | None = None,
    device: Where = None,
    requires_grad: bool = False,
) -> Tensor:
    start, end = (0, start) if end is None else (start, end)
    exact = np.result_type(start, end, step)
    count = max(0, math.ceil((end - start) / step))
    steps = Tensor._source(sources.iota, Device(device or CPU), size=count, dtype=exact)
    if dtype is None:
        dtype = dtypes.float32 if exact.kind == "f" else dtypes.int64
    return (steps if (start, step) == (0, 1) else steps * step + start).to(dtype).requires_grad_(requires_grad)


def linspace(start: float, end: float, steps: int, *, dtype: DType | None = None, **options: Any) -> Tensor:
    requires_grad = options.pop("requires_grad", False)
    along = arange(steps, dtype=dtypes.float64, **options) / max(steps - 1, 1)
    return ((1 - along) * start + along * end).to(dtype or dtypes.float32).requires_grad_(requires_grad)


def eye(n: int, m: int | None = None, **options: Any) -> Tensor:
    requires_grad = options.pop("requires_grad", False)
    return ones(n, n if m is None else m, **options).tril().triu().requires_grad_(requires_grad)
