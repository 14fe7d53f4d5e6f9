"""Every sample has a random stream of its own, so it draws the same numbers alone as in any batch.

A draw is a hash (SplitMix64) of the seed, the epoch, the sample's position in the epoch, its index, and how many
draws it has made. Nothing is hashed until something draws.
"""

import threading
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from flowdata.seeding import Place, draw_seed, mix

Words = NDArray[np.uint64]

_STEP = 0x9E3779B97F4A7C15
_MASK = 2**64 - 1
_FEW = 24  # Up to this many numbers of one sample, Python's integers are quicker than NumPy's calls.
_scope: ContextVar["Scope | None"] = ContextVar("draws", default=None)


class Draws:
    """The streams of some samples. `start` gives their first states, and is called when they are first needed."""

    __slots__ = ("_count", "_lock", "_root", "_rows", "_start", "_states")

    def __init__(self, count: int, start: Callable[[], Words]) -> None:
        self._count, self._start, self._lock = count, start, threading.Lock()
        self._states: Words | None = None
        self._root: Draws | None = None
        self._rows: Any = slice(None)

    def __len__(self) -> int:
        return self._count

    def uniform(self, columns: int) -> NDArray[np.float64]:
        """Return each sample's next `columns` numbers in [0, 1), as one row."""
        if self._count == 1 and columns <= _FEW:
            return np.array([[(word >> 11) * 2.0**-53 for word in self._next_of_one(columns)]])
        return (self._next_words(columns) >> 11) * 2.0**-53

    def select(self, rows: Any) -> "Draws":
        """Return the samples at `rows`, an index array or a slice. What they draw there is used up here too."""
        chosen = (np.arange(self._count) if self._root is None else self._rows)[rows]
        part = Draws(len(chosen), self._start)
        part._root, part._rows = self if self._root is None else self._root, chosen
        return part

    def active(self) -> "Scope":
        """Return a context in which `current` gives these draws, in this thread."""
        return Scope(lambda: self)

    def _next_words(self, columns: int) -> Words:
        root = self if self._root is None else self._root
        with root._lock:  # Threads that share out a batch must agree on one array of states.
            states = root._started()
            steps = states[self._rows, None] + np.arange(columns + 1, dtype=np.uint64) * _STEP
            states[self._rows] = steps[:, -1]
        return _scramble(steps[:, 1:])

    def _next_of_one(self, columns: int) -> list[int]:
        root, row = (self, 0) if self._root is None else (self._root, self._rows.item())
        with root._lock:
            states = root._started()
            state = states.item(row)
            states[row] = (state + columns * _STEP) & _MASK
        return [_scramble_one(state + step * _STEP) for step in range(1, columns + 1)]

    def _started(self) -> Words:
        if self._states is None:
            self._states = self._start()
        return self._states


class Scope:
    """The samples that a thread is reading. A loop over them sets `row`, which narrows the scope to that one.

    A loader enters one for every batch, so the draws are made only when they are asked for.
    """

    draws: Draws | None = None
    row: int | None = None

    def __init__(self, make: Callable[[], Draws]) -> None:
        self.make = make

    def __enter__(self) -> Self:
        self._token = _scope.set(self)
        return self

    def __exit__(self, *error: object) -> None:
        _scope.reset(self._token)


def current(count: int) -> Draws:
    """Return the draws of the `count` samples that this thread is reading.

    If it is reading another number, the streams are new ones that follow from those samples' streams. Outside a
    loader they follow from torch's global generator if torch is imported, else from NumPy's.
    """
    if (scope := _scope.get()) is None:
        return Draws(count, lambda: _spread(draw_seed(), 0, count))
    if scope.draws is None:
        scope.draws = scope.make()
    draws = scope.draws if scope.row is None else scope.draws.select(slice(scope.row, scope.row + 1))
    if len(draws) == count:
        return draws
    return Draws(count, lambda: _spread(int(draws._next_words(1).sum()), 0, count))


def bookmark() -> Callable[[], None]:
    """Return a function that takes back what this thread's samples draw from here on."""
    if (scope := _scope.get()) is None:
        return lambda: None
    if scope.draws is None:
        scope.draws = scope.make()
    root = scope.draws if scope.draws._root is None else scope.draws._root
    saved = root._started().copy()
    return lambda: np.copyto(root._started(), saved)


def draws_at(place: Place, count: int, purpose: str, indices: Callable[[], Any]) -> Draws:
    """Return the draws of `count` samples from `place` on. `indices` gives an int64 for each, or one for all."""

    def start() -> Words:
        by_position = _spread(mix(place.seed, place.epoch, purpose), place.position, count)
        return _scramble(by_position ^ np.asarray(indices(), np.int64).view(np.uint64))

    return Draws(count, start)


def _spread(seed: int, first: int, count: int) -> Words:
    if count == 1:
        return np.array([_scramble_one(seed + (first + 1) * _STEP)], np.uint64)
    return _scramble(np.arange(first + 1, first + count + 1, dtype=np.uint64) * _STEP + seed)


def _scramble(words: Any) -> Words:
    words = (words ^ words >> 30) * 0xBF58476D1CE4E5B9
    words = (words ^ words >> 27) * 0x94D049BB133111EB
    scrambled: Words = words ^ words >> 31
    return scrambled


def _scramble_one(word: int) -> int:
    word &= _MASK
    word = (word ^ word >> 30) * 0xBF58476D1CE4E5B9 & _MASK
    word = (word ^ word >> 27) * 0x94D049BB133111EB & _MASK
    return word ^ word >> 31
