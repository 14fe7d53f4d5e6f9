"""What a worker tells user code about itself. Asking is also how a stream shows that it shards itself."""

import threading
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import Any


@dataclass(frozen=True)
class WorkerInfo:
    """One worker's number, the number of workers, a seed of its own, and its copy of the dataset."""

    id: int
    num_workers: int
    seed: int
    dataset: Any = field(repr=False)


class _Identity(threading.local):
    info: WorkerInfo | None = None
    asked = 0
    asked_in_init = False


identity = _Identity()
"""A worker thread's own record."""


def get_worker_info() -> WorkerInfo | None:
    """Describe the worker that is calling, or return None outside a worker."""
    identity.asked += 1
    return identity.info


def this_workers_share(stream: Iterable[Any]) -> Iterator[Any]:
    """Yield all of a stream that shards itself. Any other is left to worker 0."""
    asked = identity.asked
    items = iter(stream)
    first = list(islice(items, 1))
    if identity.info is None or identity.info.id == 0 or identity.asked_in_init or identity.asked > asked:
        yield from first
        yield from items
