"""A reader turns a job into a batch. The same one runs inline, on a thread and in a worker process."""

import re
import reprlib
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from time import perf_counter
from typing import Any, Literal, NamedTuple, TypedDict

import numpy as np

from flowdata.arrays import checksum, library_of, map_leaves
from flowdata.collate import Allocator, Collator, default_collate, is_large
from flowdata.datasets import (
    all_parts,
    as_numbers,
    has_bulk_reader,
    needs_seeding,
    prepare_for_batches,
    read_batch,
)
from flowdata.draws import Draws, Scope, draws_at
from flowdata.memory import Snapshot
from flowdata.seeding import Generators, Place, held_generators
from flowdata.stats import TransformProbe

Venue = Literal["inline", "thread", "process"]

_INTEGERS = int, np.integer


class Recipe(NamedTuple):
    """The loader's arguments that a worker needs."""

    dataset: Any
    collate_fn: Callable[[Any], Any] | None
    batched: bool
    batch_size: int
    drop_last: bool
    skip_errors: tuple[type[Exception], ...]
    worker_init_fn: Callable[[int], object] | None
    lives_on: bool
    """Whether the next epoch reads the same copy of the dataset."""


class Cursor(TypedDict):
    """How far one shard of a stream has been read."""

    batches: int
    items: int
    own: Any
    """The dataset's own state. Once `done`, it dates from before the last read: see `_resume`."""
    done: bool
    opening: int | None
    """A checksum of the first batch, if the stream has to be replayed."""
    changed: list[str]
    """The attributes and generators that reading such a stream has changed, in this epoch or an earlier one."""
    memory: Snapshot
    """What they held when this epoch began. Once `done`, what they hold now."""


class IndexJob(NamedTuple):
    place: Place
    indices: Any

    def __str__(self) -> str:
        return f"indices {_brief.repr(_keys(self.indices))}"

    def draws(self) -> Draws:
        return draws_at(self.place, len(self.indices), "sample", self._numbers)

    def _numbers(self) -> Any:
        numbers = as_numbers(self.indices)
        return list(map(_number_of, self.indices)) if numbers is None else numbers


class Skipped(NamedTuple):
    """A sample that was left out, and why."""

    index: Any
    error: str


@dataclass(slots=True)
class Reply:
    """What came of a job: a batch, an error, or neither (all samples skipped, or the stream's end)."""

    place: Place
    salt: int = 0
    """The first index or the shard, so that ranks and shards at the same place draw differently."""
    size: int = 0
    """How many samples the batch holds."""
    has_batch: bool = False
    batch: Any = None
    error: BaseException | None = None
    skipped: tuple[Skipped, ...] = ()
    cursor: Cursor | None = None
    shards: int = 0
    read: float = 0.0
    transform: float = 0.0
    collate: float = 0.0
    transfer: float = 0.0


class Reader:
    """Call it with a job. It returns the job's errors instead of raising them."""

    def __init__(self, recipe: Recipe, venue: Venue, empty: Allocator) -> None:
        self.recipe, self.dataset, self.venue, self.empty = recipe, recipe.dataset, venue, empty
        self.probe = TransformProbe(all_parts(self.dataset))
        self.stacks = recipe.batched and recipe.collate_fn in (None, default_collate)
        self._large: bool | None = None

    def __call__(self, job: Any) -> Reply:
        reply = Reply(job.place)
        # Worker processes run torch on one thread, and its large sums round differently on several.
        torch = sys.modules.get("torch") if self.venue == "inline" else None
        threads = torch.get_num_threads() if torch else 1
        try:
            if torch and threads > 1:
                torch.set_num_threads(1)
            self.fill(reply, job)
        except Exception as error:
            reply.error = error
        finally:
            if torch and threads > 1:
                torch.set_num_threads(threads)
        if self.probe.share:
            reply.transform = reply.read * self.probe.share
            reply.read -= reply.transform
        return reply

    def fill(self, reply: Reply, job: Any) -> None:
        raise NotImplementedError

    def seeded(self, generators: Generators, reply: Reply, function: Callable[..., Any], *args: Any) -> Any:
        if self.venue == "inline":
            return generators.borrow(reply.place.batch_seed(reply.salt), function, *args)
        if self.venue == "process":  # Threads share the generators, so they must leave them alone.
            generators.seed(reply.place.batch_seed(reply.salt))
        return function(*args)

    def place(self, collator: Collator, sample: Any) -> Any:
        """Start a sample on its way into the batch. A reader's first sample decides whether that pays."""
        if self._large is None:
            self._large = self.stacks and is_large(sample)
        return collator.place(sample) if self._large else sample

    def collate(self, reply: Reply, collator: Collator, samples: Any, job: object) -> None:
        start, collate_fn = perf_counter(), self.recipe.collate_fn
        try:
            if self.stacks:
                reply.batch = collator.collate(samples)
            else:
                given = samples if self.recipe.batched else samples[0]
                reply.batch = collate_fn(given) if collate_fn else given
        except Exception as error:
            error.add_note(f"DataLoader: raised while collating {job}")
            raise
        reply.has_batch = True
        reply.read -= collator.placing_seconds
        reply.collate = perf_counter() - start + collator.placing_seconds


class IndexReader(Reader):
    """Reads a map-style dataset: a whole batch at once if it can, else sample by sample under a seed."""

    def __init__(self, recipe: Recipe, venue: Venue, empty: Allocator) -> None:
        super().__init__(recipe, venue, empty)
        self._whole = prepare_for_batches(self.dataset) if self.stacks else None
        self._seeds_whole = self._whole is not None and needs_seeding(self.dataset)
        self._bulk = recipe.batched and has_bulk_reader(self.dataset)
        self._searched_twice, self._had_torch = False, "torch" in sys.modules
        self._last: object = None
        """Small samples are freed only when the next are about to be made, so that malloc hands their blocks on."""

    @cached_property
    def generators(self) -> Generators:
        return Generators(self._held())

    def _held(self) -> dict[str, Any]:
        roots = {f"dataset{i}": part for i, part in enumerate(all_parts(self.dataset))}
        return held_generators({**roots, "collate_fn": self.recipe.collate_fn})

    def fill(self, reply: Reply, job: IndexJob) -> None:
        reply.size = len(job.indices)
        if reply.size:
            reply.salt = _number_of(job.indices.item(0) if type(job.indices) is np.ndarray else job.indices[0])
        failure = None if self._whole is None or self._seeds_whole else self._load_whole(reply, job)
        if reply.has_batch:
            return
        self.seeded(self.generators, reply, self._load, reply, job, failure)
        if not self._searched_twice and self.venue != "thread":
            # A dataset may build its transforms, or import torch, on first use: too late to have been seeded.
            self._searched_twice, held = True, self._held()
            if held.keys() != self.generators.held.keys() or self._had_torch != ("torch" in sys.modules):
                self.generators = Generators(held)
                self.seeded(self.generators, reply, self._load, reply, job, failure)

    def _load_whole(self, reply: Reply, job: IndexJob) -> Exception | None:
        """Try the whole-batch path. Its error is returned, as only the samples can say which is to blame."""
        start = perf_counter()
        try:
            with Scope(job.draws):
                batch = self.probe.run(read_batch, self._whole, job.indices)
        except Exception as error:
            return error
        if batch is not NotImplemented:
            reply.has_batch, reply.batch, reply.read = True, batch, perf_counter() - start
        return None

    def _load(self, reply: Reply, job: IndexJob, failure: Exception | None) -> None:
        if self._seeds_whole:
            reply.has_batch = False
            failure = self._load_whole(reply, job)
            if reply.has_batch:
                return
        start, collator = perf_counter(), Collator(len(job.indices), self.empty)
        with Scope(job.draws) as scope:
            samples = self.probe.run(self._read, reply, job, collator, scope, failure)
            reply.read, reply.size = perf_counter() - start, len(job.indices) - len(reply.skipped)
            if not reply.skipped or samples:
                scope.row = None
                self.collate(reply, collator, samples, job)

    def _read(self, reply: Reply, job: IndexJob, collator: Collator, scope: Scope, failure: Exception | None) -> Any:
        """Read the samples. If a bulk read has failed, reading them singly finds the one to blame."""
        dataset, keys, bulk = self.dataset, _keys(job.indices), self._bulk
        if bulk and not failure:
            try:
                return dataset.__getitems__(keys)
            except Exception as error:
                failure, scope.draws = error, None
        samples: list[Any] = []
        reply.skipped = ()
        try:
            if self._large is False and not (bulk or failure or self.recipe.skip_errors):
                self._last = None
                for scope.row, key in enumerate(keys):
                    samples.append(dataset[key])
                self._last = self.stacks and samples
                return samples
            for scope.row, key in enumerate(keys):
                try:
                    samples.append(self.place(collator, dataset.__getitems__([key])[0] if bulk else dataset[key]))
                except self.recipe.skip_errors as error:
                    reply.skipped += (Skipped(key, f"{type(error).__name__}: {error}"),)
        except Exception as error:
            key = keys[scope.row or 0]
            error.add_note(f"DataLoader: raised by the sample at index {key!r} of {type(dataset).__name__}")
            raise
        if failure and not reply.skipped and not isinstance(failure, self.recipe.skip_errors):
            failure.add_note(f"DataLoader: raised while reading {job} of {type(dataset).__name__}")
            raise failure
        return samples


def _keys(indices: Any) -> list[Any]:
    return indices.tolist() if isinstance(indices, np.ndarray) else indices  # type: ignore[no-any-return]


def _number_of(key: Any) -> int:
    """Return an index as an int64, and any other key as a checksum that is the same in every process."""
    if isinstance(key, _INTEGERS) and (number := int(key)).bit_length() < 64:
        return number
    numbers = as_numbers(key) if isinstance(key, list) else None
    return checksum(map_leaves(_spelled, key) if numbers is None else numbers)


def _spelled(leaf: Any) -> Any:
    is_numeric = isinstance(leaf, (np.ndarray, np.generic)) or library_of(leaf)
    return leaf if is_numeric else re.sub(r" at 0x\w+", "", repr(leaf))


_brief = reprlib.Repr()
_brief.maxlist = 256
