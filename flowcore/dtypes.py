"""Element types are NumPy's, under PyTorch's names and with PyTorch's promotion."""

from collections.abc import Iterable
from functools import cache, reduce
from typing import Any

import numpy as np

type DType = np.dtype[Any]
type Number = bool | int | float
type Shape = tuple[int, ...]

bool_: DType = np.dtype("bool")
uint8: DType = np.dtype("uint8")
int8: DType = np.dtype("int8")
int16: DType = np.dtype("int16")
int32: DType = np.dtype("int32")
int64: DType = np.dtype("int64")
float16: DType = np.dtype("float16")
float32: DType = np.dtype("float32")
float64: DType = np.dtype("float64")

COMPUTED = (bool_, uint8, int8, int16, int32, int64, float32, float64)
"""The rest are the halves, float16 and bfloat16, which are only stored: kernels compute them in float32."""
OF_NUMBER: dict[type, DType] = {bool: bool_, int: int64, float: float32}
_NAMES = (*map(str, COMPUTED), "float16", "bfloat16")
_CATEGORY = {"b": 0, "u": 1, "i": 1, "f": 2}


def __getattr__(name: str) -> DType:
    """`bfloat16` is made on first use: ml_dtypes takes longer to import than all the rest."""
    if name != "bfloat16":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    import ml_dtypes

    return checked(ml_dtypes.bfloat16)


@cache
def is_supported(dtype: DType) -> bool:
    return str(dtype) in _NAMES


def checked(dtype: Any) -> DType:
    """Return `dtype` as one of ours."""
    if type(dtype).__module__ == "torch":
        raise TypeError(f"{dtype!r} is PyTorch's: use flowcore's {type(dtype).__name__} of the same name")
    result: DType = np.dtype(dtype)
    if not is_supported(result):
        raise TypeError(f"a tensor cannot hold {result}: convert the data to one of {', '.join(_NAMES)}")
    return result


def kind(dtype: DType) -> str:
    """One of "b", "u", "i" and "f". NumPy's own `kind` does not know that bfloat16 is a float."""
    return "f" if dtype.kind == "V" else dtype.kind


def is_float(dtype: DType) -> bool:
    return kind(dtype) == "f"


def is_half(dtype: DType) -> bool:
    return dtype.itemsize == 2 and is_float(dtype)


def widened(dtype: DType) -> DType:
    """The dtype in which arithmetic on `dtype` is done."""
    return float32 if is_half(dtype) else dtype


@cache
def promote(a: DType, b: DType) -> DType:
    """Floats beat integers and integers beat bool, whatever their width."""
    if a != b and _CATEGORY[kind(a)] == _CATEGORY[kind(b)]:
        return np.promote_types(widened(a), widened(b))
    return a if outranks(a, b) else b


def outranks(a: DType, b: DType) -> bool:
    return _CATEGORY[kind(a)] > _CATEGORY[kind(b)]


def result_type(*tiers: Iterable[DType]) -> DType:
    """Promote within each tier. A later tier counts only if it is of a higher category.

    The tiers are tensors with dimensions, 0-d tensors and Python numbers: float32 times 0.5 stays float32.
    """
    winners = [reduce(promote, dtypes) for tier in tiers if (dtypes := list(tier))]
    return reduce(lambda best, weaker: weaker if outranks(weaker, best) else best, winners)


def lowest(dtype: DType) -> Number:
    return {"b": False, "f": -np.inf}[kind(dtype)] if kind(dtype) in "bf" else int(np.iinfo(dtype).min)


def highest(dtype: DType) -> Number:
    return {"b": True, "f": np.inf}[kind(dtype)] if kind(dtype) in "bf" else int(np.iinfo(dtype).max)
