"""Tensor methods that find where the largest elements are. NaN is the largest, and of equals the first wins."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from flowcore import dtypes
from flowcore.dtypes import Shape
from flowcore.ops import indexed
from flowcore.ops.reductions import reduced_shape
from flowcore.runtime import trace
from flowcore.tensors.joining import cat
from flowcore.tensors.reductions import amax, amin, dimensions
from flowcore.tensors.shapes import dimension

if TYPE_CHECKING:
    from flowcore.tensors.tensor import Tensor

MAX_ROUNDS = 16
"""A graph finds up to this many of the largest one at a time. For more, it compares all pairs."""


class Ranked(NamedTuple):
    values: Tensor
    indices: Tensor


def argmax(input: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    return _place_of(amax, input, dim, keepdim)


def argmin(input: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    return _place_of(amin, input, dim, keepdim)


def largest(input: Tensor, dim: Any = None, keepdim: bool = False) -> Any:
    """`max()` is the largest element, `max(dim)` is (values, indices), and `max(tensor)` is `maximum`."""
    return input.maximum(dim) if hasattr(dim, "apply") else _extreme(amax, input, dim, keepdim)


def smallest(input: Tensor, dim: Any = None, keepdim: bool = False) -> Any:
    return input.minimum(dim) if hasattr(dim, "apply") else _extreme(amin, input, dim, keepdim)


def first_max(input: Tensor, dims: Shape, keepdim: bool = False, extreme: Callable[..., Tensor] = amax) -> Tensor:
    """As `amax`, but the whole gradient goes to the first of equal maxima, as in PyTorch's pooling."""

    def pull_back(wanted: Any, g: Tensor, y: Tensor, x: Tensor) -> list[Tensor]:
        kept = reduced_shape(x.shape, dims, True)
        first = _first_place(x, y, dims, keepdim).reshape(kept)
        return [g.reshape(kept).where(x._places_along(dims) == first, 0)]

    return extreme(input.detach(), dims, keepdim)._record("max", pull_back, [input])


def topk(input: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Ranked:
    dim, values = dimension(dim, input.ndim), input.detach()
    if not 0 <= k <= input.shape[dim]:
        raise RuntimeError(f"topk: cannot take {k} of the {input.shape[dim]} elements along dimension {dim}")
    if trace.state.trace is None:
        order = input._operand(_order_in_numpy(values.numpy(), dim, largest)).narrow(dim, 0, k).clone()
    elif 0 < k <= MAX_ROUNDS:
        order = _order_by_rounds(values, k, dim, largest)
    else:
        order = _order_by_pairs(values, dim, largest).narrow(dim, 0, k).clone()
    return Ranked(input.apply(indexed.gather, order, dim=dim), order)


def sort(input: Tensor, dim: int = -1, descending: bool = False, stable: bool = True) -> Ranked:
    return topk(input, input.size(dim), dim, descending)


def argsort(input: Tensor, dim: int = -1, descending: bool = False, stable: bool = True) -> Tensor:
    return sort(input.detach(), dim, descending).indices


def _place_of(extreme: Callable[..., Tensor], input: Tensor, dim: int | None, keepdim: bool) -> Tensor:
    dims, values = dimensions(input, dim), input.detach()
    return _first_place(values, extreme(values, dims, keepdim), dims, keepdim).long()


def _extreme(extreme: Callable[..., Tensor], input: Tensor, dim: int | None, keepdim: bool) -> Any:
    if dim is None:
        return extreme(input)
    return Ranked(first_max(input, dimensions(input, dim), keepdim, extreme), _place_of(extreme, input, dim, keepdim))


def _first_place(input: Tensor, extremes: Tensor, dims: Shape, keepdim: bool) -> Tensor:
    places = input._places_along(dims)
    found = (input == extremes.reshape(reduced_shape(input.shape, dims, True))) | input.isnan()
    return amin(places.where(found, places.numel()), dims, keepdim)


def _order_in_numpy(values: Any, dim: int, largest: bool) -> Any:
    values = values.astype(dtypes.widened(values.dtype), copy=False)
    if not largest:
        return np.argsort(values, dim, stable=True)
    return values.shape[dim] - 1 - np.flip(np.argsort(np.flip(values, dim), dim, stable=True), dim)


def _order_by_rounds(values: Tensor, k: int, dim: int, largest: bool) -> Tensor:
    places, size, is_nan = values._places_along([dim]), values.shape[dim], values.isnan()
    extreme, worst = (amax, dtypes.lowest(values.dtype)) if largest else (amin, dtypes.highest(values.dtype))
    free, order = values.new_ones(values.shape, dtype=dtypes.bool_), []
    for _ in range(k):
        best = extreme(values.where(free if largest else free & ~is_nan, worst), dim, True)
        # Where no number is the best, a NaN is.
        merit = places.where(values == best, (places + size).where(is_nan, 2 * size))
        order.append(amin(merit.where(free, 2 * size), dim, True))
        order[-1] = order[-1].where(order[-1] < size, order[-1] - size)
        free = free & (places != order[-1])
    return cat(order, dim).long()


def _order_by_pairs(values: Tensor, dim: int, largest: bool) -> Tensor:
    def below(a: Tensor, b: Tensor) -> Tensor:
        return (a < b) | (b.isnan() & ~a.isnan())

    places = values._places_along([dim])
    own, other = values.unsqueeze(dim + 1), values.unsqueeze(dim)
    better, worse = (below(own, other), below(other, own))[:: 1 if largest else -1]
    ahead = better | (~worse & (places.unsqueeze(dim) < places.unsqueeze(dim + 1)))
    ranks = ahead.sum(dim + 1)
    return ranks.apply(indexed.scatter, ranks, places.long().expand(ranks.shape), dim=dim, add=False)
