"""Collation turns a list of samples into one sample of arrays, field by field."""

import operator
import sys
from collections.abc import Callable, Mapping, Sequence
from time import perf_counter
from typing import Any

import numpy as np

from flowdata.arrays import fields, in_one_library, library_of, map_leaves, numpy_view, rebuild, wrapper_of

Allocator = Callable[[tuple[int, ...], np.dtype[Any]], np.ndarray]
"""Has the signature of `np.empty`. A worker's allocator hands out shared memory."""

_NUMBERS = int, float, np.ndarray, np.generic, complex
LARGE_BYTES = 1 << 15  # An array of this size is worth some Python to save a copy.


def default_collate(batch: Sequence[Any]) -> Any:
    """Stack each field of the samples along a new first axis.

    Numbers and arrays become NumPy arrays, or tensors if any field holds torch's or flowcore's. Strings stay
    a sequence. Named tuples, mappings and dataclasses keep their type; other sequences become lists.
    """
    return Collator(len(batch), np.empty).collate(batch)


def is_large(sample: Any) -> bool:
    """Say whether `Collator.place` would move any part of `sample`."""
    found: list[bool] = []
    map_leaves(lambda leaf: found.append(_large_view(leaf) is not None), sample)
    return any(found)


class Collator:
    """Builds one batch of up to `size` samples."""

    def __init__(self, size: int, empty: Allocator) -> None:
        self.size, self.empty = size, empty
        self.placing_seconds = 0.0
        self._placed: list[tuple[np.ndarray, list[Any]]] = []  # Each large field's batch, and its rows so far.
        self._library: Any = None
        self._gave_numpy = False

    def place(self, sample: Any) -> Any:
        """Return an equal sample whose large arrays are already rows of the batch.

        Copying a sample as soon as it is read finds it in the cache, and frees its memory for the next one.
        """
        start, field = perf_counter(), -1

        def move(leaf: Any) -> Any:
            nonlocal field
            if (values := _large_view(leaf)) is None:
                return leaf
            field += 1
            if field == len(self._placed):
                self._placed.append((self.empty((self.size, *values.shape), values.dtype), []))
            batch, rows = self._placed[field]
            if values.shape != batch.shape[1:] or values.dtype != batch.dtype:
                return leaf
            row = batch[len(rows)]
            row[...] = values
            rows.append(row if values is leaf else wrapper_of(library_of(leaf))(row))
            return rows[-1]

        sample = map_leaves(move, sample)
        self.placing_seconds += perf_counter() - start
        return sample

    def collate(self, samples: Sequence[Any]) -> Any:
        if len(samples) == 0:
            raise ValueError("default_collate: expected at least one sample, got none")
        if not self._placed and (batch := _tensors_and_ints(samples)):
            return batch
        batch = self._field(samples, "sample")
        return in_one_library(batch) if self._library and self._gave_numpy else batch

    def _field(self, column: Sequence[Any], path: str) -> Any:
        first = column[0]
        if type(first) in (tuple, list):
            try:
                columns = [*zip(*column, strict=True)]
            except (TypeError, ValueError):
                pass  # The general case below says which row is wrong.
            else:
                return [self._field(each, f"{path}[{i}]") for i, each in enumerate(columns)]
        elif isinstance(first, (str, bytes)):
            return column
        elif type(first) is np.ndarray and len(set(map(type, column))) > 1:
            # A transform that is applied at random may leave some samples arrays, and make the others tensors.
            library = next(filter(None, map(library_of, column)), None)
            self._library = library or self._library
            return self._arrays(column, library, path)
        elif isinstance(first, _NUMBERS):
            return self._arrays(column, None, path)
        elif library := library_of(first):
            self._library = library
            return self._arrays(column, library, path)

        if (children := fields(first)) is None:
            if hasattr(first, "__array__"):
                return self._arrays([np.asarray(value) for value in column], None, path)
            raise TypeError(
                f"default_collate: expected arrays, numbers, strings or containers of them, but {path} has type "
                f"{type(first).__name__}. Convert it (with ToTensor, for an image) or pass a collate_fn."
            )
        rows: list[Any] = [row if type(row) is dict else fields(row) for row in column]
        keys = children.keys()
        for i, row in enumerate(rows):
            if row is None or row.keys() != keys:
                raise _mismatch(column, path, i)
        sequence = isinstance(first, Sequence)
        stacked = {}
        for key in keys:
            name = f"{path}[{key!r}]" if sequence or isinstance(first, Mapping) else f"{path}.{key}"
            values = [row[key] for row in rows]
            stacked[key] = self._field(tuple(values) if sequence else values, name)
        return list(stacked.values()) if sequence and not hasattr(first, "_fields") else rebuild(first, stacked)

    def _arrays(self, column: Sequence[Any], library: Any, path: str) -> Any:
        for batch, rows in self._placed:
            if len(rows) == len(column) and all(map(operator.is_, rows, column)):
                stacked = batch[: len(rows)]
                break
        else:
            if library and library.__name__ == "torch":
                return _stack_torch(library, column, path)
            if library and getattr(column[0], "is_cuda", False):
                _check_shapes(column, path)
                return library.stack(column)
            stacked = _stack([np.asarray(value) for value in column] if library else column, path)
        if self._library and stacked.dtype.kind not in "OSU":
            return wrapper_of(self._library)(stacked)
        self._gave_numpy = True
        return stacked


def _tensors_and_ints(samples: Sequence[Any]) -> list[Any] | None:
    """Collate the usual torch sample, a tuple of tensors and labels, at once. Mistakes take the long way."""
    torch, first = sys.modules.get("torch"), samples[0]
    if not torch or type(first) is not tuple or {int, *map(type, first)} != {int, torch.Tensor}:
        return None
    try:
        batch = []
        for column in zip(*samples, strict=True):
            batch.append(torch.from_numpy(np.array(column)) if type(column[0]) is int else torch.stack(column))
        return batch
    except (RuntimeError, TypeError, ValueError):
        return None


def _large_view(leaf: Any) -> np.ndarray | None:
    values = leaf if type(leaf) is np.ndarray else numpy_view(leaf) if library_of(leaf) else None
    return values if values is not None and values.nbytes >= LARGE_BYTES and values.dtype.kind in "biufc" else None


def _stack(column: Sequence[Any], path: str) -> np.ndarray:
    try:
        stacked = np.array(column)
    except ValueError:
        _check_shapes(column, path)
        raise
    if stacked.dtype.kind in "OSU":
        numeric = [np.asarray(value).dtype.kind not in "OSU" for value in column]
        if numeric[0]:
            raise _mismatch(column, path, numeric.index(False))
    return stacked


def _stack_torch(torch: Any, column: Sequence[Any], path: str) -> Any:
    try:
        return torch.stack([torch.from_numpy(row.copy()) if type(row) is np.ndarray else row for row in column])
    except (RuntimeError, TypeError) as error:
        _check_shapes(column, path)
        error.add_note(f"default_collate: while stacking {path}")
        raise


def _check_shapes(column: Sequence[Any], path: str) -> None:
    shape = getattr(column[0], "shape", ())
    for i, value in enumerate(column):
        if getattr(value, "shape", ()) != shape or isinstance(value, (list, tuple)):
            raise _mismatch(column, path, i) from None


def _mismatch(column: Sequence[Any], path: str, row: int) -> RuntimeError:
    def describe(value: Any) -> str:
        if hasattr(value, "shape"):
            return f"shape {tuple(value.shape)}"
        if isinstance(value, (list, tuple)):
            return f"length {len(value)}"
        return f"keys {list(value)}" if isinstance(value, Mapping) else f"type {type(value).__name__}"

    return RuntimeError(
        f"default_collate: {path} has {describe(column[0])} in row 0 of the batch but "
        f"{describe(column[row])} in row {row}. Resize or pad the samples, or pass a collate_fn."
    )
