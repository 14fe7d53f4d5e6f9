"""Collation turns a list of samples into one sample of arrays, field by field."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from flowdata.arrays import fields, has_numpy_view, in_one_library, library_of, rebuild

Allocator = Callable[[tuple[int, ...], np.dtype[Any]], np.ndarray]
"""Has the signature of `np.empty`. A worker's allocator hands out shared memory."""

LARGE_BYTES = 1 << 15  # An array of this size is worth a place in shared memory.


def default_collate(batch: Sequence[Any]) -> Any:
    """Stack each field of the samples along a new first axis.

    Numbers and arrays become NumPy arrays, or tensors if any field holds torch's or flowcore's. Strings stay
    a sequence. Named tuples, mappings and dataclasses keep their type; other sequences become lists.
    """
    return collate(batch, None)


def collate(samples: Sequence[Any], empty: Allocator | None) -> Any:
    """`default_collate`, with large arrays built in memory from `empty`."""
    if len(samples) == 0:
        raise ValueError("default_collate: expected at least one sample, got none")
    libraries: set[Any] = set()
    batch = _collate(samples, "sample", empty, libraries)
    return in_one_library(batch) if len(libraries) > 1 else batch


def _collate(column: Sequence[Any], path: str, empty: Allocator | None, libraries: set[Any]) -> Any:
    first = column[0]
    if isinstance(first, (str, bytes)):
        return column
    if type(first) in (tuple, list):
        if len(set(map(type, column))) == 1 and len(set(map(len, column))) == 1:
            columns = enumerate(zip(*column, strict=True))
            return [_collate(each, f"{path}[{i}]", empty, libraries) for i, each in columns]
    elif isinstance(first, (np.ndarray, int, float, complex, np.generic)):
        libraries.add(None)
        return _stack(column, path, empty)
    elif library := library_of(first):
        libraries.add(library)
        if library.__name__ == "torch":
            return _stack_torch(library, column, path, empty)
        return library.as_tensor(_stack([np.asarray(value) for value in column], path, empty))

    if (children := fields(first)) is None:
        if hasattr(first, "__array__"):
            return _collate([np.asarray(value) for value in column], path, empty, libraries)
        raise TypeError(
            f"default_collate: expected arrays, numbers, strings or containers of them, but {path} is a "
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
        stacked[key] = _collate(tuple(values) if sequence else values, name, empty, libraries)
    return list(stacked.values()) if sequence and not hasattr(first, "_fields") else rebuild(first, stacked)


def _stack(column: Sequence[Any], path: str, empty: Allocator | None) -> np.ndarray:
    first = column[0]
    if (
        empty
        and getattr(first, "nbytes", 0) * len(column) >= LARGE_BYTES
        and all(type(value) is np.ndarray and value.dtype == first.dtype for value in column)
        and not first.dtype.hasobject
    ):
        _check_shapes(column, path)
        return np.stack(column, out=empty((len(column), *first.shape), first.dtype))
    try:
        stacked = np.array(column)
    except ValueError:
        _check_shapes(column, path)
        raise
    if stacked.dtype.kind in "OSU" and np.asarray(first).dtype.kind not in "OSU":
        raise _mismatch(
            column, path, next(i for i, v in enumerate(column) if np.asarray(v).dtype.kind in "OSU")
        )
    return stacked


def _stack_torch(torch: Any, column: Sequence[Any], path: str, empty: Allocator | None) -> Any:
    first = column[0]
    if empty and has_numpy_view(first) and first.nbytes * len(column) >= LARGE_BYTES:
        # torch.stack(out=) is slow on strided tensors, and would resize a buffer that does not fit.
        alike = all(isinstance(value, torch.Tensor) and value.dtype == first.dtype for value in column)
        if alike and all(map(has_numpy_view, column)):
            return torch.from_numpy(_stack([value.numpy() for value in column], path, empty))
    try:
        return torch.stack(tuple(column))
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
