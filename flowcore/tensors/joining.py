"""Tensor functions that copy elements into a new arrangement."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from typing import TYPE_CHECKING, Any

from flowcore import dtypes
from flowcore.dtypes import Number
from flowcore.ops import views
from flowcore.runtime import dispatch, trace
from flowcore.runtime.array import empty
from flowcore.symbolic.index import with_item
from flowcore.tensors import autograd
from flowcore.tensors.shapes import dimension, sizes

if TYPE_CHECKING:
    from flowcore.tensors.tensor import Tensor


def pad(input: Tensor, dim: int, before: int, after: int, value: Number = 0) -> Tensor:
    """A negative amount cuts."""
    dim = dimension(dim, input.ndim)
    if min(before, after) < 0:
        input = input.narrow(dim, -min(before, 0), input.shape[dim] + min(before, 0) + min(after, 0))
    before, after = max(before, 0), max(after, 0)
    return input.apply(views.pad, dim=dim, start=before, step=1, size=before + input.shape[dim] + after, value=value)


def cat(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    dtype = reduce(dtypes.promote, [tensor.dtype for tensor in tensors])
    # As in PyTorch, a loop may start from tensor([]).
    parts = [tensor.to(dtype) for tensor in tensors if tensor.shape != (0,)] or [tensors[0].to(dtype)]
    first = parts[0]
    dim = dimension(dim, first.ndim)
    for part in parts:
        if not 0 < part.ndim == first.ndim or with_item(part.shape, dim, 0) != with_item(first.shape, dim, 0):
            raise RuntimeError(f"cat: shapes {first.shape} and {part.shape} must differ only in dimension {dim}")
    device, lengths = dispatch.common_device("cat", parts), [part.shape[dim] for part in parts]
    with autograd.no_grad():
        if trace.state.trace is None:
            joined = first._wrap(empty(with_item(first.shape, dim, sum(lengths)), dtype, device))
            for place, part in zip(joined.split(lengths, dim), parts, strict=True):
                place.copy_(part)
        else:
            joined = _choose_among(parts, dim).clone()
    return joined._record("cat", lambda wanted, g, *_: g.split(lengths, dim), parts)


def _choose_among(parts: Sequence[Tensor], dim: int) -> Tensor:
    """A trace has no writes to a part of a tensor. By halves, each element is chosen in a logarithm of steps."""
    if len(parts) == 1:
        return parts[0]
    left, right = _choose_among(parts[: len(parts) // 2], dim), _choose_among(parts[len(parts) // 2 :], dim)
    left_size, right_size = left.shape[dim], right.shape[dim]
    left, right = pad(left, dim, 0, right_size), pad(right, dim, left_size, 0)
    return left.where(left._places_along([dim]) < left_size, right)


def stack(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    if len(shapes := dict.fromkeys(tensor.shape for tensor in tensors)) > 1:
        raise RuntimeError(f"stack: expected tensors of one shape, got {' and '.join(map(str, shapes))}")
    return cat([tensor.unsqueeze(dim) for tensor in tensors], dim)


def flip(input: Tensor, *listed: Any, dims: Any = None) -> Tensor:
    for dim in sizes(listed, dims) if input.ndim else ():
        input = input.apply(views.flip, dim=dimension(dim, input.ndim))
    return input.clone()


def roll(input: Tensor, shifts: int | Sequence[int], dims: int | Sequence[int] | None = None) -> Tensor:
    if dims is None:
        return roll(input.flatten(), shifts, 0).reshape(input.shape)._owning()
    for shift, dim in zip(sizes([shifts]), sizes([dims]), strict=True):
        moved = shift % max(input.size(dim), 1)
        input = cat(input.split([input.size(dim) - moved, moved], dim)[::-1], dim)
    return input


def repeat(input: Tensor, *counts: Any) -> Tensor:
    times = sizes(counts)
    if len(times) < input.ndim:
        raise RuntimeError(f"repeat: expected a count for each of {input.ndim} dimensions, got {times}")
    pairs = list(zip(times, (1,) * (len(times) - input.ndim) + input.shape, strict=True))
    tiled = input.reshape([n for _, size in pairs for n in (1, size)]).expand([n for pair in pairs for n in pair])
    return tiled.clone().reshape([count * size for count, size in pairs])._owning()


def repeat_interleave(input: Tensor, repeats: int, dim: int | None = None) -> Tensor:
    input, dim = (input.flatten(), 0) if dim is None else (input, dimension(dim, input.ndim))
    spread = input.unsqueeze(dim + 1)
    return spread.expand(with_item(spread.shape, dim + 1, repeats)).clone().flatten(dim, dim + 1)._owning()


def tril(input: Tensor, diagonal: int = 0) -> Tensor:
    return input.masked_fill(_diagonals(input) > diagonal, 0)


def triu(input: Tensor, diagonal: int = 0) -> Tensor:
    return input.masked_fill(_diagonals(input) < diagonal, 0)


def _diagonals(input: Tensor) -> Tensor:
    return input._places_along([dimension(-1, input.ndim)]) - input._places_along([dimension(-2, input.ndim)])
