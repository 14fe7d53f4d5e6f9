"""What a worker tells user code about itself. Asking is also how a stream shows that it shards itself."""

import sys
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


@dataclass
class Role:
    """A worker's identity, and who has asked for it."""

    info: WorkerInfo | None = None
    asked: int = 0
    asked_in_init: bool = False
    asked_at_opening: int = 0
    """What `asked` was when the latest stream was opened."""
    sharded_streams: set[int] = field(default_factory=set)


class _Current(threading.local):
    role = Role()  # The class holds the process's role, which a worker thread hides with its own.


current = _Current()


def get_worker_info() -> WorkerInfo | None:
    """Describe the worker that is calling, or return None outside a worker."""
    current.role.asked += 1
    return current.role.info


def become_worker(info: WorkerInfo, whole_process: bool) -> None:
    current.role = Role(info)
    if whole_process:
        _Current.role = current.role


def answer_for_torch() -> bool:
    """Make this worker process one of torch's too, and say whether torch was there to be told."""
    if data := sys.modules.get("torch.utils.data"):
        sys.modules["torch"].set_num_threads(1)
        # User code has imported the function by name, so only a change to its body reaches every caller.
        data.get_worker_info.__code__ = _torch_get_worker_info.__code__
        data.ChainDataset.__iter__ = this_workers_share
    return data is not None


def _torch_get_worker_info() -> Any:  # Runs with the globals of torch's module.
    import sys

    # Told that it is in a worker, torch's collation would allocate in /dev/shm, only for us to copy it out.
    if sys._getframe(1).f_globals.get("__name__") == "torch.utils.data._utils.collate":
        return None
    return sys.modules["flowdata"].get_worker_info()


def open_stream(stream: Iterable[Any]) -> tuple[list[Any], Iterator[Any], bool]:
    """Return a stream's first item in a list, the rest, and whether it shards itself."""
    role = current.role
    asked = role.asked_at_opening = role.asked
    items = (item for item in stream)  # A stream may be its own iterator, and rewind at every `iter`.
    first = list(islice(items, 1))
    if role.info and (role.asked_in_init or role.asked > asked):
        role.sharded_streams.add(id(stream))  # It may remember the answer, and not ask in later epochs.
    return first, items, id(stream) in role.sharded_streams


def this_workers_share(chain: Any) -> Iterator[Any]:
    """Iterate a ChainDataset. A stream in it that does not shard itself is left to worker 0."""
    role = current.role
    is_wrapped = role.asked > role.asked_at_opening  # By a stream that takes its own share of the whole chain.
    for stream in chain.datasets:
        first, rest, sharded = open_stream(stream)
        if sharded or is_wrapped or role.info is None or role.info.id == 0:
            yield from first
            yield from rest
