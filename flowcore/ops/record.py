"""A primitive is one record: its shape rule, NumPy function, gradients, index map and scalar formula."""

from __future__ import annotations

import enum
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from flowcore.dtypes import DType, Number, Shape
from flowcore.symbolic.index import Axis, Guard, Position
from flowcore.symbolic.scalar import Scalar

if TYPE_CHECKING:
    from flowcore.tensors.tensor import Tensor


class Family(enum.Enum):
    SOURCE = enum.auto()
    """Has no operands: `formula(at, **attrs)` gives the element at a position."""
    VIEW = enum.auto()
    """Each element is one element of the operand."""
    POINTWISE = enum.auto()
    """`formula(*elements, **attrs)` combines one element of each operand."""
    REDUCE = enum.auto()
    """`formula(total, element)` folds elements of the operand, starting from `identity`."""
    CONTRACTION = enum.auto()
    """Sums products of the elements of two operands."""
    GATHER = enum.auto()
    """Each element is the one of the first operand that the second picks."""
    SCATTER = enum.auto()
    """A copy of the first operand, in which `formula(old, element)` replaces each element that the second picks."""


class Access(NamedTuple):
    """Where the operands are read for one element of the result.

    A fold runs over `axes`, and leaves out the terms that fail a guard or lie outside an operand.
    """

    positions: tuple[Position, ...]
    axes: tuple[Axis, ...] = ()
    guards: tuple[Guard, ...] = ()


def _last_operand(*dtypes: DType, **attrs: Any) -> DType:
    return dtypes[-1]


def _zero(dtype: DType, **attrs: Any) -> Number:
    return 0


@dataclass(frozen=True, eq=False, repr=False)
class Op:
    """Every function here also takes the op's attributes, by keyword."""

    name: str
    family: Family
    shape: Callable[..., Shape]
    """(*operand shapes). Refuses operands that do not fit."""
    numpy: Callable[..., Any]
    """(*arrays). Eager mode runs it for small things, and tests hold the kernels to it."""
    access: Callable[..., Access]
    """(position in the result, *operand shapes)."""
    formula: Callable[..., Scalar] = lambda element, **attrs: element
    gradients: tuple[Callable[..., Tensor] | None, ...] = ()
    """For each operand, (cotangent, result, *operands). The backward pass undoes any broadcasting."""
    dtype: Callable[..., DType] = _last_operand
    identity: Callable[..., Number] = _zero
    slow_in_numpy: bool = False
    """Whether eager mode runs a kernel for it, even on the CPU."""

    def __repr__(self) -> str:
        return self.name
