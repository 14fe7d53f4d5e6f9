"""Integer expressions over loop axes that simplify themselves from the axes' ranges.

Every reshape, window, padding and memory layout is such an expression. They compose by substitution, so
a chain of views costs one address computation, and a bounds check that cannot fail disappears.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property, lru_cache
from typing import NamedTuple

_remembered = lru_cache(16384)
"""The points of a tile, and the layers of a network, ask the same questions again and again."""

PICKED = "picked"
"""The name of an axis that no loop runs over: its value is read from a tensor of indices."""


class Axis(NamedTuple):
    """A loop variable in range(size)."""

    name: str
    size: int

    def __str__(self) -> str:
        return self.name


class Division(NamedTuple):
    """The quotient or remainder of a non-negative index, so that truncating division computes it."""

    of: Index
    by: int
    remainder: bool

    def __str__(self) -> str:
        return f"(({self.of}) {'%' if self.remainder else '/'} {self.by})"


type Atom = Axis | Division


class Index:
    """A constant plus multiples of atoms. It prints as a C expression."""

    def __init__(self, terms: Mapping[Atom, int], constant: int = 0) -> None:
        self.terms = {atom: factor for atom, factor in terms.items() if factor}
        self.constant = self.low = self.high = constant
        self.axes: frozenset[Axis] = frozenset()
        self.divisions: tuple[Division, ...] = ()
        for atom, factor in self.terms.items():
            if isinstance(atom, Axis):
                low, high = 0, atom.size - 1
                self.axes |= {atom}
            else:
                low, high = (0, atom.by - 1) if atom.remainder else (atom.of.low // atom.by, atom.of.high // atom.by)
                self.axes |= atom.of.axes
                self.divisions += (atom, *atom.of.divisions)
            self.low += factor * (low if factor > 0 else high)
            self.high += factor * (high if factor > 0 else low)
        self._hash = hash((frozenset(self.terms.items()), constant))

    @staticmethod
    @_remembered
    def of(value: Index | Axis | int) -> Index:
        if isinstance(value, Axis):
            return Index({value: 1} if value.size > 1 else {})
        return value if isinstance(value, Index) else Index({}, value)

    def stride(self, axis: Axis) -> int | None:
        """How much the value grows with each step of `axis`, or None if that varies."""
        if any(axis in division.of.axes for division in self.divisions):
            return None
        return self.terms.get(axis, 0)

    def substitute(self, values: Mapping[Axis, Index]) -> Index:
        used = tuple([(axis, values[axis]) for axis in self.axes if axis in values])
        return self._substitute(used) if used else self

    @_remembered
    def _substitute(self, used: tuple[tuple[Axis, Index], ...]) -> Index:
        values, parts = dict(used), []
        for atom, factor in self.terms.items():
            if isinstance(atom, Axis):
                parts.append((values[atom] if atom in values else Index.of(atom), factor))
            else:
                inner = atom.of.substitute(values)
                parts.append((inner % atom.by if atom.remainder else inner // atom.by, factor))
        return combine(parts, self.constant)

    def __add__(self, other: Index | int) -> Index:
        return _weighted_sum([(self, 1), (Index.of(other), 1)])

    def __sub__(self, other: Index | int) -> Index:
        return _weighted_sum([(self, 1), (Index.of(other), -1)])

    def __mul__(self, factor: int) -> Index:
        return _weighted_sum([(self, factor)])

    def __floordiv__(self, by: int) -> Index:
        return self._divide(by)[0]

    def __mod__(self, by: int) -> Index:
        return self._divide(by)[1]

    @_remembered
    def _divide(self, by: int) -> tuple[Index, Index]:
        whole, rest = self._split(by)
        if rest.high < by:
            return whole, rest
        # (8a + b) // 16 is a // 2 when b < 8: this is what keeps vector lanes contiguous.
        for common in sorted({math.gcd(by, factor) for factor in rest.terms.values()} - {1}, reverse=True):
            coarse, fine = rest._split(common)
            if fine.high < common:
                quotient, remainder = coarse._divide(by // common)
                return whole + quotient, remainder * common + fine
        quotient, remainder = (Index({Division(rest, by, kind): 1}) for kind in (False, True))
        atom = next(iter(rest.terms))
        if isinstance(atom, Division) and rest == Index({atom: 1}):
            if not atom.remainder:
                quotient = atom.of // (atom.by * by)
            elif atom.by % by == 0:
                quotient, remainder = atom.of // by % (atom.by // by), atom.of % by
        return whole + quotient, remainder

    def _split(self, by: int) -> tuple[Index, Index]:
        """Return (whole, rest) with self == whole * by + rest, and the least value of rest in range(by)."""
        rest = Index({atom: factor for atom, factor in self.terms.items() if factor % by}, self.constant)
        carry = rest.low // by
        whole = Index({atom: factor // by for atom, factor in self.terms.items() if not factor % by}, carry)
        return whole, Index(rest.terms, rest.constant - carry * by)

    @cached_property
    def _text(self) -> str:
        terms = sorted(str(atom) if factor == 1 else f"{atom}*{factor}" for atom, factor in self.terms.items())
        return " + ".join([*terms, str(self.constant)] if self.constant or not terms else terms)

    def __repr__(self) -> str:
        return self._text

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Index) and (self.constant, self.terms) == (other.constant, other.terms)


type Position = tuple[Index, ...]
"""One index for each dimension of an array."""


class Guard(NamedTuple):
    """The condition 0 <= value < size."""

    value: Index
    size: int

    @property
    def always(self) -> bool:
        return self.value.low >= 0 and self.value.high < self.size

    @property
    def never(self) -> bool:
        return self.value.high < 0 or self.value.low >= self.size

    def substitute(self, values: Mapping[Axis, Index]) -> Guard:
        return Guard(self.value.substitute(values), self.size)

    def __str__(self) -> str:
        return f"0 <= {self.value} < {self.size}"


def bounds(at: Position, shape: Sequence[int]) -> tuple[Guard, ...]:
    """The checks that keep `at` inside `shape`, less those that cannot fail."""
    return tuple(guard for guard in map(Guard, at, shape) if not guard.always)


def picked_axis(at: Position) -> Axis | None:
    return next((axis for index in at for axis in index.axes if axis.name == PICKED), None)


def with_item[T](items: tuple[T, ...], dim: int, item: T) -> tuple[T, ...]:
    """A shape or position with one dimension replaced."""
    return (*items[:dim], item, *items[dim + 1 :])


def make_axes(prefix: str, sizes: Sequence[int]) -> tuple[Axis, ...]:
    return tuple(Axis(f"{prefix}{number}", size) for number, size in enumerate(sizes))


def position(axes: Iterable[Axis]) -> Position:
    return tuple(map(Index.of, axes))


def row_major(shape: Sequence[int]) -> tuple[int, ...]:
    """The strides of a dense array, in elements."""
    return tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape)))


def unravel(flat: Index, shape: Sequence[int]) -> Position:
    return tuple(flat // stride % size for stride, size in zip(row_major(shape), shape, strict=True))


def combine(parts: Iterable[tuple[Index, int]], constant: int = 0) -> Index:
    """Return a weighted sum, in which the pieces of an unravelled index grow together again."""
    total = _weighted_sum(parts, constant)
    if not total.divisions:
        return total
    pieces = []
    for atom, factor in total.terms.items():
        if isinstance(atom, Division) and atom.remainder:
            pieces += [(atom.of, factor), (atom.of // atom.by, -factor * atom.by)]
        else:
            pieces.append((Index({atom: 1}), factor))
    rejoined = _weighted_sum(pieces, total.constant)
    return rejoined if len(rejoined.divisions) < len(total.divisions) else total


def _weighted_sum(parts: Iterable[tuple[Index, int]], constant: int = 0) -> Index:
    terms: dict[Atom, int] = {}
    for index, weight in parts:
        constant += index.constant * weight
        for atom, factor in index.terms.items():
            terms[atom] = terms.get(atom, 0) + factor * weight
    return Index(terms, constant)
