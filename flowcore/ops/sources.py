"""Ops with no operands. In a kernel they are formulas of the position, and take no memory."""

import numpy as np

from flowcore.dtypes import int32, int64
from flowcore.ops.record import Access, Family, Op
from flowcore.symbolic.scalar import Scalar, constant

full = Op(
    "full",
    Family.SOURCE,
    shape=lambda shape, value, dtype: shape,
    numpy=lambda shape, value, dtype: np.full(shape, value, dtype),
    access=lambda at, **attrs: Access(()),
    formula=lambda at, shape, value, dtype: constant(value, dtype),
    dtype=lambda shape, value, dtype: dtype,
)

iota = Op(
    "iota",
    Family.SOURCE,
    shape=lambda size, dtype: (size,),
    numpy=lambda size, dtype: np.arange(size).astype(dtype),
    access=lambda at, **attrs: Access(()),
    formula=lambda at, size, dtype: Scalar("index", int32 if size < 2**31 else int64, (), at[0]).cast(dtype),
    dtype=lambda size, dtype: dtype,
)
