"""A pool takes jobs and gives back replies by ticket. This file has the ones that stay in the process."""

import contextlib
import itertools
import threading
import time
import weakref
from collections.abc import Callable, Collection
from queue import Empty, SimpleQueue
from typing import Any

import numpy as np

from flowdata.collate import Allocator
from flowdata.datasets import is_stream
from flowdata.readers import IndexReader, Reader, Recipe, Reply, Venue
from flowdata.streams import StreamReader
from flowdata.worker_info import WorkerInfo, become_worker, current

GRACE_SECONDS = 0.5  # How long a closing pool waits for its workers.


def make_reader(recipe: Recipe, venue: Venue, empty: Allocator = np.empty) -> Reader:
    return (StreamReader if is_stream(recipe.dataset) else IndexReader)(recipe, venue, empty)


class Pool:
    """Subclasses move the jobs (`_send`) and the replies (`_receive`, which passes them to `_arrived`)."""

    def __init__(self, size: int, timeout: float) -> None:
        self.size, self.timeout = size, timeout
        self.jobs: list[dict[int, Any]] = [{} for _ in range(size)]  # Each worker's unanswered jobs.
        self._replies: dict[int, Reply] = {}
        self._tickets = itertools.count()
        self._first_wanted = 0
        self.close: Callable[[], object] = lambda: None

    def submit(self, job: Any, worker: int | None = None) -> int:
        """Give `job` to a worker, by default the least busy, and return its ticket."""
        if worker is None:
            loads = list(map(len, self.jobs))
            worker = loads.index(min(loads))
        ticket = next(self._tickets)
        self.jobs[worker][ticket] = job
        self._send(worker, ticket, job)
        return ticket

    def collect(self, tickets: Collection[int]) -> tuple[int, Reply]:
        """Wait for the reply to any of `tickets`."""
        deadline = time.monotonic() + self.timeout
        if not self._replies.keys().isdisjoint(tickets):
            self._receive(0)  # Notices a dead worker even while there are batches in hand.
        while not (ready := [ticket for ticket in tickets if ticket in self._replies]):
            left = deadline - time.monotonic()
            if self.timeout and left <= 0:
                late = [f"worker {i} on {jobs[t]}" for i, jobs in enumerate(self.jobs) for t in tickets if t in jobs]
                raise WorkerTimeout(f"DataLoader timed out after {self.timeout:g} s, waiting for {late[0]}")
            self._receive(left if self.timeout else None)
        return ready[0], self._replies.pop(ready[0])

    def forget(self) -> None:
        """Drop the replies to all jobs so far, including those still to come."""
        self._replies.clear()
        self._first_wanted = next(self._tickets)

    def retire(self) -> None:
        """Close after a finished epoch. The workers are idle, and need not be gone when this returns."""
        self.close()

    def _arrived(self, worker: int, ticket: int, reply: Reply) -> None:
        del self.jobs[worker][ticket]
        if ticket >= self._first_wanted:
            self._replies[ticket] = reply

    def _send(self, worker: int, ticket: int, job: Any) -> None:
        raise NotImplementedError

    def _receive(self, timeout: float | None) -> None:
        raise NotImplementedError


class WorkerTimeout(RuntimeError, TimeoutError):
    """No batch came within `timeout`. It is a RuntimeError because torch raises one."""


class InlinePool(Pool):
    """Does a job when its reply is asked for."""

    def __init__(self, recipe: Recipe) -> None:
        super().__init__(1, 0)
        self.read = make_reader(recipe, "inline")

    def _send(self, worker: int, ticket: int, job: Any) -> None:
        pass

    def _receive(self, timeout: float | None) -> None:
        ticket, job = next(iter(self.jobs[0].items()))
        self._arrived(0, ticket, self.read(job))


class ThreadPool(Pool):
    """Workers that share the dataset. They pay off when reading releases the GIL."""

    def __init__(self, recipe: Recipe, seeds: list[int], timeout: float) -> None:
        super().__init__(len(seeds), timeout)
        self._inboxes: list[SimpleQueue[Any]] = [SimpleQueue() for _ in seeds]
        self._outbox: SimpleQueue[tuple[int, int, Reply]] = SimpleQueue()
        threads: list[threading.Thread] = []
        self.close = weakref.finalize(self, _stop_threads, threads, self._inboxes)
        for worker, seed in enumerate(seeds):
            args = (
                recipe,
                WorkerInfo(worker, self.size, seed, recipe.dataset),
                self._inboxes[worker],
                self._outbox,
            )
            threads.append(threading.Thread(target=_serve, args=args, name=f"flowdata-{worker}", daemon=True))
            threads[-1].start()

    def _send(self, worker: int, ticket: int, job: Any) -> None:
        self._inboxes[worker].put((ticket, job))

    def _receive(self, timeout: float | None) -> None:
        with contextlib.suppress(Empty):
            self._arrived(*self._outbox.get(timeout=timeout))


def start_worker(recipe: Recipe, info: WorkerInfo, venue: Venue, empty: Allocator = np.empty) -> Callable[[Any], Reply]:
    """Take on a worker's identity, run `worker_init_fn`, and return the function that does its jobs."""
    become_worker(info, whole_process=venue == "process")
    try:
        if recipe.worker_init_fn:
            recipe.worker_init_fn(info.id)
    except Exception as error:
        error.add_note("DataLoader: raised by worker_init_fn")
        raise
    current.role.asked_in_init = current.role.asked > 0
    return make_reader(recipe, venue, empty)


def _serve(recipe: Recipe, info: WorkerInfo, inbox: SimpleQueue[Any], outbox: SimpleQueue[Any]) -> None:
    read = None
    for ticket, job in iter(inbox.get, None):
        try:
            read = read or start_worker(recipe, info, "thread")
            outbox.put((info.id, ticket, read(job)))
        except BaseException as error:  # Even SystemExit: a silent end would leave the loader waiting.
            outbox.put((info.id, ticket, Reply(job.place, error=error)))


def _stop_threads(threads: list[threading.Thread], inboxes: list[SimpleQueue[Any]]) -> None:
    for inbox in inboxes:
        with contextlib.suppress(Empty):
            while True:
                inbox.get_nowait()
        inbox.put(None)
    deadline = time.monotonic() + GRACE_SECONDS
    for thread in threads:
        if thread is not threading.current_thread():  # The garbage collector may call us on any thread.
            thread.join(max(0, deadline - time.monotonic()))
