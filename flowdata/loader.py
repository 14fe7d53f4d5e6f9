"""The DataLoader: a sampler's order, read into batches."""

from collections.abc import Callable, Iterator
from typing import Any, Generic, TypeVar

from flowdata.arrays import map_arrays
from flowdata.collate import default_collate
from flowdata.datasets import read_batch, read_samples
from flowdata.order import plan_epoch
from flowdata.samplers import BatchSampler, RandomSampler, SequentialSampler
from flowdata.seeding import check_seed, draw_seed

T_co = TypeVar("T_co", covariant=True)


class DataLoader(Generic[T_co]):
    """Batches of a map-style dataset, read in the calling process."""

    def __init__(
        self,
        dataset: Any,
        batch_size: int = 1,
        shuffle: bool | None = None,
        sampler: Any = None,
        batch_sampler: Any = None,
        *,
        collate_fn: Callable[[Any], Any] | None = None,
        drop_last: bool = False,
        generator: Any = None,
        seed: int | None = None,
        to: Callable[[Any], Any] | None = None,
        batch_transform: Callable[[Any], Any] | None = None,
    ) -> None:
        if sampler is None:
            sampler = RandomSampler(dataset) if shuffle else SequentialSampler(dataset)
        if batch_sampler is None:
            batch_sampler = BatchSampler(sampler, batch_size, drop_last)
        self.dataset, self.batch_size = dataset, batch_size
        self.sampler, self.batch_sampler = sampler, batch_sampler
        self.collate_fn, self.to, self.batch_transform = collate_fn or default_collate, to, batch_transform
        seed = check_seed("DataLoader", seed, generator)
        self.seed = draw_seed(generator) if seed is None else seed
        self.epoch = 0

    def __len__(self) -> int:
        return len(self.batch_sampler)

    def __iter__(self) -> Iterator[Any]:
        self.epoch += 1
        for _, _, indices in plan_epoch(self.batch_sampler, True, [], self.seed, self.epoch - 1, 0):
            batch = (
                read_batch(self.dataset, indices) if self.collate_fn is default_collate else NotImplemented
            )
            if batch is NotImplemented:
                keys = indices if isinstance(indices, list) else indices.tolist()
                batch = self.collate_fn(read_samples(self.dataset, keys))
            if self.to:
                batch = map_arrays(self.to, batch)
            yield self.batch_transform(batch) if self.batch_transform else batch
