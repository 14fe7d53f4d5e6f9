"""The DataLoader: torch's arguments, one seed for everything random, and a state to resume from."""

import copy
import sys
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property, partial
from time import perf_counter
from typing import Any, Literal, Self

from flowdata.arrays import map_arrays, map_leaves
from flowdata.collate import default_collate
from flowdata.datasets import is_stream
from flowdata.draws import draws_at
from flowdata.epochs import broken_off, carried_over, index_epoch, stream_epoch
from flowdata.order import epochs_of, generators_of, is_stock, plan_epoch, set_epochs
from flowdata.passes import Passes, Planner
from flowdata.pools import InlinePool, Pool, ThreadPool
from flowdata.readers import Recipe, Reply, Skipped
from flowdata.samplers import BatchSampler, RandomSampler, SequentialSampler, check_count, count_batches
from flowdata.seeding import Generators, check_seed, draw_seed, held_generators, mix
from flowdata.state import VERSION, Progress, describe, read_state
from flowdata.stats import Stats

_FIXED = frozenset({"dataset", "batch_size", "sampler", "batch_sampler", "drop_last"})


class DataLoader[T]:
    """Iterates a dataset in batches. It takes the arguments of torch's DataLoader, and these:

    seed: fixes the order and every draw that the dataset makes, whatever `num_workers` is.
    to: is applied to each array of a batch, as in `to=torch.as_tensor` or `to=jax.device_put`.
    batch_transform: is applied to the whole batch, after `to`.
    worker_method: "thread" makes the workers threads.
    skip_errors: True, or exception types. A sample that raises one is left out, and listed in `skipped`.
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: Iterable[Any] | None = None,
        batch_sampler: Iterable[Any] | None = None,
        num_workers: int = 0,
        collate_fn: Callable[[Any], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], object] | None = None,
        multiprocessing_context: Any = None,
        generator: Any = None,
        *,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        pin_memory_device: str = "",
        in_order: bool = True,
        seed: int | None = None,
        to: Callable[[Any], Any] | None = None,
        batch_transform: Callable[[Any], Any] | None = None,
        worker_method: Literal["multiprocessing", "thread"] = "multiprocessing",
        skip_errors: bool | type[Exception] | tuple[type[Exception], ...] = False,
    ) -> None:
        stream, ordered = is_stream(dataset), bool(shuffle) or sampler is not None
        mistakes = {
            "expected a dataset, got its class. Call it to make one": isinstance(dataset, type),
            f"expected a dataset with __getitem__ or __iter__, got a {type(dataset).__name__}": (
                not stream and not hasattr(dataset, "__getitem__")
            ),
            "an iterable dataset sets its own order, so it takes no shuffle, sampler or batch_sampler": (
                stream and (ordered or batch_sampler is not None)
            ),
            "skip_errors needs a map-style dataset; catch errors inside __iter__": stream and skip_errors,
            "expected shuffle or a sampler, got both": shuffle and sampler is not None,
            "batch_sampler takes the place of batch_size, shuffle, sampler and drop_last; leave them out": (
                batch_sampler is not None and (ordered or batch_size != 1 or drop_last)
            ),
            "drop_last needs a batch_size, got None": batch_size is None and drop_last,
            f"expected a timeout of 0 or more seconds, got {timeout}": timeout < 0,
            "timeout, prefetch_factor, persistent_workers and multiprocessing_context need num_workers > 0": (
                not num_workers and (timeout or prefetch_factor or persistent_workers or multiprocessing_context)
            ),
            f"expected worker_method 'multiprocessing' or 'thread', got {worker_method!r}": (
                worker_method not in ("multiprocessing", "thread")
            ),
            f"expected `to` to be a function such as torch.as_tensor, got {to!r}": not (to is None or callable(to)),
        }
        for message, made in mistakes.items():
            if made:
                raise ValueError(f"DataLoader: {message}")
        if batch_sampler is not None:
            batch_size = None
        elif batch_size is not None:
            batch_size = check_count(self, "batch_size", batch_size)
        if not stream and batch_sampler is None:
            if sampler is None:
                sampler = RandomSampler(dataset) if shuffle else SequentialSampler(dataset)
            if batch_size is not None:
                batch_sampler = BatchSampler(sampler, batch_size, drop_last)

        self.dataset = dataset
        self.batch_size = batch_size
        self.sampler: Any = sampler
        self.batch_sampler: Any = batch_sampler
        self.drop_last = drop_last
        self._batched = batch_size is not None or batch_sampler is not None
        self.collate_fn = default_collate if collate_fn is None and self._batched else collate_fn
        self.num_workers = check_count(self, "num_workers", num_workers, least=0)
        depth = check_count(self, "prefetch_factor", 2 if prefetch_factor is None else prefetch_factor)
        self.prefetch_factor = depth if num_workers else None
        self.pin_memory, self.pin_memory_device = pin_memory, pin_memory_device
        self.timeout, self.in_order, self.persistent_workers = timeout, in_order, persistent_workers
        self.worker_init_fn, self.worker_method = worker_init_fn, worker_method
        self.multiprocessing_context = multiprocessing_context
        self.generator, self.to, self.batch_transform = generator, to, batch_transform
        self.skip_errors = _exception_types(skip_errors)
        self.skipped: list[Skipped] = []
        """The samples that the latest epoch left out."""
        if (seed := check_seed("DataLoader", seed, generator)) is not None:
            self.seed = seed
        self._progress = Progress()
        self._phase: Literal["ready", "resumed", "running"] = "ready"
        self._sampler_epochs: list[int | None] = []
        self._passes = Passes()
        self._stats = Stats()
        self._idle_pool: Pool | None = None

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _FIXED and "_batched" in vars(self):
            raise ValueError(f"DataLoader: {name} cannot be changed after construction. Make a new loader.")
        super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_idle_pool": None}

    @cached_property
    def seed(self) -> int:
        """The given seed, or one drawn on first use, so that `torch.manual_seed` may follow construction."""
        return draw_seed(self.generator)

    @cached_property
    def _sampler_seeds(self) -> list[int]:
        return [draw_seed(generator) for generator in generators_of(self._order, self.dataset)]

    @property
    def _order(self) -> Any:
        # Subclasses written for torch swap the sampler with `object.__setattr__`.
        return self.batch_sampler if self._batched else self.sampler

    @property
    def _lives_on(self) -> bool:
        """Worker processes that are not persistent take their copies of the dataset with them."""
        return self.persistent_workers or not self.num_workers or self.worker_method == "thread"

    @property
    def epoch(self) -> int:
        """The number of the epoch under way, or between epochs of the next. The first is 0."""
        return self._progress.epoch

    def __len__(self) -> int:
        if self._order is not None:
            return len(self._order)
        return count_batches(len(self.dataset), self.batch_size or 1, self.drop_last)

    def __iter__(self) -> "LoaderIterator":
        return LoaderIterator(self)

    def stats(self) -> Stats:
        """Report whether the latest epoch waited for data, and which stage cost most."""
        return copy.copy(self._stats)

    def state_dict(self) -> dict[str, Any]:
        """Return where the loader stands: after the last batch that it handed out."""
        return {
            "version": VERSION,
            "loader": self._describe(),
            "seed": self.seed,
            "sampler_seeds": list(self._sampler_seeds),
            "sampler_epochs": list(self._sampler_epochs) if self._phase == "running" else epochs_of(self._order),
            "sampler_passes": copy.deepcopy(self._passes.made if self._passes.owed is None else self._passes.owed),
            "progress": copy.deepcopy(vars(self._progress)),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Make the next iteration continue from `state`, and later ones follow it."""
        state = read_state(state, self._describe())
        progress = Progress(**state["progress"])
        processes = self.num_workers if self.worker_method == "multiprocessing" else 0
        if len(progress.cursors) not in (0, 1, processes):
            raise ValueError(
                f"DataLoader.load_state_dict: this stream shards itself, so it resumes only with the "
                f"{len(progress.cursors)} worker processes that it was saved with, not {processes}"
            )
        self._passes.close(self._order, self.dataset)
        self._passes.owed = state["sampler_passes"]
        set_epochs(self._order, state["sampler_epochs"])
        self.seed, self._sampler_seeds = state["seed"], list(state["sampler_seeds"])
        self._progress, self._phase = progress, "resumed"
        self.close()

    def close(self) -> None:
        """Stop persistent workers now, not when the loader is dropped. The next epoch starts new ones."""
        pool, self._idle_pool = self._idle_pool, None
        if pool:
            pool.close()

    def _describe(self) -> dict[str, Any]:
        return describe(self.dataset, self._order, self.batch_size, self.drop_last)

    def _begin_epoch(self) -> tuple[Pool, Iterator[Reply]]:
        if self._phase == "running":  # The last epoch was broken off.
            self._passes.close(self._order, self.dataset)
            self._progress = Progress(self.epoch + 1, cursors=broken_off(self._progress.cursors))
        if self._passes.owed is not None:  # Only now, as the training loop may have had to set the sampler up.
            self._passes.catch_up(self._order, self.dataset, self._planner, self._progress)
        resumed, self._phase = self._phase == "resumed", "running"
        self._sampler_epochs, self._stats, self.skipped = epochs_of(self._order), Stats(), []
        seed, progress, depth = self.seed, self._progress, (self.prefetch_factor or 2) if self.num_workers else 1
        if self._order is None:
            pool = self._take_pool()
            return pool, stream_epoch(pool, seed, progress, resumed, depth, self.in_order)
        start = self._planner()
        plan = (
            start(progress)
            if is_stock(self._order)
            else self._passes.follow(self._order, self.dataset, start, progress)
        )
        pool = self._take_pool()
        return pool, index_epoch(pool, plan, seed, progress, depth, self.in_order)

    def _planner(self) -> Planner:
        held = list(zip(generators_of(self._order, self.dataset), self._sampler_seeds, strict=False))
        return partial(plan_epoch, self._order, self._batched, held, self.seed)

    def _end_epoch(self, progress: Progress) -> None:
        if progress is self._progress:
            self._passes.close(self._order, self.dataset)
            self._progress = Progress(self.epoch + 1, cursors=carried_over(progress.cursors) if self._lives_on else [])
            self._phase = "ready"

    def _take_pool(self) -> Pool:
        pool, self._idle_pool = self._idle_pool, None
        if pool:
            return pool
        recipe = Recipe(
            self.dataset,
            self.collate_fn,
            self._batched,
            self.batch_size or 1,
            self.drop_last,
            self.skip_errors,
            self.worker_init_fn,
            self._lives_on,
        )
        if not self.num_workers:
            return InlinePool(recipe)
        # As in torch, `seed - id` is the same in all workers: streams shuffle with it before they shard.
        # Persistent workers keep their first seeds, so those that a resumed run starts must get the same.
        base = mix(self.seed, 0 if self.persistent_workers else self.epoch, "worker") % 2**31
        seeds = list(range(base, base + self.num_workers))
        if self.worker_method == "thread":
            # Threads would share one stream object, so one of them reads it all.
            return ThreadPool(recipe, seeds[:1] if self._order is None else seeds, self.timeout)
        from flowdata.processes import ProcessPool  # Keeps `import flowdata` quick.

        return ProcessPool(recipe, seeds, self.timeout, self.multiprocessing_context)

    def _return_pool(self, pool: Pool, finished: bool) -> None:
        if self.persistent_workers and self._idle_pool is None:
            pool.forget()
            self._idle_pool = pool
        elif finished and not any(pool.jobs):
            pool.retire()
        else:
            pool.close()


class LoaderIterator:
    """One epoch. After a sample's error it can go on to the next batch; after any other it is closed."""

    _pool: Pool | None = None

    def __init__(self, loader: DataLoader[Any]) -> None:
        self._began = perf_counter()
        self._loader, self._failed = loader, False
        self._pool, self._replies = loader._begin_epoch()
        self._progress, self._stats, self._skipped = loader._progress, loader._stats, loader.skipped
        torch = sys.modules.get("torch")
        self._pins = bool(loader.pin_memory and torch and torch.accelerator.is_available())
        if loader.batch_transform:
            self._generators = Generators(held_generators({"batch_transform": loader.batch_transform}))
        self._stats.waited = self._stats.elapsed = perf_counter() - self._began

    def __iter__(self) -> Self:
        return self

    def __len__(self) -> int:
        return len(self._loader)

    def __del__(self) -> None:
        self._release()

    def __next__(self) -> Any:
        asked, stats = perf_counter(), self._stats
        try:
            return self._finish(self._next_reply())
        except KeyboardInterrupt:  # A notebook keeps the traceback, and through it this iterator.
            self._abandon()
            raise
        finally:
            now = perf_counter()
            stats.waited += now - asked
            stats.elapsed = now - self._began

    def close(self) -> None:
        """Break off the epoch and end its workers, even if a traceback still refers to this iterator."""
        self._abandon()

    def _next_reply(self) -> Reply:
        if self._failed:
            raise RuntimeError("DataLoader: this epoch ended with an error. Iterate the loader again.")
        try:
            for reply in self._replies:
                self._skipped += reply.skipped
                if reply.has_batch or reply.error:
                    return reply
        except BaseException:
            self._abandon()
            raise
        self._release(finished=True)
        self._loader._end_epoch(self._progress)
        raise StopIteration

    def _finish(self, reply: Reply) -> Any:
        loader, stats = self._loader, self._stats
        batch, reply.batch = reply.batch, None  # The epoch still holds the reply, and must not pin the batch.
        try:
            if reply.error:
                raise reply.error
            if loader.to or self._pins:
                start = perf_counter()
                batch = map_arrays(loader.to, batch) if loader.to else batch
                batch = _pin(batch) if self._pins else batch
                reply.transfer += perf_counter() - start
            if loader.batch_transform:
                start, seed = perf_counter(), mix(*reply.place, reply.salt, "batch_transform")
                with draws_at(reply.place, reply.size, "batch_transform", lambda: reply.salt).active():
                    batch = self._generators.borrow(seed, loader.batch_transform, batch)
                reply.transform += perf_counter() - start
        except StopIteration as error:
            raise RuntimeError("DataLoader: user code raised StopIteration, which would cut the epoch short") from error
        finally:
            reply.error = None  # Else its traceback and this frame would keep each other, and the workers, alive.
        stats.batches += 1
        stats.read += reply.read
        stats.transform += reply.transform
        stats.collate += reply.collate
        stats.transfer += reply.transfer
        return batch

    def _abandon(self) -> None:
        self._failed = True
        self._release()

    def _release(self, finished: bool = False) -> None:
        pool, self._pool, self._replies = self._pool, None, iter(())
        if pool and self._failed:
            pool.close()
        elif pool:
            self._loader._return_pool(pool, finished)


def _exception_types(skip: Any) -> tuple[type[Exception], ...]:
    if isinstance(skip, bool):
        return (Exception,) if skip else ()
    kinds = skip if isinstance(skip, tuple) else (skip,)
    if not all(isinstance(kind, type) and issubclass(kind, Exception) for kind in kinds):
        raise ValueError(f"DataLoader: expected skip_errors to be True or exception types, got {skip!r}")
    return kinds


def _pin(batch: Any) -> Any:
    def pin(value: Any) -> Any:
        return value.pin_memory() if hasattr(value, "pin_memory") and getattr(value, "is_cpu", True) else value

    return pin(batch) if hasattr(batch, "pin_memory") else map_leaves(pin, batch)
