"""Every sample has a random stream of its own, so it draws the same numbers alone as in any batch.

A draw is a hash (SplitMix64) of the seed, the epoch, the sample's position in the epoch, its index, and how many
draws it has made. Nothing is hashed until something draws.
"""

import threading
from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from flowdata.seeding import Place, draw_seed, mix

Words = NDArray[np.uint64]

_STEP = 0x9E3779B97F4A7C15
_MASK = 2**64 - 1
_FEW = 32  # Up to this many numbers of one sample, Python's integers are as quick as NumPy's calls.
_TABLED = 128
_scope: ContextVar["Scope | None"] = ContextVar("draws", default=None)


class _Streams:
    """How far some samples have drawn. `start` gives their first states, and is called when they are first needed."""

    def __init__(self, count: int, start: Callable[[], Words]) -> None:
        self.used, self._start = np.zeros(count, np.uint64), start
        self._lock = threading.Lock()  # Threads may share out a batch.
        self._first: Words | None = None
        self._table = np.empty((count, 0))

    def words(self, rows: Any, columns: int) -> Words:
        with self._lock:
            states = self._started()[rows] + self.used[rows] * _STEP
            self.used[rows] += columns
        return _following(states, columns)

    def uniform_of_one(self, row: int, columns: int) -> NDArray[np.float64]:
        """The samples of a batch draw alike, so the first to need some numbers makes them for all."""
        with self._lock:
            first, used = self._started(), self.used.item(row)
            self.used[row] = end = used + columns
            if end > self._table.shape[1] and len(first) > 1 and end <= _TABLED:
                self._table = _uniform(_following(first, 2 * end))
            if end <= self._table.shape[1]:
                return self._table[row : row + 1, used:end].copy()
        steps = range(used + 1, end + 1)
        return np.array([[(_scramble_one(first.item(row) + step * _STEP) >> 11) * 2.0**-53 for step in steps]])

    def _started(self) -> Words:
        if self._first is None:
            self._first = self._start()
        return self._first


class Draws:
    """The streams of some samples: all of `streams`, one of them, or those at an array of rows."""

    __slots__ = ("_rows", "_streams")

    def __init__(self, streams: _Streams, rows: int | NDArray[np.intp] | None = None) -> None:
        self._streams, self._rows = streams, 0 if rows is None and len(streams.used) == 1 else rows

    def __len__(self) -> int:
        return 1 if isinstance(self._rows, int) else len(self._streams.used if self._rows is None else self._rows)

    def uniform(self, columns: int) -> NDArray[np.float64]:
        """Return each sample's next `columns` numbers in [0, 1), as one row."""
        if isinstance(self._rows, int) and columns <= _FEW:
            return self._streams.uniform_of_one(self._rows, columns)
        return _uniform(self._next_words(columns))

    def select(self, rows: Any) -> "Draws":
        """Return the samples at `rows`, an index array or a slice. What they draw there is used up here too."""
        return Draws(self._streams, self._listed()[rows])

    def active(self) -> "Scope":
        """Return a context in which `current` gives these draws, in this thread."""
        return Scope(lambda: self)

    def _one(self, row: int) -> "Draws":
        return Draws(self._streams, row if self._rows is None else self._listed().item(row))

    def _listed(self) -> NDArray[np.intp]:
        return np.arange(len(self)) if self._rows is None else np.atleast_1d(self._rows)

    def _next_words(self, columns: int) -> Words:
        return self._streams.words(slice(None) if self._rows is None else self._listed(), columns)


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
        return Draws(_Streams(count, lambda: _spread(draw_seed(), 0, count)))
    if scope.draws is None:
        scope.draws = scope.make()
    draws = scope.draws if scope.row is None else scope.draws._one(scope.row)
    if len(draws) == count:
        return draws
    return Draws(_Streams(count, lambda: _spread(int(draws._next_words(1).sum()), 0, count)))


def bookmark() -> Callable[[], None]:
    """Return a function that takes back what this thread's samples draw from here on."""
    if (scope := _scope.get()) is None:
        return lambda: None
    if scope.draws is None:
        scope.draws = scope.make()
    streams = scope.draws._streams
    streams._started()  # Starting may draw from something else, which is bookmarked too.
    return partial(np.copyto, streams.used, streams.used.copy())


def draws_at(place: Place, count: int, purpose: str, indices: Callable[[], Any]) -> Draws:
    """Return the draws of `count` samples from `place` on. `indices` gives an int64 for each, or one for all."""

    def start() -> Words:
        by_position = _spread(mix(place.seed, place.epoch, purpose), place.position, count)
        return _scramble(by_position ^ np.asarray(indices(), np.int64).view(np.uint64))

    return Draws(_Streams(count, start))


def _spread(seed: int, first: int, count: int) -> Words:
    if count == 1:
        return np.array([_scramble_one(seed + (first + 1) * _STEP)], np.uint64)
    return _scramble(np.arange(first + 1, first + count + 1, dtype=np.uint64) * _STEP + seed)


def _following(states: Words, count: int) -> Words:
    return _scramble(states[:, None] + np.arange(1, count + 1, dtype=np.uint64) * _STEP)


def _uniform(words: Words) -> NDArray[np.float64]:
    return (words >> 11) * 2.0**-53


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
