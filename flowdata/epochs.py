"""An epoch keeps a bounded number of jobs in a pool, and records progress as it hands their replies on."""

from collections import deque
from collections.abc import Iterator
from itertools import islice

from flowdata.order import Planned
from flowdata.pools import InlinePool, Pool
from flowdata.readers import Cursor, IndexJob, Reply
from flowdata.seeding import Place
from flowdata.state import Progress
from flowdata.streams import FRESH, StreamJob


def index_epoch(
    pool: Pool, plan: Iterator[Planned], seed: int, progress: Progress, depth: int, in_order: bool
) -> Iterator[Reply]:
    """Start the workers on a map-style dataset's planned batches, and return their replies."""
    epoch, delivered = progress.epoch, set(progress.ahead)
    jobs = (
        (number, IndexJob(Place(seed, epoch, position), indices))
        for number, position, indices in plan
        if number not in delivered
    )

    def pooled(numbers: dict[int, int]) -> Iterator[tuple[int, Reply]]:
        while numbers:
            ticket, reply = pool.collect([next(iter(numbers))] if in_order else numbers)
            numbers.update({pool.submit(job): number for number, job in islice(jobs, 1)})
            yield numbers.pop(ticket), reply

    def recorded(replies: Iterator[tuple[int, Reply]]) -> Iterator[Reply]:
        for number, reply in replies:
            if reply.error:  # A state saved now tries this batch again. Asking for the next one gives it up.
                yield reply
                progress.deliver(number)
            else:
                progress.deliver(number)
                yield reply

    if isinstance(pool, InlinePool):
        return recorded((number, pool.read(job)) for number, job in jobs)
    return recorded(pooled({pool.submit(job): number for number, job in islice(jobs, depth * pool.size)}))


def stream_epoch(
    pool: Pool, seed: int, progress: Progress, resumed: bool, depth: int, in_order: bool
) -> Iterator[Reply]:
    """Start worker 0 on a stream, and the others if it shards itself. Shards take turns."""
    place, cursors = Place(seed, progress.epoch, 0), progress.cursors
    tickets: dict[int, deque[int]] = {}
    started = 0

    def start_shards() -> None:
        nonlocal started
        for shard in range(started, max(len(cursors), 1)):
            cursor = cursors[shard] if cursors else FRESH
            # Unless it is resumed, the stream is where the last epoch left it, and must not be given its state again.
            first = StreamJob(place, cursor if resumed else cursor | {"own": None}, len(cursors), resumed)
            tickets[shard] = deque(pool.submit(job, shard) for job in [first, *[StreamJob(place)] * (depth - 1)])
            started += 1

    def replies() -> Iterator[Reply]:
        while tickets:
            turn = min(tickets, key=lambda shard: cursors[shard]["batches"] if cursors else 0)
            heads = {queue[0]: shard for shard, queue in tickets.items() if shard == turn or not in_order}
            ticket, reply = pool.collect(heads)
            if reply.cursor is None:  # What a stream does after an error is anyone's guess.
                raise reply.error or AssertionError
            shard = heads[ticket]
            cursors.extend([FRESH] * (reply.shards - len(cursors)))
            cursors[shard] = reply.cursor
            start_shards()
            tickets[shard].popleft()
            if reply.cursor["done"]:
                del tickets[shard]
            else:
                tickets[shard].append(pool.submit(StreamJob(place), shard))
            yield reply

    start_shards()
    return replies()


def carried_over(cursors: list[Cursor]) -> list[Cursor]:
    """Return the cursors that bring a new copy of a stream to where this epoch has left the old one."""
    if all(cursor["own"] is None and not cursor["changed"] for cursor in cursors):
        return []
    return [FRESH | {"own": each["own"], "changed": each["changed"], "memory": each["memory"]} for each in cursors]


def broken_off(cursors: list[Cursor]) -> list[Cursor]:
    """Return the cursors that follow an unfinished epoch. Only the stream's reader knows what it holds by now."""
    if not any(cursor["changed"] for cursor in cursors):
        return []
    return [
        FRESH | {"changed": each["changed"], "memory": {name: ["unknown", None] for name in each["changed"]}}
        for each in cursors
    ]
