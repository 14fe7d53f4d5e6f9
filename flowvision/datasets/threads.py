"""Shares one batch's work among this process's part of the cores.

Between batches the threads wait here, as starting one takes a good part of an image's time. They end before a fork.
"""

import os
import sys
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from threading import main_thread
from time import thread_time
from typing import Any

from flowdata.worker_info import current

_WORTH_A_THREAD = 150e-6  # Seconds of work per item. Below this, threads lose more in passing the GIL around.
_AHEAD = 2  # How many results each thread may have waiting. One decoded photograph can be tens of megabytes.
_idle: deque[tuple[int, ThreadPoolExecutor]] = deque(maxlen=1)


def free_cores() -> int:
    """Return the number of cores open to this process, divided among the loader's workers if it is one."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    theirs = sys.modules.get("torch.utils.data")
    # Not our `get_worker_info`: a stream that has called it counts as sharding itself.
    worker = current.role.info or (theirs and theirs.get_worker_info())
    return max(1, cores // worker.num_workers) if worker else cores


class Threads:
    """Ordered maps that use threads unless the last batch's items proved too quick for them."""

    def __init__(self) -> None:
        self._quick = False

    def map[T](self, function: Callable[[Any], T], items: Iterable[Any]) -> list[T]:
        """Return all the results. The calling thread works too."""
        waiting = deque(enumerate(items))
        results: list[Any] = [None] * len(waiting)

        def work() -> float:
            start = thread_time()
            try:
                while (job := _take(waiting)) is not None:
                    results[job[0]] = function(job[1])
            finally:
                waiting.clear()  # After an error or Ctrl-C, the other threads stop too.
            return thread_time() - start

        if (count := self._count(len(results))) == 1:
            seconds = work()
        else:
            with _pool_of(count) as pool:
                helpers = [pool.submit(work) for _ in range(count - 1)]
                seconds = work() + sum(helper.result() for helper in helpers)
        self._quick = seconds < _WORTH_A_THREAD * len(results)
        return results

    def ahead[T](self, function: Callable[[Any], T], items: Sequence[Any]) -> Generator[T, None, None]:
        """Yield the results, and work on the next few while the calling thread uses one."""
        seconds = []

        def timed(item: Any) -> T:
            start = thread_time()
            result = function(item)
            seconds.append(thread_time() - start)
            return result

        if (count := self._count(len(items))) == 1:
            yield from map(timed, items)
        else:
            with _pool_of(count) as pool:
                started: deque[Future[T]] = deque()
                for item in items:
                    started.append(pool.submit(timed, item))
                    if len(started) > _AHEAD * count:
                        yield started.popleft().result()
                while started:
                    yield started.popleft().result()
        self._quick = sum(seconds) < _WORTH_A_THREAD * len(items)

    def _count(self, items: int) -> int:
        # Once the main thread has ended, a pool takes no more work.
        return 1 if self._quick or items < 2 or not main_thread().is_alive() else min(items, free_cores())


@contextmanager
def _pool_of(count: int) -> Iterator[ThreadPoolExecutor]:
    """Lend a pool to one batch. It is kept for the next unless this one fails, or is broken off."""
    size, pool = _take(_idle) or (0, None)
    if pool is None or size != count:
        pool = ThreadPoolExecutor(count, "flowvision")
    try:
        yield pool
    except BaseException:
        pool.shutdown(cancel_futures=True)
        raise
    _idle.append((count, pool))


def _end_idle_threads() -> None:
    while idle := _take(_idle):
        idle[1].shutdown()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_end_idle_threads, after_in_child=_idle.clear)


def _take[T](waiting: deque[T]) -> T | None:
    try:
        return waiting.popleft()
    except IndexError:
        return None
