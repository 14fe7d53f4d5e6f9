"""Tensor methods that compute: they promote their operands as PyTorch does, then apply a primitive."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from flowcore import dtypes
from flowcore.dtypes import DType
from flowcore.ops import pointwise, products
from flowcore.ops.record import Op
from flowcore.runtime import trace
from flowcore.tensors import autograd
from flowcore.tensors.indexing import check_range

if TYPE_CHECKING:
    from flowcore.tensors.tensor import Tensor


def _is_number(value: Any) -> bool:
    return type(value) in dtypes.OF_NUMBER


def _common_dtype(operands: Sequence[Any], floating: bool) -> DType:
    tensors = [x for x in operands if not _is_number(x)]
    dtype = dtypes.result_type(
        [x.dtype for x in tensors if x.shape],
        [x.dtype for x in tensors if not x.shape],
        [dtypes.OF_NUMBER[type(x)] for x in operands if _is_number(x)],
    )
    return dtypes.float32 if floating and not dtypes.is_float(dtype) else dtype


def _given(anchor: Tensor, operands: Sequence[Any]) -> list[Any]:
    """NumPy's scalars count as numbers, so a float64 one widens nothing. Arrays go to the device of `anchor`."""
    return [
        x if type(x) in dtypes.OF_NUMBER else x.item() if isinstance(x, np.generic) else anchor._operand(x)
        for x in operands
    ]


def promoted(anchor: Tensor, *operands: Any) -> list[Tensor]:
    """Return the operands as tensors of one dtype."""
    given = _given(anchor, operands)
    dtype = _common_dtype(given, False)
    return [anchor._operand(x, dtype).to(dtype=dtype) for x in given]


def compute(op: Op, anchor: Tensor, *operands: Any, floating: bool = False) -> Tensor:
    """Promote the operands, and apply `op`."""
    given = _given(anchor, operands)
    dtype = _common_dtype(given, floating)
    # A half is computed in float32, so a number such as 1e5 must not be rounded to a half on its way there.
    has_scalar = dtypes.is_half(dtype) and any(_is_number(x) or (x.dtype != dtype and not x.shape) for x in given)
    wide = dtypes.float32 if has_scalar and op.dtype(*[dtype] * len(given)) == dtype else dtype
    first, *rest = [anchor._operand(x, wide).to(dtype=wide) for x in given]
    result = first.apply(op, *rest)
    return result if wide is dtype else result.to(dtype)


def unary(op: Op, floating: bool = False) -> Callable[[Tensor], Tensor]:
    return lambda input: compute(op, input, input, floating=floating)


def binary(op: Op, floating: bool = False) -> Callable[[Tensor, Any], Tensor]:
    return lambda input, other: compute(op, input, input, other, floating=floating)


def method_of(op: Op, operands: int, floating: bool = False) -> Callable[..., Tensor]:
    return (unary if operands == 1 else binary)(op, floating)


def reflected(op: Op, floating: bool = False) -> Callable[[Tensor, Any], Tensor]:
    return lambda input, other: compute(op, input, other, input, floating=floating)


lt, gt = binary(pointwise.lt), reflected(pointwise.lt)
le, ge = binary(pointwise.le), reflected(pointwise.le)


def add(input: Tensor, other: Any, *, alpha: float | None = None) -> Tensor:
    return compute(pointwise.add, input, input, other if alpha is None else other * alpha)


def sub(input: Tensor, other: Any, *, alpha: float | None = None) -> Tensor:
    return compute(pointwise.sub, input, input, other if alpha is None else other * alpha)


def div(input: Tensor, other: Any, *, rounding_mode: str | None = None) -> Tensor:
    if rounding_mode is None:
        return compute(pointwise.div, input, input, other, floating=True)
    if rounding_mode not in ("floor", "trunc"):
        raise ValueError(f"div: rounding_mode must be None, 'floor' or 'trunc', got {rounding_mode!r}")
    a, b = promoted(input, input, other)
    if a.is_floating_point():
        return trunc(a / b) if rounding_mode == "trunc" else _floored(a.double(), b.double()).to(a.dtype)
    check_range((b == 0).int(), 0, 1, "integer division by zero")
    quotient = a.apply(pointwise.quotient, b)
    if rounding_mode == "trunc":
        return quotient
    return quotient - ((quotient * b != a) & ((a < 0) ^ (b < 0))).to(a.dtype)


def floor_divide(input: Tensor, other: Any) -> Tensor:
    return div(input, other, rounding_mode="floor")


def remainder(input: Tensor, other: Any) -> Tensor:
    a, b = promoted(input, input, other)
    if not a.is_floating_point():
        return a - floor_divide(a, b) * b
    times = _floored(a.detach().double(), b.detach().double())
    return (a.double() - times * b.double().masked_fill(times == 0, 0)).to(a.dtype)


def _floored(a: Tensor, b: Tensor) -> Tensor:
    """Takes float64, since in float32 `1 / 0.1` rounds up to 10, though that 0.1 goes into 1 only 9 times."""
    times = floor(a / b)
    return times.masked_fill((times == 0) & (sign(a) * sign(b) < 0), -1)  # An infinite `b` loses the sign.


def eq(input: Tensor, other: Any) -> Tensor:
    return NotImplemented if other is None or isinstance(other, str) else compute(pointwise.eq, input, input, other)


def ne(input: Tensor, other: Any) -> Tensor:
    equal = eq(input, other)
    return equal if equal is NotImplemented else ~equal


def invert(input: Tensor) -> Tensor:
    return input ^ (True if input.dtype.kind == "b" else dtypes.highest(input.dtype) + dtypes.lowest(input.dtype))


def isnan(input: Tensor) -> Tensor:
    return ne(input, input)


def isinf(input: Tensor) -> Tensor:
    return input.abs() == math.inf


def isfinite(input: Tensor) -> Tensor:
    return input.abs() < math.inf


def isclose(input: Tensor, other: Any, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False) -> Tensor:
    a, b = (x.detach().double() for x in promoted(input, input, other))
    near = ((a - b).abs() <= atol + rtol * b.abs()) & isfinite(b)
    return near | (a == b) | (isnan(a) & isnan(b) & equal_nan)


def allclose(input: Tensor, other: Any, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False) -> bool:
    return bool(isclose(input, other, rtol, atol, equal_nan).all())


def equal(input: Tensor, other: Any) -> bool:
    return input.shape == tuple(other.shape) and bool((input == other).all())


def absolute(input: Tensor) -> Tensor:
    return input.clone() if input.dtype.kind in "bu" else input.relu() + (-input).relu()


def sign(input: Tensor) -> Tensor:
    return (input > 0).to(input.dtype) - (input < 0).to(input.dtype)


def floor(input: Tensor) -> Tensor:
    return input.apply(pointwise.floor) if input.is_floating_point() else input.clone()


def ceil(input: Tensor) -> Tensor:
    return -floor(-input)


def trunc(input: Tensor) -> Tensor:
    return ceil(input).where(input < 0, floor(input))


def nearest(input: Tensor, *, decimals: int = 0) -> Tensor:
    """Ties go to the even neighbour."""
    if not input.is_floating_point():
        return input.clone()
    return nearest(input * 10.0**decimals) / 10.0**decimals if decimals else input.apply(pointwise.rint)


def clamp(input: Tensor, min: Any = None, max: Any = None) -> Tensor:
    if min is None and max is None:
        raise ValueError("clamp: expected a min, a max or both")
    # As in PyTorch, an element on a bound has no gradient if that is a number, and half of it if it is a tensor.
    if min is not None:
        input = choose((input <= min) | math.isnan(min), min, input) if _is_number(min) else input.maximum(min)
    if max is not None:
        input = choose((input >= max) | math.isnan(max), max, input) if _is_number(max) else input.minimum(max)
    return input


def lerp(input: Tensor, end: Any, weight: Any) -> Tensor:
    return add(input, (end - input) * weight)


def power(input: Tensor, exponent: Any) -> Tensor:
    """A small whole power is computed by repeated squaring."""
    if _is_number(exponent):
        input = input.to(_common_dtype([input, exponent], False))
    is_whole = _is_number(exponent) and float(exponent).is_integer()
    if is_whole and exponent >= 0 and (exponent <= 4 or not input.is_floating_point()):
        if exponent < 2:
            return input.where(exponent == 1, 1)
        even = input * input if exponent < 4 else power(input * input, exponent // 2)
        return even * input if exponent % 2 else even
    if _is_number(exponent) and abs(exponent) == 0.5:
        return input.sqrt() if exponent > 0 else rsqrt(input)
    return general_power(input, input, exponent)


def general_power(anchor: Tensor, base: Any, exponent: Any) -> Tensor:
    dtype = _common_dtype(_given(anchor, [base, exponent]), False)
    if dtypes.is_float(dtype):
        return compute(pointwise.pow_, anchor, base, exponent)
    return compute(pointwise.pow_, anchor, anchor._operand(base).double(), exponent).to(dtype)


def rsqrt(input: Tensor) -> Tensor:
    return 1 / input.sqrt()


def where(input: Tensor, condition: Any, other: Any) -> Tensor:
    """`input` where `condition` is true, and `other` elsewhere."""
    return choose(input._operand(condition), input, other)


def masked_fill(input: Tensor, mask: Any, value: Any) -> Tensor:
    return choose(input._operand(mask), input._operand(value, input.dtype).to(input.dtype), input)


def choose(condition: Tensor, input: Any, other: Any) -> Tensor:
    if condition.dtype != dtypes.bool_:
        raise TypeError(f"where: expected a bool condition, got {condition.dtype}. Compare it with something")
    return condition.apply(pointwise.where, *promoted(condition, input, other))


def matmul(input: Tensor, other: Any) -> Tensor:
    other = input._operand(other)
    if not (input.ndim and other.ndim) or input.shape[-1] != other.shape[max(-2, -other.ndim)]:
        raise RuntimeError(f"matmul: shapes {input.shape} and {other.shape} cannot be multiplied")
    input, other = same_floats("matmul", input, other)
    rows = input if input.ndim > 1 else input.unsqueeze(0)
    columns = other.mT if other.ndim > 1 else other.unsqueeze(0)
    product = rows.apply(products.inner, columns)
    product = product if input.ndim > 1 else product.squeeze(-2)
    return (product if other.ndim > 1 else product.squeeze(-1))._owning()


def same_floats(name: str, input: Tensor, other: Tensor) -> tuple[Tensor, Tensor]:
    """The operands of a product. Under a graph's mixed precision they become halves."""
    half = trace.state.trace and trace.state.trace.autocast
    if half is not None and dtypes.widened(input.dtype) == dtypes.widened(other.dtype) == dtypes.float32:
        return input.to(half), other.to(half)
    if input.dtype != other.dtype or not input.is_floating_point():
        hint = "Images need transforms.ToTensor()" if input.dtype == dtypes.uint8 else "Convert with .float()"
        raise TypeError(f"{name}: expected operands of one float dtype, got {input.dtype} and {other.dtype}. {hint}")
    return input, other


def addcmul(input: Tensor, tensor1: Any, tensor2: Any, *, value: float = 1) -> Tensor:
    return add(input, tensor1 * tensor2, alpha=value)


def addcdiv(input: Tensor, tensor1: Any, tensor2: Any, *, value: float = 1) -> Tensor:
    return add(input, tensor1 / tensor2, alpha=value)


def in_place(method: Callable[..., Tensor], keeps_old: bool = True) -> Callable[..., Tensor]:
    """`keeps_old` says that the gradient may need the elements that are overwritten."""

    def update(input: Tensor, *others: Any, **options: Any) -> Tensor:
        old = input.clone() if keeps_old and autograd.mode.recording else input
        result = method(old, *[old if other is input else other for other in others], **options)
        if result.shape != input.shape or dtypes.outranks(result.dtype, input.dtype):
            raise RuntimeError(
                f"a {result.dtype} {result.shape} result cannot be written to a {input.dtype} {input.shape} "
                "tensor: use the out-of-place op"
            )
        return input.copy_(result)

    return update
