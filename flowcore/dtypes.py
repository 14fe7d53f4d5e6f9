"""Element types are NumPy's, under PyTorch's names and with PyTorch's promotion."""

from collections.abc import Iterable
from functools import cache, reduce
from typing import Any, TypeAlias

import numpy as np

DType: TypeAlias = np.dtype[Any]
Number: TypeAlias = bool | int | float
Shape: TypeAlias = tuple[int, ...]

bool_: DType = np.dtype("bool")
uint8: DType = np.dtype("uint8")
int8: DType = np.dtype("int8")
int16: DType = np.dtype("int16")
int32: DType = np.dtype("int32")
int64: DType = np.dtype("int64")
float32: DType = np.dtype("float32")
float64: DType = np.dtype("float64")

SUPPORTED = (bool_, uint8, int8, int16, int32, int64, float32, float64)
OF_NUMBER: dict[type, DType] = {bool: bool_, int: int64, float: float32}
_SUPPORTED_SET = frozenset(SUPPORTED)
_CATEGORY = {"b": 0, "u": 1, "i": 1, "f": 2}


def checked(dtype: Any) -> DType:
    """Return `dtype` as one of ours."""
    result: DType = np.dtype(dtype)
    if result not in _SUPPORTED_SET:
        names = ", ".join(map(str, SUPPORTED))
        raise TypeError(f"a tensor cannot hold {result}: convert the data to one of {names}")
    return result


@cache
def promote(a: DType, b: DType) -> DType:
    """Floats beat integers and integers beat bool, whatever their width."""
    if _CATEGORY[a.kind] == _CATEGORY[b.kind]:
        return np.promote_types(a, b)
    return a if outranks(a, b) else b


def outranks(a: DType, b: DType) -> bool:
    return _CATEGORY[a.kind] > _CATEGORY[b.kind]


def result_type(*tiers: Iterable[DType]) -> DType:
    """Promote within each tier. A later tier counts only if it is of a higher category.

    The tiers are tensors with dimensions, 0-d tensors and Python numbers: float32 times 0.5 stays float32.
    """
    winners = [reduce(promote, dtypes) for tier in tiers if (dtypes := list(tier))]
    return reduce(lambda best, weaker: weaker if outranks(weaker, best) else best, winners)


def lowest(dtype: DType) -> Number:
    return {"b": False, "f": -np.inf}[dtype.kind] if dtype.kind in "bf" else int(np.iinfo(dtype).min)


def highest(dtype: DType) -> Number:
    return {"b": True, "f": np.inf}[dtype.kind] if dtype.kind in "bf" else int(np.iinfo(dtype).max)
