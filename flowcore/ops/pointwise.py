"""Ops on one element of each operand. Operands broadcast, and arrive promoted to one dtype."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from flowcore.dtypes import Shape, bool_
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


def _pointwise(
    name: str, numpy: Callable[..., Any], formula: Callable[..., Scalar], *gradients: Any, **fields: Any
) -> Op:
    def access(at: Position, *shapes: Shape, **attrs: Any) -> Access:
        return Access(tuple(broadcast_position(at, shape) for shape in shapes))

    shape = partial(broadcast_shape, name)
    return Op(name, Family.POINTWISE, shape, numpy, access, formula, gradients, **fields)


_comparison = partial(_pointwise, dtype=lambda a, b: bool_)


def _unchanged(g: Any, *tensors: Any, **attrs: Any) -> Any:
    return g


def _share(g: Any, wins: Any, ties: Any) -> Any:
    """The gradient of the operand that `wins` a maximum or minimum. Equal operands get half each."""
    return (g / 2).where(ties, g.where(wins, 0))


copy = _pointwise("copy", partial(np.array, order="C"), lambda x: x, _unchanged)
cast = _pointwise("cast", lambda x, dtype: x.astype(dtype), Scalar.cast, _unchanged, dtype=lambda _, dtype: dtype)
neg = _pointwise("neg", np.negative, lambda x: x.call("neg"), lambda g, y, x: -g)
exp = _pointwise("exp", np.exp, lambda x: x.call("exp"), lambda g, y, x: g * y)
log = _pointwise("log", np.log, lambda x: x.call("log"), lambda g, y, x: g / x)
sqrt = _pointwise("sqrt", np.sqrt, lambda x: x.call("sqrt"), lambda g, y, x: g / (2 * y))
relu = _pointwise(
    "relu",
    lambda x: np.maximum(x, x.dtype.type(0)),
    lambda x: select(x < 0, 0, x),
    lambda g, y, x: g.masked_fill(y <= 0, 0),
)

add = _pointwise("add", np.add, lambda a, b: a + b, _unchanged, _unchanged)
sub = _pointwise("sub", np.subtract, lambda a, b: a - b, _unchanged, lambda g, y, a, b: -g)
mul = _pointwise("mul", np.multiply, lambda a, b: a * b, lambda g, y, a, b: g * b, lambda g, y, a, b: g * a)
div = _pointwise("div", np.divide, lambda a, b: a / b, lambda g, y, a, b: g / b, lambda g, y, a, b: -g * (a / b / b))
maximum = _pointwise(
    "maximum",
    np.maximum,
    lambda a, b: select(a.is_nan() | (b < a), a, b),
    lambda g, y, a, b: _share(g, ~(a < b), a == b),
    lambda g, y, a, b: _share(g, ~(b < a), a == b),
)
minimum = _pointwise(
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

lt = _comparison("lt", np.less, lambda a, b: a < b)
le = _comparison("le", np.less_equal, lambda a, b: a <= b)
eq = _comparison("eq", np.equal, Scalar.eq)
bitwise_and = _pointwise("bitwise_and", np.bitwise_and, lambda a, b: a & b)
bitwise_or = _pointwise("bitwise_or", np.bitwise_or, lambda a, b: a | b)
bitwise_xor = _pointwise("bitwise_xor", np.bitwise_xor, lambda a, b: a ^ b)
