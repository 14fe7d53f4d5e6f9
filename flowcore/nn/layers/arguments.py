"""Checks and normalises what layers are given."""

import operator
from collections.abc import Sequence

from flowcore.dtypes import Shape
from flowcore.tensors.tensor import Tensor

type Pair = int | Sequence[int]


def pair(name: str, value: Pair, least: int = 1) -> Shape:
    """One size, or one each for height and width."""
    given = tuple(value) if isinstance(value, Sequence) else (value,)
    if len(given) not in (1, 2) or not all(hasattr(size, "__index__") and size >= least for size in given):
        raise ValueError(f"{name} must be one or two integers of at least {least}, got {value!r}")
    return operator.index(given[0]), operator.index(given[-1])


def overwrites(inplace: bool, input: Tensor) -> bool:
    """A module leaves a view, as from `flatten`, alone: autograd and graphs cannot follow a write through one."""
    return inplace and isinstance(input, Tensor) and input._viewed_at is None


def fraction(name: str, value: float) -> float:
    if not 0 <= value <= 1:
        raise ValueError(f"{name} must be from 0 to 1, got {value}")
    return float(value)
