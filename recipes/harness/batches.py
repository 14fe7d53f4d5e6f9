"""Every rank's loader goes through the same global batches, and reads only its own rows of each.

So the order, the transforms' draws and the loader's state are those of one process, for any number of ranks.
"""

import random
import sys
from collections.abc import Generator, Sequence
from contextlib import closing
from functools import cached_property
from typing import Any

import numpy as np

from flowcore import distributed
from flowdata import DataLoader, Subset, draws
from flowdata.datasets import has_bulk_reader, read_batch, read_samples
from flowdata.seeding import Generators, held_generators, mix
from recipes.harness.interrupts import outlive_interrupts
from recipes.harness.text import file_error


class Batches:
    """This rank's rows of each batch of `dataset`. The keywords are the loader's."""

    def __init__(self, dataset: Any, batch_size: int, **settings: Any) -> None:
        self._share = _Share(dataset, distributed.get_rank(), distributed.get_world_size())
        self._batch_size = batch_size
        self.loader: DataLoader[Any] = DataLoader(
            self._share, batch_size, worker_init_fn=outlive_interrupts, **settings
        )

    def __len__(self) -> int:
        return len(self.loader)

    def size(self, number: int) -> int:
        """How many samples a batch has on all ranks together."""
        return min(self._batch_size, len(self._share) - number * self._batch_size)

    def starting_at(self, first: int) -> Generator[tuple[int, Any, Any], None, None]:
        """Yield each batch's number, images and labels. `first` is where the loader stands in its epoch."""
        with closing(iter(self.loader)) as batches:
            try:
                for number, (images, labels) in enumerate(batches, first):
                    has_rows = self._share.rows(self.size(number))
                    yield (number, images, labels) if has_rows else (number, images[:0], labels[:0])
            except OSError as error:  # A file that cannot be read. Only one rank has met it.
                sys.exit(file_error(error))


class _Share(Subset[Any]):
    """Answers the indices of a global batch with one rank's samples."""

    def __init__(self, dataset: Any, rank: int, ranks: int) -> None:
        super().__init__(dataset, range(len(dataset)))
        self._rank, self._ranks = rank, ranks

    def rows(self, size: int) -> range:
        return range(size * self._rank // self._ranks, size * (self._rank + 1) // self._ranks)

    def __getbatch__(self, indices: np.ndarray) -> Any:
        if self._ranks == 1:
            return read_batch(self.dataset, indices)
        rows = self._rows_to_read(len(indices))
        with draws.current(len(indices)).select(rows).active():
            return read_batch(self.dataset, indices[rows])

    def __getitems__(self, indices: Sequence[int]) -> Any:
        if self._rank:  # The loader has seeded all ranks alike, and their rows should not repeat each other's draws.
            self._generators.seed(mix(random.getrandbits(63), self._rank))
        rows = self._rows_to_read(len(indices))
        with draws.current(len(indices)).select(rows).active() as scope:
            if has_bulk_reader(self.dataset):
                return read_samples(self.dataset, indices[rows])
            return [self.dataset[index] for scope.row, index in enumerate(indices[rows])]

    def _rows_to_read(self, size: int) -> slice:
        """A rank with no row reads one anyway, since an empty batch still needs a shape."""
        rows = self.rows(size) or range(1)
        return slice(rows.start, rows.stop)

    @cached_property
    def _generators(self) -> Generators:
        return Generators(held_generators({"dataset": self.dataset}))
