"""Tensor methods that give another view of the same elements."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from flowcore.dtypes import Shape
from flowcore.ops import views

if TYPE_CHECKING:
    from flowcore.tensors.tensor import Tensor


def sizes(given: Sequence[Any]) -> Shape:
    """The integers of `f(2, 3)` or `f((2, 3))`."""
    return tuple(map(operator.index, given[0] if len(given) == 1 and isinstance(given[0], Sequence) else given))


def dimension(dim: int, ndim: int) -> int:
    """`dim` counted from the front. A 0-d tensor counts as having one dimension."""
    count = max(ndim, 1)
    if not -count <= dim < count:
        raise IndexError(f"dimension {dim} is out of range: expected {-count} to {count - 1}")
    return operator.index(dim) % count


def size(input: Tensor, dim: int | None = None) -> Any:
    return input.shape if dim is None else input.shape[dimension(dim, input.ndim)]


def dim(input: Tensor) -> int:
    return input.ndim


def numel(input: Tensor) -> int:
    return math.prod(input.shape)


def reshape(input: Tensor, *shape: Any) -> Tensor:
    wanted = sizes(shape)
    known = -math.prod(wanted)
    if wanted.count(-1) == 1 and known > 0 and input.numel() % known == 0:
        wanted = tuple(input.numel() // known if size == -1 else size for size in wanted)
    return input.apply(views.reshape, shape=wanted)


def view(input: Tensor, *shape: Any) -> Tensor:
    result = reshape(input, *shape)
    if result._viewed_at is None:
        raise RuntimeError(f"view: the strides of this {input.shape} tensor do not allow it: use reshape")
    return result


def view_as(input: Tensor, other: Tensor) -> Tensor:
    return view(input, other.shape)


def flatten(input: Tensor, start_dim: int = 0, end_dim: int = -1) -> Tensor:
    start, stop = dimension(start_dim, input.ndim), dimension(end_dim, input.ndim) + 1
    if start >= stop:
        raise RuntimeError(f"flatten: start_dim {start_dim} comes after end_dim {end_dim}")
    if stop - start == 1 and input.ndim:
        return input
    return reshape(input, *input.shape[:start], math.prod(input.shape[start:stop]), *input.shape[stop:])


def squeeze(input: Tensor, dim: int | None = None) -> Tensor:
    dims = range(input.ndim) if dim is None else [dimension(dim, input.ndim)]
    return reshape(input, [size for d, size in enumerate(input.shape) if size != 1 or d not in dims])


def unsqueeze(input: Tensor, dim: int) -> Tensor:
    dim = dimension(dim, input.ndim + 1)
    return reshape(input, *input.shape[:dim], 1, *input.shape[dim:])


def expand(input: Tensor, *shape: Any) -> Tensor:
    wanted = sizes(shape)
    new = len(wanted) - input.ndim
    kept = tuple(input.shape[d - new] if size == -1 and d >= new >= 0 else size for d, size in enumerate(wanted))
    return input.apply(views.expand, shape=kept)


def permute(input: Tensor, *dims: Any) -> Tensor:
    order = tuple(dimension(dim, input.ndim) for dim in sizes(dims))
    if sorted(order) != list(range(input.ndim)):
        raise RuntimeError(f"permute: expected each of {input.ndim} dimensions once, got {sizes(dims)}")
    return input.apply(views.permute, dims=order)


def transpose(input: Tensor, dim0: int, dim1: int) -> Tensor:
    a, b = dimension(dim0, input.ndim), dimension(dim1, input.ndim)
    return permute(input, [{a: b, b: a}.get(dim, dim) for dim in range(input.ndim)])


def t(input: Tensor) -> Tensor:
    return permute(input, range(input.ndim)[::-1])


def matrix_transpose(input: Tensor) -> Tensor:
    return transpose(input, -2, -1)


def unfold(input: Tensor, dimension: int, size: int, step: int) -> Tensor:
    return input.apply(views.unfold, dim=range(input.ndim)[dimension], size=size, step=step)


def select(input: Tensor, key: Any) -> Tensor:
    """Index with integers, slices, None and `...`."""
    keys = list(key) if isinstance(key, tuple) else [key]
    rest = input.ndim - sum(k is not None and k is not Ellipsis for k in keys)
    gaps = [place for place, k in enumerate(keys) if k is Ellipsis]
    if rest < 0 or len(gaps) > 1:
        raise IndexError(f"too many indices for a tensor of shape {input.shape}")
    gap = gaps[0] if gaps else len(keys)
    keys[gap : gap + 1] = [slice(None)] * rest

    shape, dim = [], 0
    for k in keys:
        if k is None:
            shape.append(1)
            continue
        span = _span(k, input.shape[dim], dim)
        if span != range(input.shape[dim]):
            input = input.apply(views.slice_, dim=dim, start=span.start, step=span.step, size=len(span))
        shape += [len(span)] * isinstance(k, slice)
        dim += 1
    return reshape(input, shape)


def _span(key: Any, size: int, dim: int) -> range:
    if isinstance(key, slice):
        span = range(size)[key]
        if span.step < 0:
            raise ValueError(f"a slice's step must be positive, got {span.step}")
        return span
    is_mask = isinstance(key, bool) or getattr(key, "dtype", None) == "bool"
    if is_mask or getattr(key, "ndim", 0) or not hasattr(key, "__index__"):
        raise NotImplementedError(
            f"a tensor is indexed by integers, slices, None and ..., and not by a {type(key).__name__} of "
            "indices or a mask. Index tensor.numpy(), or use flow.where"
        )
    index = operator.index(key)
    if not -size <= index < size:
        raise IndexError(f"index {index} is out of range for dimension {dim}, which has size {size}")
    return range(index % size, index % size + 1)
