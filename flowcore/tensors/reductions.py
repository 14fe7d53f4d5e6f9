"""Tensor methods that fold dimensions away."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from flowcore import dtypes
from flowcore.dtypes import DType, Shape
from flowcore.ops import reductions
from flowcore.ops.record import Op
from flowcore.tensors.joining import pad
from flowcore.tensors.shapes import dimension, sizes

if TYPE_CHECKING:
    from flowcore.tensors.tensor import Tensor

type Dims = int | Sequence[int] | None


def dimensions(input: Tensor, dim: Dims) -> Shape:
    given = () if dim is None else sizes([dim])
    dims = sorted(dimension(d, input.ndim) for d in given)
    if len(set(dims)) < len(dims):
        raise RuntimeError(f"a dimension appears twice in {dim}")
    return tuple(dims if dims and input.ndim else range(input.ndim))


def _accumulate(op: Op, input: Tensor, dim: Dims, keepdim: bool, dtype: DType | None) -> Tensor:
    if dtype is None:
        dtype = input.dtype if input.is_floating_point() else dtypes.int64
    return input.to(dtype).apply(op, dims=dimensions(input, dim), keepdim=keepdim)


def total(input: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: DType | None = None) -> Tensor:
    return _accumulate(reductions.sum_, input, dim, keepdim, dtype)


def prod(input: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: DType | None = None) -> Tensor:
    return _accumulate(reductions.prod, input, dim, keepdim, dtype)


def widened(name: str, input: Tensor) -> Tensor:
    """A half as float32, so that a formula of several steps rounds only once, and its sums do not overflow."""
    if not input.is_floating_point():
        raise TypeError(f"{name}: expected a floating-point tensor, got {input.dtype}. Convert with .float()")
    return input.to(dtypes.widened(input.dtype))


def _count(input: Tensor, dim: Dims) -> int:
    return math.prod(input.shape[d] for d in dimensions(input, dim))


def mean(input: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: DType | None = None) -> Tensor:
    input = input.to(dtype=dtype)
    return (total(widened("mean", input), dim, keepdim) / _count(input, dim)).to(input.dtype)


def var(
    input: Tensor, dim: Dims = None, unbiased: bool = True, keepdim: bool = False, *, correction: float | None = None
) -> Tensor:
    dim, unbiased = (None, dim) if isinstance(dim, bool) else (dim, unbiased)
    wide = widened("var", input)
    freedom = max(0, _count(input, dim) - (unbiased if correction is None else correction))
    return (total((wide - mean(wide.detach(), dim, True)) ** 2, dim, keepdim) / freedom).to(input.dtype)


def std(input: Tensor, *arguments: Any, **options: Any) -> Tensor:
    return _root(var(widened("std", input), *arguments, **options), 2).to(input.dtype)


def norm(input: Tensor, p: float | str | None = "fro", dim: Dims = None, keepdim: bool = False) -> Tensor:
    wide, order = widened("norm", input), 2 if p in ("fro", None) else float(p or 0)
    if math.isinf(order):
        return (amax if order > 0 else amin)(input.abs(), dim, keepdim)
    if order == 0:
        return total(input != 0, dim, keepdim).to(input.dtype)
    return _root(total((wide if order == 2 else wide.abs()) ** order, dim, keepdim), order).to(input.dtype)


def _root(input: Tensor, degree: float) -> Tensor:
    """At 0 its gradient is taken to be 0."""
    return (input.masked_fill(input == 0, 1) ** (1 / degree)).masked_fill(input == 0, 0)


def logsumexp(input: Tensor, dim: Dims, keepdim: bool = False) -> Tensor:
    wide = widened("logsumexp", input)
    peak = amax(wide.detach(), dim, True)
    peak = peak.where(peak.isfinite(), 0)
    logs = total((wide - peak).exp(), dim, keepdim).log()
    return (logs + peak.reshape(logs.shape)).to(input.dtype)


def log_softmax(input: Tensor, dim: int) -> Tensor:
    shifted = _below_peak("log_softmax", input, dim)
    return (shifted - total(shifted.exp(), dim, True).log()).to(input.dtype)


def softmax(input: Tensor, dim: int) -> Tensor:
    weights = _below_peak("softmax", input, dim).exp()
    return (weights / total(weights, dim, True)).to(input.dtype)


def _below_peak(name: str, input: Tensor, dim: int) -> Tensor:
    wide = widened(name, input)
    return wide - amax(wide.detach(), dim, True)


def cumsum(input: Tensor, dim: int, *, dtype: DType | None = None) -> Tensor:
    """Each pass doubles the length of the runs that have been added up."""
    dtype = dtype or (input.dtype if input.is_floating_point() else dtypes.int64)
    sums = input.to(dtypes.widened(dtype)).clone()
    for level in range((input.size(dim) - 1).bit_length() if input.numel() > 1 else 0):
        sums = sums + pad(sums, dim, 2**level, -(2**level))
    return sums.to(dtype)


def sum_to_size(input: Tensor, *size: Any) -> Tensor:
    """Undo a broadcast from `size`."""
    shape = sizes(size)
    if shape == input.shape:
        return input
    padded = (1,) * (input.ndim - len(shape)) + shape
    dims = [d for d, length in enumerate(padded) if length == 1]
    return total(input, dims).reshape(shape)._owning()


def _extreme(op: Op, input: Tensor, dim: Dims, keepdim: bool) -> Tensor:
    dims = dimensions(input, dim)
    if any(input.shape[d] == 0 for d in dims):
        raise RuntimeError(f"{op}: there is no element to pick along dimensions {dims} of shape {input.shape}")
    return input.apply(op, dims=dims, keepdim=keepdim)


def amax(input: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    return _extreme(reductions.amax, input, dim, keepdim)


def amin(input: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    return _extreme(reductions.amin, input, dim, keepdim)


def any_true(input: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    return input.bool().apply(reductions.amax, dims=dimensions(input, dim), keepdim=keepdim)


def all_true(input: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    return input.bool().apply(reductions.amin, dims=dimensions(input, dim), keepdim=keepdim)
