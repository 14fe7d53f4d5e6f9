"""Tensor methods that fold dimensions away."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from flowcore import dtypes
from flowcore.dtypes import DType, Shape
from flowcore.ops import reductions, sources
from flowcore.ops.record import Op
from flowcore.ops.reductions import reduced_shape
from flowcore.tensors.shapes import dimension, sizes

if TYPE_CHECKING:
    from flowcore.tensors.tensor import Tensor

Dims: TypeAlias = int | Sequence[int] | None


class Max(NamedTuple):
    values: Tensor
    indices: Tensor


def _dims(input: Tensor, dim: Dims) -> Shape:
    given = () if dim is None else sizes([dim])
    dims = sorted(dimension(d, input.ndim) for d in given)
    if len(set(dims)) < len(dims):
        raise RuntimeError(f"a dimension appears twice in {dim}")
    return tuple(dims if dims and input.ndim else range(input.ndim))


def total(input: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: DType | None = None) -> Tensor:
    if dtype is None:
        dtype = input.dtype if input.dtype.kind == "f" else dtypes.int64
    return input.to(dtype).apply(reductions.sum_, dims=_dims(input, dim), keepdim=keepdim)


def mean(input: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    if input.dtype.kind != "f":
        raise TypeError(f"mean: expected a floating-point tensor, got {input.dtype}. Convert with .float()")
    return total(input, dim, keepdim) / math.prod(input.shape[d] for d in _dims(input, dim))


def sum_to_size(input: Tensor, *size: Any) -> Tensor:
    """Undo a broadcast from `size`."""
    shape = sizes(size)
    if shape == input.shape:
        return input
    padded = (1,) * (input.ndim - len(shape)) + shape
    dims = [d for d, length in enumerate(padded) if length == 1]
    return total(input, dims).reshape(shape)._owning()


def _extreme(op: Op, input: Tensor, dim: Dims, keepdim: bool) -> Tensor:
    dims = _dims(input, dim)
    if any(input.shape[d] == 0 for d in dims):
        raise RuntimeError(f"{op}: there is no element to pick along dimensions {dims} of shape {input.shape}")
    return input.apply(op, dims=dims, keepdim=keepdim)


def amax(input: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    return _extreme(reductions.amax, input, dim, keepdim)


def amin(input: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    return _extreme(reductions.amin, input, dim, keepdim)


def any_true(input: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    return input.bool().apply(reductions.amax, dims=_dims(input, dim), keepdim=keepdim)


def all_true(input: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    return input.bool().apply(reductions.amin, dims=_dims(input, dim), keepdim=keepdim)


def argmax(input: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    dims, values = _dims(input, dim), input.detach()
    return _first_place(values, amax(values, dims, keepdim), dims, keepdim).long()


def largest(input: Tensor, dim: Any = None, keepdim: bool = False) -> Any:
    """`max()` is the largest element, `max(dim)` is (values, indices), and `max(tensor)` is `maximum`."""
    if dim is None:
        return amax(input)
    if hasattr(dim, "apply"):
        return input.maximum(dim)
    return Max(first_max(input, _dims(input, dim), keepdim), argmax(input, dim, keepdim))


def first_max(input: Tensor, dims: Shape, keepdim: bool = False) -> Tensor:
    """As `amax`, but the whole gradient goes to the first of equal maxima, as in PyTorch's pooling."""

    def pull_back(wanted: Any, g: Tensor, y: Tensor, x: Tensor) -> list[Tensor]:
        kept = reduced_shape(x.shape, dims, True)
        first = _first_place(x, y, dims, keepdim).reshape(kept)
        return [g.reshape(kept).where(_places(x, dims) == first, 0)]

    return amax(input.detach(), dims, keepdim)._record("max", pull_back, [input])


def _places(input: Tensor, dims: Shape) -> Tensor:
    """Numbers the elements along `dims`, in a shape that broadcasts with `input`."""
    shape = [size if d in dims else 1 for d, size in enumerate(input.shape)]
    dtype = dtypes.int32 if math.prod(shape) < 2**31 else dtypes.int64
    return input._source(sources.iota, input.device, size=math.prod(shape), dtype=dtype).reshape(shape)


def _first_place(input: Tensor, maxima: Tensor, dims: Shape, keepdim: bool) -> Tensor:
    places = _places(input, dims)
    found = (input == maxima.reshape(reduced_shape(input.shape, dims, True))) | input.isnan()
    return amin(places.where(found, places.numel()), dims, keepdim)
