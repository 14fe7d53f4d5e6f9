"""A sampler gives an epoch's indices. Ours compute them as arrays, which a loader slices into batches."""

import os
import sys
from collections.abc import Iterable, Iterator, Sized
from itertools import chain, islice
from typing import Any

import numpy as np

from flowdata.seeding import check_seed, draw_seed

_PIECE = 1 << 16  # Indices. As Python's integers they take five times the memory.

# The innermost launcher comes first: torchrun and mpirun are often started by Slurm.
_LAUNCHERS = (
    ("RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("SLURM_PROCID", "SLURM_NTASKS"),
)


class Sampler[T]:
    """An iterable of indices. A subclass defines `__iter__` and, for `len(loader)`, `__len__`."""

    def __init__(self, data_source: object = None) -> None:
        """Ignore `data_source`, which many subclasses written for torch pass up."""

    def __iter__(self) -> Iterator[T]:
        raise NotImplementedError(f"{type(self).__name__} must define __iter__")


class ArraySampler(Sampler[int]):
    """A sampler that computes its indices as arrays: usually one for the whole epoch."""

    def blocks(self) -> Iterable[np.ndarray]:
        """Start the next pass."""
        raise NotImplementedError

    def __iter__(self) -> Iterator[int]:
        pieces = (block[at : at + _PIECE] for block in self.blocks() for at in range(0, len(block), _PIECE))
        return chain.from_iterable(piece.tolist() for piece in pieces)


class _Shuffler(ArraySampler):
    """With a seed, the order is a function of (seed, epoch). Without, each epoch draws a seed."""

    def __init__(self, generator: Any, seed: int | None) -> None:
        self.generator = generator
        self.seed = check_seed(type(self).__name__, seed, generator)
        self.epoch = 0

    def set_epoch(self, epoch: int) -> None:
        """Choose the number of the next pass. Passes count on from there by themselves."""
        self.epoch = epoch

    def _next_rng(self) -> np.random.Generator:
        seed = draw_seed(self.generator) if self.seed is None else [self.seed, self.epoch]
        self.epoch += 1
        return np.random.default_rng(seed)


class SequentialSampler(ArraySampler):
    """Every index, in order."""

    def __init__(self, data_source: Sized) -> None:
        self.data_source = data_source

    def __len__(self) -> int:
        return len(self.data_source)

    def blocks(self) -> Iterable[np.ndarray]:
        return [np.arange(len(self))]


class RandomSampler(_Shuffler):
    """`num_samples` random indices. Without replacement, none repeats until all have been drawn."""

    def __init__(
        self,
        data_source: Sized,
        replacement: bool = False,
        num_samples: int | None = None,
        generator: Any = None,
        *,
        seed: int | None = None,
    ) -> None:
        super().__init__(generator, seed)
        self.data_source = data_source
        self.replacement = replacement
        self._num_samples = None if num_samples is None else check_count(self, "num_samples", num_samples)
        if len(data_source) == 0:
            raise ValueError("RandomSampler: expected a dataset with samples to shuffle, got an empty one")

    @property
    def num_samples(self) -> int:
        return self._num_samples or len(self.data_source)

    def __len__(self) -> int:
        return self.num_samples

    def blocks(self) -> Iterable[np.ndarray]:
        # Lazily, because a huge `num_samples` is a common way to ask for an endless epoch.
        rng, size, total = self._next_rng(), len(self.data_source), len(self)
        if self.replacement:
            return (rng.integers(size, size=min(left, _PIECE)) for left in range(total, 0, -_PIECE))
        return (rng.permutation(size)[:left] for left in range(total, 0, -size))


class SubsetRandomSampler(_Shuffler):
    """The given indices, shuffled."""

    def __init__(self, indices: Any, generator: Any = None, *, seed: int | None = None) -> None:
        super().__init__(generator, seed)
        self.indices = indices

    def __len__(self) -> int:
        return len(self.indices)

    def blocks(self) -> Iterable[np.ndarray]:
        keys = self.indices
        numbers = len(keys) and hasattr(keys[0], "__index__")
        return [self._next_rng().permutation(np.asarray(keys) if numbers else np.fromiter(keys, object))]


class WeightedRandomSampler(_Shuffler):
    """`num_samples` indices, each drawn with a chance in proportion to its weight."""

    def __init__(
        self,
        weights: Any,
        num_samples: int,
        replacement: bool = True,
        generator: Any = None,
        *,
        seed: int | None = None,
    ) -> None:
        super().__init__(generator, seed)
        self.weights = np.asarray(weights).astype(np.float64)
        self.num_samples = check_count(self, "num_samples", num_samples)
        self.replacement = replacement
        if self.weights.ndim != 1 or not (np.isfinite(self.weights) & (self.weights >= 0)).all():
            raise ValueError(
                f"WeightedRandomSampler: expected a row of finite weights of 0 or more, got {self.weights}"
            )
        needed, positive = 1 if replacement else num_samples, np.count_nonzero(self.weights)
        if positive < needed:
            raise ValueError(f"WeightedRandomSampler: expected {needed} or more weights above 0, got {positive}")

    def __len__(self) -> int:
        return self.num_samples

    def blocks(self) -> Iterable[np.ndarray]:
        weights = np.asarray(self.weights).astype(np.float64)
        return [self._next_rng().choice(len(weights), len(self), self.replacement, weights / weights.sum())]


class DistributedSampler(_Shuffler):
    """One rank's share of each epoch. Every pass reshuffles, in step on all ranks, with no `set_epoch`.

    Shares are made equal by repeating samples, or by dropping some if `drop_last`. With `pad=False` each
    sample appears exactly once and shares may differ by one, which is what evaluation needs.
    """

    def __init__(
        self,
        dataset: Sized,
        num_replicas: int | None = None,
        rank: int | None = None,
        shuffle: bool = True,
        seed: int = 0,
        drop_last: bool = False,
        *,
        pad: bool = True,
    ) -> None:
        super().__init__(None, seed)
        if seed is None:
            raise ValueError("DistributedSampler: expected a seed that all ranks share, got None")
        if rank is None or num_replicas is None:
            launched_rank, world = _find_rank()
            if rank is None and num_replicas not in (None, 1) and world == 1:
                raise ValueError(f"DistributedSampler: no launcher says which of {num_replicas} this is. Pass rank=.")
            rank = launched_rank if rank is None else rank
            num_replicas = world if num_replicas is None else num_replicas
        if not 0 <= rank < num_replicas:
            raise ValueError(f"DistributedSampler: expected a rank from 0 to {num_replicas - 1}, got {rank}")
        self.dataset = dataset
        self.num_replicas = num_replicas
        self.rank = rank
        self.shuffle = shuffle
        self.drop_last = drop_last
        self.pad = pad

    @property
    def total_size(self) -> int:
        size = len(self.dataset)
        if self.drop_last:
            return size - size % self.num_replicas
        return size + -size % self.num_replicas if self.pad else size

    @property
    def num_samples(self) -> int:
        return len(range(self.rank, self.total_size, self.num_replicas))

    def __len__(self) -> int:
        return self.num_samples

    def blocks(self) -> Iterable[np.ndarray]:
        rng, size = self._next_rng(), len(self.dataset)
        order = rng.permutation(size) if self.shuffle else np.arange(size)
        return [np.resize(order, self.total_size)[self.rank :: self.num_replicas].copy()]


class BatchSampler(Sampler[list[Any]]):
    """Another sampler's indices, in lists of `batch_size`."""

    def __init__(self, sampler: Iterable[Any], batch_size: int, drop_last: bool) -> None:
        self.sampler = sampler
        self.batch_size = check_count(self, "batch_size", batch_size)
        self.drop_last = drop_last

    def __len__(self) -> int:
        return count_batches(len(self.sampler), self.batch_size, self.drop_last)  # type: ignore[arg-type]

    def __iter__(self) -> Iterator[list[Any]]:
        indices = (index for index in self.sampler)  # `islice` calls `iter`, which may rewind a sampler.
        while batch := list(islice(indices, self.batch_size)):
            if len(batch) == self.batch_size or not self.drop_last:
                yield batch


def count_batches(samples: int, batch_size: int, drop_last: bool) -> int:
    return samples // batch_size if drop_last else -(-samples // batch_size)


def check_count(owner: object, name: str, value: Any, least: int = 1) -> int:
    """Return the argument `name` as a Python int."""
    if isinstance(value, bool) or not isinstance(value, (int, np.integer)) or value < least:
        raise ValueError(f"{type(owner).__name__}: expected {name} to be an integer of {least} or more, got {value!r}")
    return int(value)


def _find_rank() -> tuple[int, int]:
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size()
    # An sbatch script is told the job's task count too, but it runs once: only srun starts a step of ranks.
    alone = "SLURM_JOB_ID" in os.environ and "SLURM_STEP_ID" not in os.environ
    for rank, world in _LAUNCHERS:
        if rank in os.environ and world in os.environ and not (alone and rank == "SLURM_PROCID"):
            return int(os.environ[rank]), int(os.environ[world])
    return 0, 1
