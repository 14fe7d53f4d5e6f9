"""Ops on one element of each operand. Operands broadcast, and arrive promoted to one dtype.

An op that is made by `_method` is also `Tensor.NAME`, `Tensor.NAME_` and `flow.NAME`.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from flowcore.dtypes import DType, Shape, bool_, int32
from flowcore.ops.record import Access, Family, Op
from flowcore.symbolic.index import Index, Position
from flowcore.symbolic.scalar import Scalar, select


def broadcast_shape(name: str, *shapes: Shape, **attrs: Any) -> Shape:
    distinct = {shape for shape in shapes if shape}
    try:
        return np.broadcast_shapes(*distinct) if len(distinct) != 1 else distinct.pop()
    except ValueError:
        listed = " and ".join(map(str, shapes))
        raise RuntimeError(
            f"{name}: shapes {listed} do not broadcast. Counted from the last, sizes must be equal or 1"
        ) from None


def broadcast_position(at: Position, shape: Shape) -> Position:
    trailing = at[len(at) - len(shape) :]
    return tuple(Index.of(0) if size == 1 else index for index, size in zip(trailing, shape, strict=True))


class Method(NamedTuple):
    op: Op
    operands: int
    floating: bool
    """Whether integers are first converted to floats."""


METHODS: dict[str, Method] = {}


def _pointwise(
    name: str, numpy: Callable[..., Any], formula: Callable[..., Scalar], *gradients: Any, **fields: Any
) -> Op:
    def access(at: Position, *shapes: Shape, **attrs: Any) -> Access:
        return Access(tuple(broadcast_position(at, shape) for shape in shapes))

    shape = partial(broadcast_shape, name)
    return Op(name, Family.POINTWISE, shape, numpy, access, formula, gradients, **fields)


def _method(name: str, numpy: Any, formula: Any, *gradients: Any, floating: bool = False, **fields: Any) -> Op:
    """There is one of `gradients` for each operand."""
    op = _pointwise(name, numpy, formula, *gradients, **fields)
    METHODS[name] = Method(op, len(gradients), floating)
    return op


def _function(name: str, numpy: Callable[..., Any], gradient: Callable[..., Any], **fields: Any) -> Op:
    """A function of a float that the back ends have as an instruction."""
    return _method(name, numpy, lambda x: x.call(name), gradient, floating=True, **fields)


def _unchanged(g: Any, *tensors: Any, **attrs: Any) -> Any:
    return g


def _flat(g: Any, *tensors: Any) -> Any:
    return g.new_zeros(g.shape)


def _share(g: Any, wins: Any, ties: Any) -> Any:
    """The gradient of the operand that `wins` a maximum or minimum. Equal operands get half each."""
    return (g / 2).where(ties, g.where(wins, 0))


def _scramble(index: Any, key: Any, narrow: Callable[[Any], Any]) -> Any:
    """32 random bits from an int32 and an int64. It runs on arrays and on formulas alike."""

    def fold_down(x: Any, bits: int) -> Any:
        return x ^ ((x >> bits) & (2 ** (32 - bits) - 1))

    for half in (narrow(key), narrow(key >> 32)):
        index = fold_down(fold_down(index + half, 16) * 0x21F0AAAD, 15) * 0x735A2D97
    return fold_down(index, 15)


def _quotient(a: Scalar, b: Scalar) -> Scalar:
    """A processor traps on a division by 0, and on one by -1 that overflows."""
    negates = b.eq(-1) if b.dtype.kind == "i" else b < 0
    return select(b.eq(0), 0, select(negates, a.call("neg"), a / select(b.eq(0) | negates, 1, b)))


def _converted(x: Scalar, dtype: DType) -> Scalar:
    """A float that a narrow integer cannot hold wraps around. LLVM and C would assume that there is none."""
    narrows = x.dtype.kind == "f" and dtype.kind in "iu" and dtype.itemsize < 4
    return (x.cast(int32) if narrows else x).cast(dtype)


copy = _pointwise("copy", partial(np.array, order="C"), lambda x: x, _unchanged)
# A copy that the compiler keeps, so that what it was computed from can be freed early.
stored = _pointwise("stored", np.array, lambda x: x, _unchanged)
cast = _pointwise("cast", lambda x, dtype: x.astype(dtype), _converted, _unchanged, dtype=lambda _, dtype: dtype)
neg = _method("neg", np.negative, lambda x: x.call("neg"), lambda g, y, x: -g)
relu = _method(
    "relu",
    lambda x: np.maximum(x, x.dtype.type(0)),
    lambda x: select(x < 0, 0, x),
    lambda g, y, x: g.masked_fill(y <= 0, 0),
)
_method(
    "sigmoid",
    lambda x: np.reciprocal(np.exp(-x) + x.dtype.type(1)),
    lambda x: x.like(1) / (x.call("neg").call("exp") + 1),
    lambda g, y, x: g * y * (1 - y),
    floating=True,
)
_function("exp", np.exp, lambda g, y, x: g * y)
_function("expm1", np.expm1, lambda g, y, x: g * (y + 1))
_function("log", np.log, lambda g, y, x: g / x)
_function("log1p", np.log1p, lambda g, y, x: g / (x + 1))
_function("sqrt", np.sqrt, lambda g, y, x: g / (2 * y))
_function("sin", np.sin, lambda g, y, x: g * x.cos())
_function("cos", np.cos, lambda g, y, x: -g * x.sin())
_function("tanh", np.tanh, lambda g, y, x: g * (1 - y * y))
_function(
    "erf",
    lambda x: np.vectorize(math.erf, [float])(x).astype(x.dtype),
    lambda g, y, x: g * (-x * x).exp() * (2 / math.sqrt(math.pi)),
    slow_in_numpy=True,
)
floor = _pointwise("floor", np.floor, lambda x: x.call("floor"), _flat)
rint = _pointwise("rint", np.rint, lambda x: x.call("rint"), _flat)

add = _pointwise("add", np.add, lambda a, b: a + b, _unchanged, _unchanged)
sub = _pointwise("sub", np.subtract, lambda a, b: a - b, _unchanged, lambda g, y, a, b: -g)
mul = _method("mul", np.multiply, lambda a, b: a * b, lambda g, y, a, b: g * b, lambda g, y, a, b: g * a)
div = _pointwise("div", np.divide, lambda a, b: a / b, lambda g, y, a, b: g / b, lambda g, y, a, b: -g * (a / b / b))
# Of integers, towards zero.
quotient = _pointwise("quotient", lambda a, b: (a - np.fmod(a, b)) // b, _quotient)
pow_ = _pointwise(
    "pow",
    np.power,
    lambda a, b: a.call("pow", b),
    lambda g, y, a, b: (g * b * a ** (b - 1)).masked_fill(b == 0, 0),
    lambda g, y, a, b: (g * y * a.log()).masked_fill((a == 0) & (b >= 0), 0),
)
maximum = _method(
    "maximum",
    np.maximum,
    lambda a, b: select(a.is_nan() | (b < a), a, b),
    lambda g, y, a, b: _share(g, ~(a < b), a == b),
    lambda g, y, a, b: _share(g, ~(b < a), a == b),
)
minimum = _method(
    "minimum",
    np.minimum,
    lambda a, b: select(a.is_nan() | (a < b), a, b),
    lambda g, y, a, b: _share(g, ~(b < a), a == b),
    lambda g, y, a, b: _share(g, ~(a < b), a == b),
)
where = _pointwise(
    "where",
    np.where,
    select,
    None,
    lambda g, y, condition, a, b: g.where(condition, 0),
    lambda g, y, condition, a, b: g.masked_fill(condition, 0),
)

_comparison = partial(_pointwise, dtype=lambda a, b: bool_)
lt = _comparison("lt", np.less, lambda a, b: a < b)
le = _comparison("le", np.less_equal, lambda a, b: a <= b)
eq = _comparison("eq", np.equal, Scalar.eq)
bitwise_and = _method("bitwise_and", np.bitwise_and, lambda a, b: a & b, None, None)
bitwise_or = _method("bitwise_or", np.bitwise_or, lambda a, b: a | b, None, None)
bitwise_xor = _method("bitwise_xor", np.bitwise_xor, lambda a, b: a ^ b, None, None)
scramble = _pointwise(
    "scramble",
    partial(_scramble, narrow=lambda key: key.astype(int32)),
    partial(_scramble, narrow=lambda key: key.cast(int32)),
    dtype=lambda index, key: int32,
)
