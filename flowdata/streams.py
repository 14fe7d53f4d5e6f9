"""Reads an iterable dataset, and keeps the cursor from which a new copy of it can go on."""

import copy
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain, islice
from time import perf_counter
from typing import Any, NamedTuple

from flowdata.arrays import checksum
from flowdata.collate import Allocator, Collator
from flowdata.datasets import all_parts
from flowdata.draws import Draws, Scope, draws_at
from flowdata.memory import Memory, Snapshot, differences
from flowdata.readers import Cursor, Reader, Recipe, Reply, Venue
from flowdata.seeding import Generators, Place
from flowdata.worker_info import current, open_stream

FRESH = Cursor(batches=0, items=0, own=None, done=False, opening=None, changed=[], memory={})


class StreamJob(NamedTuple):
    """Asks for a shard's next batch. The epoch's first job has a cursor to start from."""

    place: Place
    start: Cursor | None = None
    shards: int = 0
    """How many shards the cursor is one of, or 0 if that is not yet known."""
    resumed: bool = False

    def __str__(self) -> str:
        return "the stream's next batch"


class StreamReader(Reader):
    """Reads one shard of an iterable dataset, and reports a cursor with every batch."""

    def __init__(self, recipe: Recipe, venue: Venue, empty: Allocator) -> None:
        super().__init__(recipe, venue, empty)
        self.generators = Generators({})  # Generators that a stream holds are part of its own state.
        self.has_state = hasattr(self.dataset, "state_dict") and hasattr(self.dataset, "load_state_dict")
        self.shard = current.role.info.id if venue == "process" and current.role.info else 0
        self.shards = 0
        self.items: Iterator[Any] = iter(())
        self.cursor = FRESH
        self.memory = Memory({f"stream{number}": part for number, part in enumerate(all_parts(self.dataset))})
        self.watches = recipe.lives_on and not self.has_state
        self.at_start: Snapshot = {}

    def fill(self, reply: Reply, job: StreamJob) -> None:
        reply.salt = self.shard
        if job.start:
            if job.resumed and job.start["changed"]:
                self._recall(reply, job.start, job.shards)
            self.at_start = self.memory.snapshot() if self.watches else {}
            self._resume(reply, self._noted(job.start, self.at_start), job.shards)
        reply.place = job.place._replace(position=self.cursor["items"])
        with self._draws(reply).active() as scope:
            self.seeded(self.generators, reply, self._load, reply, job, scope)
        if self.watches and (self.cursor["batches"] == 1 or self.cursor["done"]):
            # Not at the next epoch's start, which would mistake the training loop's settings for the stream's memory.
            now = self.memory.snapshot()
            self.cursor = self.cursor | {"changed": sorted({*self.cursor["changed"], *differences(now, self.at_start)})}
            self.cursor = self._noted(self.cursor, now if self.cursor["done"] else self.at_start)
        reply.cursor, reply.shards = self.cursor, self.shards

    @staticmethod
    def _noted(cursor: Cursor, snapshot: Snapshot) -> Cursor:
        return cursor | {"memory": {name: snapshot[name] for name in cursor["changed"] if name in snapshot}}

    def _recall(self, reply: Reply, cursor: Cursor, shards: int) -> None:
        """Give a new copy of the stream what the old one remembered, with no more than one item of each epoch."""
        memory, place = cursor["memory"], reply.place
        now = self.memory.snapshot()
        lost = [name for name in differences(memory, now) if memory[name][0] != "value"]
        # A list that has grown is a log or a cache. Opening the stream would not refill it, and might half fill it.
        has_grown = any(now[name][2:] != memory[name][2:] for name in lost if name in now)
        reopens = not has_grown and any(name not in now or now[name][0] != "generator" for name in lost)
        if reopens:
            for epoch in range(place.epoch + cursor["done"]):  # This repeats a shuffle in place.
                reply.place = place._replace(epoch=epoch)
                with self._draws(reply).active() as scope:
                    scope.row = 0
                    self.seeded(self.generators, reply, next, self._open(shards), None)
            reply.place = place
        self.memory.restore(memory)
        now = self.memory.snapshot()
        wrong = differences(memory, now)
        if cursor["opening"] is not None and not cursor["done"]:
            # The replay will show whether the difference matters, unless opening has half filled something.
            wrong = [name for name in wrong if reopens and now.get(name, [])[2:] != memory[name][2:]]
        if wrong:
            raise ValueError(
                f"DataLoader: cannot resume, as the stream remembers earlier epochs in {wrong[0]}, which only reading "
                "them again would bring back. Give it state_dict and load_state_dict. To start the epoch again in "
                "whatever order it then has, set state['progress']['cursors'] to []."
            )

    def _resume(self, reply: Reply, cursor: Cursor, shards: int) -> None:
        self.cursor, self.items = cursor, self._open(shards)
        if cursor["own"] is not None:
            if not self.has_state:
                raise ValueError(
                    "DataLoader: the state was saved from a stream with a state_dict, but this "
                    f"{type(self.dataset).__name__} has none. Build the stream as it was then."
                )
            self.dataset.load_state_dict(copy.deepcopy(cursor["own"]))
            # Streams differ in what their state means after the end. Running off the end again leaves any of
            # them as it was.
            if cursor["done"] or not cursor["batches"]:
                self.seeded(self.generators, reply, list, self.items)
                self.items = self._open(shards)
        elif not cursor["done"]:
            for position in range(0, cursor["items"], self.recipe.batch_size):
                reply.place = reply.place._replace(position=position)
                with self._draws(reply).active() as scope:
                    items = self.seeded(self.generators, reply, list, self._next_items(scope))
                if len(items) < min(self.recipe.batch_size, cursor["items"] - position):
                    raise ValueError(
                        f"DataLoader: cannot resume by replay, as the stream ends after {position + len(items)} items "
                        f"and the state was saved after {cursor['items']}. Build the stream as it was then."
                    )
                # A state of version 1 has the checksum of one item.
                if not position and cursor["opening"] not in (None, checksum(items), checksum(items[:1])):
                    raise ValueError(
                        "DataLoader: cannot resume by replay, as the stream starts with other items than when the "
                        "state was saved. Give it state_dict and load_state_dict, for what it remembers or draws."
                    )

    def _open(self, expected: int) -> Iterator[Any]:
        first, rest, sharded = open_stream(self.dataset)
        role = current.role
        if not self.shards:
            self.shards = 1
            if self.venue == "process" and role.info:
                # The other workers start only once worker 0 has found that the stream shards itself.
                self.shards = role.info.num_workers if sharded or role.asked or self.shard else 1
                # A stream that asks too late is being read by this worker alone, and must hear so.
                role.info = replace(role.info, num_workers=self.shards)
        if expected not in (0, self.shards):
            raise ValueError(
                f"DataLoader: the state was saved from a stream in {expected} shard(s), but it now has "
                f"{self.shards}. A stream that shards itself resumes only with the same num_workers."
            )
        yield from chain(first, rest)

    def _draws(self, reply: Reply) -> Draws:
        return draws_at(reply.place, self.recipe.batch_size, "sample", lambda: self.shard)

    def _next_items(self, scope: Scope) -> Iterator[Any]:
        """Yield a batch's items, each read with its own draws in scope."""
        scope.row = 0
        for scope.row, item in enumerate(islice(self.items, self.recipe.batch_size), 1):
            yield item
        scope.row = None

    def _load(self, reply: Reply, job: StreamJob, scope: Scope) -> None:
        before, size, start = self.cursor, self.recipe.batch_size, perf_counter()
        if before["done"]:
            return
        samples: list[Any] = []
        collator = Collator(size, self.empty)
        try:
            self.probe.run(samples.extend, (self.place(collator, item) for item in self._next_items(scope)))
        except Exception as error:
            item = before["items"] + len(samples)
            error.add_note(f"DataLoader: raised by item {item} of {type(self.dataset).__name__}")
            raise
        done = len(samples) < size
        own = copy.deepcopy(self.dataset.state_dict()) if self.has_state and not done else before["own"]
        opening = before["opening"] if before["batches"] or self.has_state else checksum(samples)
        items = before["items"] + len(samples)
        self.cursor = before | {
            "batches": before["batches"] + 1,
            "items": items,
            "own": own,
            "done": done,
            "opening": opening,
        }
        reply.read, reply.size = perf_counter() - start, len(samples)
        if samples and not (done and self.recipe.drop_last):
            self.collate(reply, collator, samples, job)
