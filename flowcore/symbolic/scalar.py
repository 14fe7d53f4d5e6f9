"""Formulas for one element, in the few instructions that every back end implements."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from flowcore.dtypes import DType, Number, bool_
from flowcore.ordering import reachable


def _binary(instruction: str, dtype: DType | None = None) -> Callable[[Scalar, Scalar | Number], Scalar]:
    def build(a: Scalar, b: Scalar | Number) -> Scalar:
        return Scalar(instruction, a.dtype if dtype is None else dtype, (a, a.like(b)))

    return build


@dataclass(frozen=True, eq=False, repr=False)
class Scalar:
    """An instruction and its arguments.

    The leaves keep their meaning in `detail`: "constant" a number, "index" an Index, "inside" a Guard and
    "load" an element of a buffer. The leaf "total" is the accumulator of the kernel's fold.
    """

    instruction: str
    dtype: DType
    arguments: tuple[Scalar, ...] = ()
    detail: Any = None

    __add__ = _binary("add")
    __sub__ = _binary("sub")
    __mul__ = _binary("mul")
    __truediv__ = _binary("div")
    __and__ = _binary("and")
    __or__ = _binary("or")
    __xor__ = _binary("xor")
    __rshift__ = _binary("shift")
    __lt__ = _binary("lt", bool_)
    __le__ = _binary("le", bool_)
    eq = _binary("eq", bool_)

    def is_nan(self) -> Scalar:
        return self.eq(self) ^ True

    def call(self, instruction: str, *others: Scalar | Number) -> Scalar:
        return Scalar(instruction, self.dtype, (self, *map(self.like, others)))

    def cast(self, dtype: DType) -> Scalar:
        if dtype == self.dtype:
            return self
        return self.eq(0) ^ True if dtype == bool_ else Scalar("cast", dtype, (self,))

    def like(self, value: Scalar | Number) -> Scalar:
        return value if isinstance(value, Scalar) else constant(value, self.dtype)


def constant(value: Number, dtype: DType) -> Scalar:
    return Scalar("constant", dtype, detail=dtype.type(value).item())


def select(condition: Scalar, if_true: Scalar | Number, if_false: Scalar) -> Scalar:
    return Scalar("select", if_false.dtype, (condition, if_false.like(if_true), if_false))


def walk(roots: Iterable[Scalar]) -> list[Scalar]:
    """Return every part of the formulas once, each after its arguments."""
    return reachable(roots, lambda scalar: scalar.arguments)
