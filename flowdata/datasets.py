"""Datasets, and the ways to cut and join them.

A dataset may define `__getbatch__(indices)`, which takes a 1-D int64 array and returns exactly
`default_collate([self[i] for i in indices])`, or NotImplemented to be read sample by sample. It must not
draw from the global generators, which are not seeded for it: `flowdata.draws` has each sample's own numbers.
If it calls code that may draw from them, the dataset sets `batch_needs_seeding`, and then they are.
"""

import array
import copy
import itertools
import math
import sys
from bisect import bisect_right
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from flowdata import draws
from flowdata.arrays import (
    fields,
    in_one_library,
    is_array,
    library_of,
    map_leaves,
    rebuild,
    take,
)
from flowdata.seeding import check_seed, draw_seed
from flowdata.worker_info import this_workers_share


class Dataset[T]:
    """Samples by index. A subclass defines `__getitem__` and, for most samplers, `__len__`."""

    def __getitem__(self, index: Any) -> T:
        raise NotImplementedError(f"{type(self).__name__} must define __getitem__")

    def __add__(self, other: Any) -> "Dataset[T]":
        return ConcatDataset([self, other])


class IterableDataset[T](Dataset[T]):
    """Samples in a stream. A subclass defines `__iter__`."""

    def __iter__(self) -> Iterator[T]:
        raise NotImplementedError(f"{type(self).__name__} must define __iter__")

    def __add__(self, other: Any) -> "Dataset[T]":
        return ChainDataset([self, other])


class TensorDataset(Dataset[tuple[Any, ...]]):
    """Sample `i` is row `i` of each array or tensor."""

    def __init__(self, *tensors: Any) -> None:
        _check_equal_lengths("TensorDataset", tensors)
        self.tensors = tensors

    def __len__(self) -> int:
        return len(self.tensors[0])

    def __getitem__(self, index: Any) -> tuple[Any, ...]:
        return tuple([tensor[index] for tensor in self.tensors])

    def __getbatch__(self, indices: np.ndarray) -> Any:
        if not all(map(is_array, self.tensors)):
            return NotImplemented
        batch = [take(tensor, indices) for tensor in self.tensors]
        return batch if len(set(map(type, batch))) == 1 else in_one_library(batch)


class StackDataset(Dataset[Any]):
    """Sample `i` holds sample `i` of each dataset: in a tuple, or in a dict if they are given by name."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        if args and kwargs:
            raise ValueError("StackDataset: expected datasets all by position or all by name, got both")
        _check_equal_lengths("StackDataset", args or tuple(kwargs.values()))
        self.datasets = args or kwargs

    def __len__(self) -> int:
        return len(parts_of(self)[0])

    def __getitem__(self, index: Any) -> Any:
        return self._join(dataset[index] for dataset in parts_of(self))

    def __getitems__(self, indices: Sequence[Any]) -> list[Any]:
        if reader_of(type(self), "__getitems__") is None:
            return [self[index] for index in indices]
        columns = [read_samples(dataset, indices) for dataset in parts_of(self)]
        return [self._join(row) for row in zip(*columns, strict=True)]

    def __getbatch__(self, indices: np.ndarray) -> Any:
        batches = [read_batch(dataset, indices) for dataset in parts_of(self)]
        if any(batch is NotImplemented for batch in batches):
            return NotImplemented
        names = self.datasets
        return in_one_library(dict(zip(names, batches, strict=True)) if isinstance(names, dict) else batches)

    def _join(self, values: Iterable[Any]) -> Any:
        names = self.datasets
        return dict(zip(names, values, strict=True)) if isinstance(names, dict) else tuple(values)


class ConcatDataset[T](Dataset[T]):
    """Map-style datasets, end to end."""

    def __init__(self, datasets: Iterable[Any]) -> None:
        self.datasets = list(datasets)
        if not self.datasets:
            raise ValueError("ConcatDataset: expected at least one dataset, got none")
        if any(map(is_stream, self.datasets)):
            raise TypeError("ConcatDataset: expected map-style datasets, got an iterable one. Use ChainDataset.")
        self.cumulative_sizes = list(itertools.accumulate(map(len, self.datasets)))

    def __len__(self) -> int:
        return self.cumulative_sizes[-1]

    def __getitem__(self, index: int) -> T:
        if not -len(self) <= index < len(self):
            raise IndexError(f"ConcatDataset: index {index} is out of range for {len(self)} samples")
        index %= len(self)
        part = bisect_right(self.cumulative_sizes, index)
        sample: T = self.datasets[part][index - self.cumulative_sizes[part - 1] if part else index]
        return sample

    def __getbatch__(self, indices: np.ndarray) -> Any:
        if indices.min() < 0 or indices.max() >= len(self):
            return NotImplemented
        starts = np.array([0, *self.cumulative_sizes])
        owners = starts.searchsorted(indices, side="right") - 1
        batches, streams = [], draws.current(len(indices))
        for part in np.bincount(owners).nonzero()[0]:
            rows = owners == part
            with streams.select(rows).active():
                batches.append(read_batch(self.datasets[part], indices[rows] - starts[part]))
            if batches[-1] is NotImplemented:
                return NotImplemented
        if len(batches) == 1:
            return batches[0]
        return _merge(batches, owners.argsort(kind="stable").argsort())


class ChainDataset[T](IterableDataset[T]):
    """Iterable datasets, end to end."""

    def __init__(self, datasets: Iterable[Any]) -> None:
        self.datasets = list(datasets)
        if not all(map(is_stream, self.datasets)):
            raise TypeError("ChainDataset: expected iterable datasets, got a map-style one. Use ConcatDataset.")

    def __len__(self) -> int:
        return sum(map(len, self.datasets))

    def __iter__(self) -> Iterator[T]:
        return this_workers_share(self)


class Subset[T](Dataset[T]):
    """The samples of `dataset` at `indices`."""

    def __init__(self, dataset: Any, indices: Any) -> None:
        if is_array(indices) and str(indices.dtype).endswith("bool"):
            raise TypeError("Subset: expected indices, got a mask of booleans. Pass np.flatnonzero(mask).")
        self.dataset = dataset
        self.indices = indices

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, index: Any) -> T:
        inner = [self.indices[i] for i in index] if isinstance(index, list) else self.indices[index]
        sample: T = self.dataset[inner]
        return sample

    def __getitems__(self, indices: Sequence[int]) -> Any:
        if reader_of(type(self), "__getitems__") is None:
            return [self[index] for index in indices]
        return read_samples(self.dataset, [self.indices[index] for index in indices])

    def __getbatch__(self, indices: np.ndarray) -> Any:
        if is_array(self.indices):
            return read_batch(self.dataset, np.asarray(self.indices)[indices])
        return read_batch(self.dataset, [self.indices[index] for index in indices.tolist()])

    def with_transform(self, transform: Callable[[Any], Any] | None) -> "Subset[Any]":
        """Return this split with a transform of its own. It shares the data, and changes no other split.

        `transform` replaces the dataset's `transform` attribute. If there is none, it is applied to the
        first field of a tuple sample, or to the whole of any other sample.
        """
        split = copy.copy(self)
        split.dataset = _with_transform(self.dataset, transform)
        return split


def random_split(
    dataset: Any, lengths: Sequence[float], generator: Any = None, *, seed: int | None = None
) -> list[Subset[Any]]:
    """Split `dataset` at random into parts of these lengths, or of these fractions if they sum to 1."""
    total = len(dataset)
    sizes = [int(length) for length in lengths]
    if math.isclose(sum(lengths), 1) and min(lengths) >= 0:
        sizes = [math.floor(total * fraction) for fraction in lengths]
        for i in range(total - sum(sizes)):
            sizes[i % len(sizes)] += 1
    elif sizes != list(lengths) or sum(sizes) != total or min(sizes, default=0) < 0:
        raise ValueError(
            f"random_split: expected lengths that sum to {total} or fractions that sum to 1, got {lengths}"
        )
    seed = check_seed("random_split", seed, generator)
    order = np.random.default_rng(draw_seed(generator) if seed is None else seed).permutation(total)
    return [Subset(dataset, part.tolist()) for part in np.split(order, np.cumsum(sizes)[:-1])]


def is_stream(dataset: Any) -> bool:
    """Say whether `dataset` is read by iteration rather than by index."""
    if is_a(dataset, IterableDataset):
        return True
    indexed = getattr(type(dataset), "__getitem__", Dataset.__getitem__) is not Dataset.__getitem__
    return isinstance(dataset, Iterable) and not indexed


def is_a(value: object, *classes: type) -> bool:
    """`isinstance`, which also accepts torch's class of the same name."""
    theirs = sys.modules.get("torch.utils.data")
    return any(isinstance(value, (cls, getattr(theirs, cls.__name__, ()))) for cls in classes)


def parts_of(dataset: Any) -> list[Any]:
    """Return the datasets that `dataset` is cut from or joined of."""
    if is_a(dataset, Subset, _Transformed):
        return [dataset.dataset]
    # torch's ChainDataset may hold a generator, which listing would use up.
    if is_a(dataset, ConcatDataset, StackDataset, ChainDataset) and isinstance(dataset.datasets, Collection):
        return list(dataset.datasets.values() if isinstance(dataset.datasets, dict) else dataset.datasets)
    return []


def all_parts(dataset: Any) -> list[Any]:
    """Return `dataset` and everything that it is built from."""
    return [dataset, *(each for part in parts_of(dataset) for each in all_parts(part))]


def reader_of(cls: type, method: str) -> Any:
    """Return the class's bulk reader, unless a subclass below it has changed how samples are read."""
    for base in cls.__mro__:
        members = base.__dict__
        if method in members:
            return members[method]
        if "__getitem__" in members or "__getitems__" in members:
            # torch's containers have the attributes of ours, so our readers serve them too.
            if base.__module__ == "torch.utils.data.dataset":
                return getattr(_CONTAINERS.get(base.__name__), method, None)
            return None
    return None


def read_batch(dataset: Any, indices: Any) -> Any:
    """Return the collated batch by the whole-batch path, or NotImplemented."""
    reader = reader_of(type(dataset), "__getbatch__")
    if reader is None or (numbers := as_numbers(indices)) is None:
        return NotImplemented
    return reader(dataset, numbers)


def prepare_for_batches(dataset: Any) -> Any:
    """Return an equal dataset that is quick to `read_batch` from, or None if it has no whole-batch path."""
    reader = reader_of(type(dataset), "__getbatch__")
    if reader is not Subset.__getbatch__:
        # Reading part by part would hand out the global generators' numbers in another order.
        return dataset if reader and not any(map(needs_seeding, parts_of(dataset))) else None
    # A Subset's indices stay the list that its user may edit, but an epoch gathers from an array.
    inner = prepare_for_batches(dataset.dataset)
    if inner is None or (numbers := as_numbers(dataset.indices)) is None:
        return None
    return Subset(inner, numbers)


def needs_seeding(dataset: Any) -> bool:
    return any(getattr(part, "batch_needs_seeding", False) for part in all_parts(dataset))


def has_bulk_reader(dataset: Any) -> bool:
    """Say whether `__getitems__` would do more than pass a container's indices on."""
    reader = _own(dataset, "__getitems__")
    if getattr(reader, "__module__", None) in (__name__, "torch.utils.data.dataset"):
        return any(map(has_bulk_reader, parts_of(dataset)))
    return reader is not None


def as_numbers(indices: Any) -> np.ndarray | None:
    """Return indices as a 1-D int64 array, or None if they are keys of another kind."""
    if type(indices) is not np.ndarray:
        try:  # `np.array` would accept "7" or 7.5.
            indices = np.asarray(indices) if is_array(indices) else np.frombuffer(array.array("q", indices), "q")
        except (TypeError, OverflowError):
            return None
    usable = indices.ndim == 1 and indices.dtype.kind in "iu" and indices.size
    return indices.astype(np.int64, copy=False) if usable else None


def read_samples(dataset: Any, indices: Sequence[Any]) -> Any:
    """Return the samples, through `__getitems__` if the dataset has it."""
    reader = _own(dataset, "__getitems__")
    return reader(indices) if reader else [dataset[index] for index in indices]


def _own(dataset: Any, name: str, default: Any = None) -> Any:
    """`getattr` without `__getattr__`, through which a wrapper would offer what belongs to the dataset inside it."""
    try:
        return object.__getattribute__(dataset, name)
    except AttributeError:
        return default


_CONTAINERS = {cls.__name__: cls for cls in (TensorDataset, Subset, ConcatDataset, StackDataset)}


class _Transformed(Dataset[Any]):
    def __init__(self, dataset: Any, transform: Callable[[Any], Any] | None) -> None:
        self.dataset = dataset
        self.transform = transform

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: Any) -> Any:
        sample = self.dataset[index]
        if self.transform is None:
            return sample
        if isinstance(sample, tuple):
            return rebuild(sample, dict(enumerate((self.transform(sample[0]), *sample[1:]))))
        return self.transform(sample)


def _with_transform(dataset: Any, transform: Callable[[Any], Any] | None) -> Any:
    joint, has_one = _own(dataset, "transforms"), _own(dataset, "transform", ...) is not ...
    if joint is not None and not hasattr(joint, "transform"):
        raise TypeError(
            f"with_transform: cannot replace the `transforms` of {type(dataset).__name__}. Build the dataset "
            "again with the other transforms, and take Subset(that, split.indices)."
        )
    if not (has_one or is_a(dataset, Subset, ConcatDataset)):
        return _Transformed(dataset, transform)
    twin = copy.copy(dataset)
    if joint is not None:  # torchvision pairs the two transforms, and some datasets call the pair.
        twin.transforms = copy.copy(joint)
        twin.transforms.transform = transform
    if has_one:
        twin.transform = transform
    elif is_a(dataset, Subset):
        twin.dataset = _with_transform(dataset.dataset, transform)
    else:
        twin.datasets = [_with_transform(part, transform) for part in dataset.datasets]
    return twin


def _merge(batches: list[Any], order: np.ndarray) -> Any:
    """Join batches and put their rows in `order`. Unlike batches are left to `default_collate` to judge."""

    def outline(leaf: Any) -> Any:
        return (type(leaf), leaf.dtype, tuple(leaf.shape[1:])) if is_array(leaf) else object()

    def merge(nodes: list[Any]) -> Any:
        if (children := fields(nodes[0])) is not None:
            rows: list[Any] = [fields(node) for node in nodes]
            return rebuild(nodes[0], {key: merge([row[key] for row in rows]) for key in children})
        library = library_of(nodes[0])
        return take(library.cat(nodes) if library else np.concatenate(nodes), order)

    first, *others = (map_leaves(outline, batch) for batch in batches)
    return merge(batches) if all(other == first for other in others) else NotImplemented


def _check_equal_lengths(name: str, parts: Sequence[Any]) -> None:
    lengths = [len(part) for part in parts]
    if len(set(lengths)) != 1:
        raise ValueError(f"{name}: expected one or more parts of equal length, got lengths {lengths}")
