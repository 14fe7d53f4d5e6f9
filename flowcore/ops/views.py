"""Ops that only move elements. A view is an index map; its gradient scatters, so it is a small fold."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from flowcore.dtypes import Shape
from flowcore.ops.pointwise import broadcast_position, broadcast_shape
from flowcore.ops.record import Access, Family, Op
from flowcore.symbolic.index import Axis, Guard, Index, Position, combine, row_major, with_item


def _along(dim: int, start: int, step: int, count: int) -> tuple[slice, ...]:
    return (*[slice(None)] * dim, slice(start, start + step * count, step))


def _reshape_shape(x: Shape, shape: Shape) -> Shape:
    if math.prod(x) != math.prod(shape) or min(shape, default=0) < 0:
        raise RuntimeError(f"reshape: {x} has {math.prod(x)} elements, which do not make shape {shape}")
    return shape


def _reshape_access(at: Position, x: Shape, shape: Shape) -> Access:
    """Each run of dimensions is renumbered on its own, so an index that strays into padding spoils no other."""
    edges = {1, math.prod(x), *set(row_major(x)) & set(row_major(shape))}
    source = []
    for size, stride in zip(x, row_major(x), strict=True):
        low, high = max(e for e in edges if e <= stride), min(e for e in edges if e >= stride * size)
        run = combine((i, step // low) for i, step in zip(at, row_major(shape), strict=True) if low <= step < high)
        index = run // (stride // low)
        source.append(index if stride * size == high else index % size)
    return Access((tuple(source),))


reshape = Op(
    "reshape",
    Family.VIEW,
    shape=_reshape_shape,
    numpy=lambda x, shape: x.reshape(shape),
    access=_reshape_access,
    gradients=(lambda g, y, x, shape: g.reshape(x.shape),),
)

permute = Op(
    "permute",
    Family.VIEW,
    shape=lambda x, dims: tuple(x[dim] for dim in dims),
    numpy=lambda x, dims: x.transpose(dims),
    access=lambda at, x, dims: Access((tuple(at[dims.index(dim)] for dim in range(len(x))),)),
    gradients=(lambda g, y, x, dims: g.permute([dims.index(dim) for dim in range(x.ndim)]),),
)


def _expand_shape(x: Shape, shape: Shape) -> Shape:
    if broadcast_shape("expand", x, shape) != shape:
        raise RuntimeError(f"expand: {x} cannot grow to {shape}: only a size of 1 can be repeated")
    return shape


expand = Op(
    "expand",
    Family.VIEW,
    shape=_expand_shape,
    numpy=lambda x, shape: np.broadcast_to(x, shape),
    access=lambda at, x, shape: Access((broadcast_position(at, x),)),
    gradients=(lambda g, y, x, shape: g,),
)

# `size` elements along `dim`, `step` apart from `start`.
slice_ = Op(
    "slice",
    Family.VIEW,
    shape=lambda x, dim, start, step, size: with_item(x, dim, size),
    numpy=lambda x, dim, start, step, size: x[_along(dim, start, step, size)],
    access=lambda at, x, dim, start, step, size: Access((with_item(at, dim, at[dim] * step + start),)),
    gradients=(lambda g, y, x, dim, size, **where: g.apply(pad, dim=dim, size=x.shape[dim], value=0, **where),),
)


def _pad_numpy(x: NDArray[Any], dim: int, start: int, step: int, size: int, value: float) -> NDArray[Any]:
    result = np.full(with_item(x.shape, dim, size), value, x.dtype)
    result[_along(dim, start, step, x.shape[dim])] = x
    return result


# The inverse of slice: the operand goes where that would take it from, and `value` everywhere else.
pad: Op = Op(
    "pad",
    Family.REDUCE,
    shape=lambda x, dim, size, **attrs: with_item(x, dim, size),
    numpy=_pad_numpy,
    access=lambda at, x, dim, start, step, **attrs: Access(
        (with_item(at, dim, (at[dim] - start) // step),), guards=(Guard((at[dim] - start) % step, 1),)
    ),
    formula=lambda total, element: element,
    identity=lambda dtype, value, **attrs: value,
    gradients=(lambda g, y, x, dim, size, value, **where: g.apply(slice_, dim=dim, size=x.shape[dim], **where),),
)


# A copy, as in PyTorch, so that no tensor of ours has a negative stride.
flip: Op = Op(
    "flip",
    Family.REDUCE,
    shape=lambda x, dim: x,
    numpy=lambda x, dim: np.flip(x, dim).copy(),
    access=lambda at, x, dim: Access((with_item(at, dim, at[dim] * -1 + (x[dim] - 1)),)),
    formula=lambda total, element: element,
    gradients=(lambda g, y, x, dim: g.apply(flip, dim=dim),),
)


def _unfold_shape(x: Shape, dim: int, size: int, step: int) -> Shape:
    if not 0 < size <= x[dim] or step < 1:
        raise RuntimeError(f"unfold: windows of size {size} and step {step} do not fit dimension {dim} of {x}")
    return (*with_item(x, dim, (x[dim] - size) // step + 1), size)


def _unfold_numpy(x: NDArray[Any], dim: int, size: int, step: int) -> NDArray[Any]:
    return np.lib.stride_tricks.sliding_window_view(x, size, dim)[_along(dim, 0, step, x.shape[dim])]


# Sliding windows along `dim`. A new last dimension runs over each window.
unfold = Op(
    "unfold",
    Family.VIEW,
    shape=_unfold_shape,
    numpy=_unfold_numpy,
    access=lambda at, x, dim, size, step: Access((with_item(at[:-1], dim, at[dim] * step + at[-1]),)),
    gradients=(lambda g, y, x, dim, size, step: g.apply(fold, dim=dim, size=x.shape[dim], step=step),),
)


def _fold_numpy(x: NDArray[Any], dim: int, size: int, step: int) -> NDArray[Any]:
    result = np.zeros(with_item(x.shape[:-1], dim, size), x.dtype)
    for tap in range(x.shape[-1]):
        result[_along(dim, tap, step, x.shape[dim])] += x[..., tap]
    return result


def _fold_access(at: Position, x: Shape, dim: int, size: int, step: int) -> Access:
    overlap = Axis("r0", -(-x[-1] // step))
    back = Index.of(overlap)
    return Access(((*with_item(at, dim, at[dim] // step - back), at[dim] % step + back * step),), (overlap,))


# Adds the windows of unfold back into a dimension of `size`.
fold: Op = Op(
    "fold",
    Family.REDUCE,
    shape=lambda x, dim, size, step: with_item(x[:-1], dim, size),
    numpy=_fold_numpy,
    access=_fold_access,
    formula=lambda total, element: total + element,
    gradients=(lambda g, y, x, dim, size, step: g.unfold(dim, x.shape[-1], step),),
)
