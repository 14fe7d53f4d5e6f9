"""Ops that read or write where a tensor of indices says, along one dimension.

In the other dimensions the indices broadcast. One that is out of range is clamped: callers check them.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from flowcore.dtypes import Shape
from flowcore.ops.pointwise import broadcast_position
from flowcore.ops.record import Access, Family, Op
from flowcore.symbolic.index import PICKED, Axis, Index, Position, with_item


def _numpy_key(shape: Shape, index: NDArray[Any], dim: int) -> tuple[Any, ...]:
    index = index.clip(0, shape[dim] - 1)
    if index.size == index.shape[dim]:  # Whole slices move, which is many times faster.
        return (*[slice(None)] * dim, index.ravel())
    return with_item(np.indices(with_item(shape, dim, 1), sparse=True), dim, index)


def _gather_access(at: Position, x: Shape, index: Shape, dim: int) -> Access:
    return Access((with_item(at, dim, Index.of(Axis(PICKED, x[dim]))), broadcast_position(at, index)))


gather: Op = Op(
    "gather",
    Family.GATHER,
    shape=lambda x, index, dim: with_item(x, dim, index[dim]),
    numpy=lambda x, index, dim: np.ascontiguousarray(x[_numpy_key(x.shape, index, dim)]),
    access=_gather_access,
    gradients=(lambda g, y, x, index, dim: g.new_zeros(x.shape).apply(scatter, index, g, dim=dim, add=True), None),
    dtype=lambda x, index, dim: x,
)


def _scatter_numpy(x: NDArray[Any], index: NDArray[Any], source: NDArray[Any], dim: int, add: bool) -> NDArray[Any]:
    result, key = x.copy(), _numpy_key(x.shape, index, dim)
    if add:
        np.add.at(result, key, source)
    else:
        result[key] = source
    return result


def _scatter_access(at: Position, x: Shape, index: Shape, source: Shape, dim: int, add: bool) -> Access:
    turn = Axis("r0", source[dim])
    each = with_item(at, dim, Index.of(turn))
    return Access((at, broadcast_position(each, index), each), (turn,))


def _what_is_left(g: Any, y: Any, x: Any, index: Any, source: Any, dim: int, add: bool) -> Any:
    return g if add else g.apply(scatter, index, g.new_zeros(source.shape), dim=dim, add=False)


# The elements of the source take their turns in order, so a sum repeats exactly and the last write wins.
scatter: Op = Op(
    "scatter",
    Family.SCATTER,
    shape=lambda x, index, source, dim, add: x,
    numpy=_scatter_numpy,
    access=_scatter_access,
    formula=lambda old, element, dim, add: old + element if add else element,
    gradients=(_what_is_left, None, lambda g, y, x, index, source, dim, add: g.apply(gather, index, dim=dim)),
)
