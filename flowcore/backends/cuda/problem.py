"""A product as a library sees it: two operands and a result in plain layouts, with nothing fused to it."""

from collections.abc import Callable, Iterator
from typing import NamedTuple, Protocol

from flowcore.backends.cuda.driver import Stream
from flowcore.compiler.kernel import Layout
from flowcore.dtypes import DType
from flowcore.ops.products import Conv
from flowcore.ops.record import Op


class Problem(NamedTuple):
    op: Op
    conv: Conv | None
    dtype: DType
    layouts: tuple[Layout, ...]
    """Of the operands and the result. Those of a matrix product are (batch, m, k), (batch, n, k), (batch, m, n)."""
    tf32: bool
    deterministic: bool
    timed: bool


class Routine(NamedTuple):
    """One of a library's ways to compute a problem."""

    name: str
    workspace: int
    run: Callable[[int, int, int, int, Stream], None]
    """Takes the addresses of the operands, the result and the workspace, all multiples of 16."""


class Library(Protocol):
    """Made and used with its GPU's driver entered."""

    version: str

    def routines(self, problem: Problem) -> Iterator[Routine]:
        """The most promising first."""
