"""Formulas for one element, in the few instructions that every back end implements."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from flowcore.dtypes import DType, Number, bool_, float32, is_half
from flowcore.ordering import reachable


def _binary(instruction: str, dtype: DType | None = None) -> Callable[[Scalar, Scalar | Number], Scalar]:
    def build(a: Scalar, b: Scalar | Number) -> Scalar:
        return Scalar(instruction, a.dtype if dtype is None else dtype, (a, a.like(b)))

    return build


@dataclass(frozen=True, eq=False, repr=False)
class Scalar:
    """An instruction and its arguments.

    The leaves keep their meaning in `detail`: "constant" a number, "index" an Index, "inside" a Guard and
    "load" an element of a buffer. The leaf "total" is the accumulator of the kernel's fold. A "pick" is a
    load whose argument is the value of the element's axis named PICKED.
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
        if is_half(self.dtype) or is_half(dtype):
            return self._cast_half(dtype)
        return self.eq(0) ^ True if dtype == bool_ else Scalar("cast", dtype, (self,))

    def _cast_half(self, dtype: DType) -> Scalar:
        """A back end meets a half only in a load, a store, or a cast to or from float32."""
        if float32 not in (self.dtype, dtype):
            return self.cast(float32).cast(dtype)
        if self.instruction == "constant" and dtype == float32:
            return constant(self.detail, dtype)
        if self.instruction == "cast" and is_half(dtype) and self.arguments[0].dtype == dtype:
            return self.arguments[0]
        return Scalar("cast", dtype, (self,))

    def like(self, value: Scalar | Number) -> Scalar:
        return value if isinstance(value, Scalar) else constant(value, self.dtype)


def constant(value: Number, dtype: DType) -> Scalar:
    return Scalar("constant", dtype, detail=np.array(value, dtype).item())


def select(condition: Scalar, if_true: Scalar | Number, if_false: Scalar) -> Scalar:
    return Scalar("select", if_false.dtype, (condition, if_false.like(if_true), if_false))


def walk(roots: Iterable[Scalar]) -> list[Scalar]:
    """Return every part of the formulas once, each after its arguments."""
    return reachable(roots, lambda scalar: scalar.arguments)
