"""Ops that fold some dimensions away. `dims` is sorted, and the dtype stays as it is."""

from collections.abc import Callable
from typing import Any

import numpy as np

from flowcore import dtypes
from flowcore.dtypes import Shape
from flowcore.ops import pointwise
from flowcore.ops.record import Access, Family, Op
from flowcore.symbolic.index import Index, Position, make_axes


def reduced_shape(x: Shape, dims: Shape, keepdim: bool) -> Shape:
    return tuple(1 if dim in dims else size for dim, size in enumerate(x) if keepdim or dim not in dims)


def _access(at: Position, x: Shape, dims: Shape, keepdim: bool) -> Access:
    axes = make_axes("r", [x[dim] for dim in dims])
    kept = iter(index for dim, index in enumerate(at) if not (keepdim and dim in dims))
    source = tuple(Index.of(axes[dims.index(dim)]) if dim in dims else next(kept) for dim in range(len(x)))
    return Access((source,), axes)


def _reduction(name: str, of: Op, identity: Callable[..., Any], gradient: Callable[..., Any]) -> Op:
    def numpy(x: Any, dims: Shape, keepdim: bool) -> Any:
        assert isinstance(of.numpy, np.ufunc)
        # NumPy adds pairwise only along a contiguous dimension. Along others a float32 total soon stops growing.
        wide = dtypes.float64 if of is pointwise.add and dtypes.is_float(x.dtype) else dtypes.widened(x.dtype)
        return of.numpy.reduce(x, dims, wide, keepdims=keepdim, initial=identity(x.dtype)).astype(x.dtype, copy=False)

    return Op(
        name,
        Family.REDUCE,
        reduced_shape,
        numpy,
        _access,
        of.formula,
        (gradient,),
        identity=lambda dtype, **attrs: identity(dtype),
    )


def _spread(g: Any, y: Any, x: Any, dims: Shape, keepdim: bool) -> Any:
    return g.reshape(reduced_shape(x.shape, dims, True)).expand(x.shape)


def _share_among_ties(g: Any, y: Any, x: Any, dims: Shape, keepdim: bool) -> Any:
    kept = reduced_shape(x.shape, dims, True)
    chosen = (x == y.reshape(kept)).to(x.dtype)
    return chosen * (g.reshape(kept) / chosen.sum(dims, keepdim=True))


def _product_of_others(g: Any, y: Any, x: Any, dims: Shape, keepdim: bool) -> Any:
    factors, is_zero = x.masked_fill(x == 0, 1), x == 0
    others = factors.apply(prod, dims=dims, keepdim=True) / factors
    return _spread(g, y, x, dims, keepdim) * others.where(is_zero.sum(dims, keepdim=True) == is_zero, 0)


prod: Op = _reduction("prod", pointwise.mul, lambda dtype: 1, _product_of_others)
sum_ = _reduction("sum", pointwise.add, lambda dtype: 0, _spread)
amax = _reduction("amax", pointwise.maximum, dtypes.lowest, _share_among_ties)
amin = _reduction("amin", pointwise.minimum, dtypes.highest, _share_among_ties)
