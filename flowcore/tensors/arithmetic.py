"""Tensor methods that compute: they promote their operands as PyTorch does, then apply a primitive."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from flowcore import dtypes
from flowcore.ops import pointwise, products
from flowcore.ops.record import Op
from flowcore.tensors import autograd

if TYPE_CHECKING:
    from flowcore.tensors.tensor import Tensor


def promoted(anchor: Tensor, *operands: Any, floating: bool = False) -> list[Tensor]:
    """Return the operands as tensors of one dtype. Arrays go to the device of `anchor`."""
    given = [x if type(x) in dtypes.OF_NUMBER else anchor._operand(x) for x in operands]
    tensors = [x for x in given if type(x) not in dtypes.OF_NUMBER]
    dtype = dtypes.result_type(
        [x.dtype for x in tensors if x.shape],
        [x.dtype for x in tensors if not x.shape],
        [dtypes.OF_NUMBER[type(x)] for x in given if type(x) in dtypes.OF_NUMBER],
    )
    dtype = dtypes.float32 if floating and dtype.kind != "f" else dtype
    return [anchor._operand(x, dtype).to(dtype=dtype) for x in given]


def _unary(op: Op, floating: bool = False) -> Callable[[Tensor], Tensor]:
    return lambda input: promoted(input, input, floating=floating)[0].apply(op)


def _binary(op: Op, floating: bool = False, swap: bool = False) -> Callable[[Tensor, Any], Tensor]:
    def method(input: Tensor, other: Any) -> Tensor:
        a, b = promoted(input, input, other, floating=floating)
        return b.apply(op, a) if swap else a.apply(op, b)

    return method


neg, relu = _unary(pointwise.neg), _unary(pointwise.relu)
exp, log, sqrt = (_unary(op, floating=True) for op in (pointwise.exp, pointwise.log, pointwise.sqrt))
mul, div = _binary(pointwise.mul), _binary(pointwise.div, floating=True)
maximum, minimum = _binary(pointwise.maximum), _binary(pointwise.minimum)
lt, gt = _binary(pointwise.lt), _binary(pointwise.lt, swap=True)
le, ge = _binary(pointwise.le), _binary(pointwise.le, swap=True)
bitwise_and, bitwise_or = _binary(pointwise.bitwise_and), _binary(pointwise.bitwise_or)
bitwise_xor = _binary(pointwise.bitwise_xor)
_add, _sub, _eq = _binary(pointwise.add), _binary(pointwise.sub), _binary(pointwise.eq)


def add(input: Tensor, other: Any, *, alpha: float | None = None) -> Tensor:
    return _add(input, other if alpha is None else other * alpha)


def sub(input: Tensor, other: Any, *, alpha: float | None = None) -> Tensor:
    return _sub(input, other if alpha is None else other * alpha)


def eq(input: Tensor, other: Any) -> Tensor:
    return NotImplemented if other is None or isinstance(other, str) else _eq(input, other)


def ne(input: Tensor, other: Any) -> Tensor:
    equal = eq(input, other)
    return equal if equal is NotImplemented else ~equal


def invert(input: Tensor) -> Tensor:
    return input ^ (True if input.dtype.kind == "b" else dtypes.highest(input.dtype) + dtypes.lowest(input.dtype))


def isnan(input: Tensor) -> Tensor:
    return ne(input, input)


def absolute(input: Tensor) -> Tensor:
    return input.clone() if input.dtype.kind in "bu" else input.relu() + (-input).relu()


def power(input: Tensor, exponent: int) -> Tensor:
    """By repeated squaring."""
    if not isinstance(exponent, int) or exponent < 1:
        raise NotImplementedError(f"pow takes a positive integer, got {exponent!r}: use sqrt, or exp and log")
    if exponent == 1:
        return input.clone()
    even = power(input * input, exponent // 2)
    return even * input if exponent % 2 else even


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
    check_same_floats("matmul", input, other)
    rows = input if input.ndim > 1 else input.unsqueeze(0)
    columns = other.mT if other.ndim > 1 else other.unsqueeze(0)
    product = rows.apply(products.inner, columns)
    product = product if input.ndim > 1 else product.squeeze(-2)
    return (product if other.ndim > 1 else product.squeeze(-1))._owning()


def check_same_floats(name: str, input: Tensor, other: Tensor) -> None:
    if input.dtype != other.dtype or input.dtype.kind != "f":
        hint = "Images need transforms.ToTensor()" if input.dtype == dtypes.uint8 else "Convert with .float()"
        raise TypeError(f"{name}: expected operands of one float dtype, got {input.dtype} and {other.dtype}. {hint}")


def reflected(method: Callable[[Tensor, Any], Tensor]) -> Callable[[Tensor, Any], Tensor]:
    def swapped(input: Tensor, other: Any) -> Tensor:
        left = promoted(input, other, input)[0] if type(other) in dtypes.OF_NUMBER else input._operand(other)
        return method(left, input)

    return swapped


def in_place(method: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def update(input: Tensor, *others: Any, **options: Any) -> Tensor:
        # The gradient may need the old elements.
        old = input.clone() if autograd.mode.recording else input
        result = method(old, *[old if other is input else other for other in others], **options)
        if result.shape != input.shape or dtypes.outranks(result.dtype, input.dtype):
            raise RuntimeError(
                f"a {result.dtype} {result.shape} result cannot be written to a {input.dtype} {input.shape} "
                "tensor: use the out-of-place op"
            )
        return input.copy_(result)

    return update
