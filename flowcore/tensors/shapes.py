"""Tensor methods that give another view of the same elements."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from flowcore.dtypes import Shape
from flowcore.ops import views

if TYPE_CHECKING:
    from flowcore.tensors.tensor import Tensor


def sizes(given: Sequence[Any], named: Any = None) -> Shape:
    """The integers of `f(2, 3)`, of `f((2, 3))`, or of `f(size=(2, 3))`, where they are `named`."""
    given = given if named is None else (*given, named)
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


def reshape(input: Tensor, *listed: Any, shape: Any = None) -> Tensor:
    wanted = sizes(listed, shape)
    known = -math.prod(wanted)
    if wanted.count(-1) == 1 and known > 0 and input.numel() % known == 0:
        wanted = tuple(input.numel() // known if size == -1 else size for size in wanted)
    return input.apply(views.reshape, shape=wanted)


def view(input: Tensor, *shape: Any) -> Tensor:
    result = reshape(input, *shape)
    if result._viewed_at is None:
        raise RuntimeError(f"view: the strides of this {input.shape} tensor do not allow it: use reshape")
    return result


def shaped_as(method: Callable[..., Tensor]) -> Callable[[Tensor, Any], Tensor]:
    return lambda input, other: method(input, other.shape)


def flatten(input: Tensor, start_dim: int = 0, end_dim: int = -1) -> Tensor:
    start, stop = dimension(start_dim, input.ndim), dimension(end_dim, input.ndim) + 1
    if start >= stop:
        raise RuntimeError(f"flatten: start_dim {start_dim} comes after end_dim {end_dim}")
    if stop - start == 1 and input.ndim:
        return input
    return reshape(input, *input.shape[:start], math.prod(input.shape[start:stop]), *input.shape[stop:])


def squeeze(input: Tensor, dim: int | Sequence[int] | None = None) -> Tensor:
    dims = range(input.ndim) if dim is None else [dimension(d, input.ndim) for d in sizes([dim])]
    return reshape(input, [size for d, size in enumerate(input.shape) if size != 1 or d not in dims])


def unsqueeze(input: Tensor, dim: int) -> Tensor:
    dim = dimension(dim, input.ndim + 1)
    return reshape(input, *input.shape[:dim], 1, *input.shape[dim:])


def expand(input: Tensor, *shape: Any) -> Tensor:
    wanted = sizes(shape)
    new = len(wanted) - input.ndim
    kept = tuple(input.shape[d - new] if size == -1 and d >= new >= 0 else size for d, size in enumerate(wanted))
    return input.apply(views.expand, shape=kept)


def permute(input: Tensor, *listed: Any, dims: Any = None) -> Tensor:
    order = tuple(dimension(dim, input.ndim) for dim in sizes(listed, dims))
    if sorted(order) != list(range(input.ndim)):
        raise RuntimeError(f"permute: expected each of {input.ndim} dimensions once, got {sizes(listed, dims)}")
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


def narrow(input: Tensor, dim: int, start: int, length: int) -> Tensor:
    dim = dimension(dim, input.ndim)
    start += input.shape[dim] * (start < 0)
    if not 0 <= start <= start + length <= input.shape[dim]:
        raise IndexError(f"narrow: {length} elements from {start} do not lie in dimension {dim} of {input.shape}")
    return input.apply(views.slice_, dim=dim, start=start, step=1, size=length)


def split(input: Tensor, split_size_or_sections: int | Sequence[int], dim: int = 0) -> tuple[Tensor, ...]:
    size, lengths = input.size(dim), split_size_or_sections
    if not isinstance(lengths, Sequence):
        lengths = [min(lengths, size - start) for start in range(0, max(size, 1), max(lengths, 1))]
    if sum(lengths) != size:
        raise RuntimeError(f"split: pieces of {split_size_or_sections} do not make up a dimension of size {size}")
    starts = itertools.accumulate(lengths, initial=0)
    return tuple(narrow(input, dim, start, length) for start, length in zip(starts, lengths, strict=False))


def chunk(input: Tensor, chunks: int, dim: int = 0) -> tuple[Tensor, ...]:
    return split(input, -(-input.size(dim) // chunks), dim)


def unbind(input: Tensor, dim: int = 0) -> tuple[Tensor, ...]:
    return tuple(squeeze(narrow(input, dim, start, 1), dim) for start in range(input.size(dim)))


def unflatten(input: Tensor, dim: int, sizes: Sequence[int]) -> Tensor:
    dim = dimension(dim, input.ndim)
    return reshape(input, *input.shape[:dim], *sizes, *input.shape[dim + 1 :])


def movedim(input: Tensor, source: int, destination: int) -> Tensor:
    order = list(range(input.ndim))
    order.insert(dimension(destination, input.ndim), order.pop(dimension(source, input.ndim)))
    return permute(input, order)
