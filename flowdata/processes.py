"""Worker processes, each on one duplex pipe. Either side learns of the other's death when it closes."""

import contextlib
import gc
import io
import multiprocessing
import operator
import os
import pickle
import select
import signal
import sys
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any, NoReturn

import numpy as np

from flowdata.pickling import Parcel, ReplyPickler, note_traceback
from flowdata.pools import GRACE_SECONDS, Pool, start_worker
from flowdata.readers import IndexJob, Recipe, Reply
from flowdata.seeding import Generators, Place
from flowdata.slots import SLOT_BYTES, Borrower, Lender, NewSlot
from flowdata.worker_info import WorkerInfo, answer_for_torch

_PIPE_BYTES = 1 << 16 if sys.platform == "linux" else 1 << 12  # Well under what a pipe buffers.
_MESSAGE_OVERHEAD = 512
_UNGUARDED = (
    "DataLoader: a worker ended while it imported the main script. "
    'Put the code that the script runs under `if __name__ == "__main__":`'
)
# A reply travels as a plain tuple: each class in a pickle costs an import on both sides.
_other_fields = operator.attrgetter(*Reply.__match_args__[1:])

# A pipe closes only when every copy of its end has, so forked children must drop the copies they inherit.
_private_ends: weakref.WeakSet[Connection] = weakref.WeakSet()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: [end.close() for end in _private_ends])  # type: ignore[func-returns-value]


class ProcessPool(Pool):
    """Workers with their own copies of the dataset."""

    def __init__(self, recipe: Recipe, seeds: list[int], timeout: float, context: Any) -> None:
        super().__init__(len(seeds), timeout)
        if context is None or isinstance(context, str):
            context = multiprocessing.get_context(context)
        self._next_drain = 0.0
        self._processes: list[Any] = []
        self._channels: list[_Channel] = []
        self.close = weakref.finalize(self, _stop, os.getpid(), self._processes, self._channels)
        parcel = Parcel(recipe)
        try:
            for worker, seed in enumerate(seeds):
                ours, theirs = context.Pipe()
                _private_ends.add(ours)
                self._channels.append(_Channel(ours))
                args = parcel, (worker, self.size, seed), theirs
                process = context.Process(target=_serve, args=args, name=f"flowdata-{worker}", daemon=True)
                with theirs:
                    process.start()
                self._processes.append(process)
        except BaseException as error:
            if isinstance(error, ConnectionError | EOFError):
                error.add_note(_UNGUARDED)
            self.close()
            raise
        finally:
            parcel.stock.close()
        self._wait = _waiter([channel.line for channel in self._channels])

    def retire(self) -> None:
        # The kernel takes milliseconds to tear down a fork of a large process, and training need not wait for it.
        leaving = self._processes.copy()
        self._processes.clear()
        # Not a daemon: at exit, multiprocessing would terminate the workers before they had flushed their output.
        threading.Thread(target=_reap, args=(leaving,), name="flowdata-reaper", daemon=False).start()
        self.close()  # Last, as starting a thread waits for a core, and the leaving workers take them all.

    def _send(self, worker: int, ticket: int, job: Any) -> None:
        self._channels[worker].send(ticket, job)

    def _receive(self, timeout: float | None) -> None:
        while ready := self._wait(timeout):
            for worker, channel in enumerate(self._channels):
                try:
                    answer = worker in ready and channel.receive()
                except _PipeClosed:
                    self._report_death(worker)
                if answer:
                    self._arrived(worker, *answer)
            # A death shows only behind the worker's last replies, so every so often read all there is.
            if time.monotonic() < self._next_drain:
                return
            timeout = 0
        self._next_drain = time.monotonic() + 0.1

    def _report_death(self, worker: int) -> NoReturn:
        process = self._processes[worker]
        process.join(1)
        code = process.exitcode or 0
        names = {-number: number.name for number in signal.Signals}
        fate = f"was killed by {names.get(code, -code)}" if code < 0 else f"exited with code {code}"
        doing = next((f"loading {job}" for job in self.jobs[worker].values()), "idle")
        advice = "Run with num_workers=0 to see the cause."
        if names.get(code) == "SIGKILL":
            advice = "If memory ran out, lower num_workers, prefetch_factor or batch_size."
        raise RuntimeError(f"DataLoader worker {worker} (pid {process.pid}) {fate} while {doing}. {advice}") from None


def _waiter(lines: list[Connection]) -> Callable[[float | None], list[int]]:
    """Return a function that waits until some lines can be read, and gives their numbers."""
    if sys.platform == "win32":
        return lambda timeout: [lines.index(line) for line in multiprocessing.connection.wait(lines, timeout)]
    # `multiprocessing.connection.wait` would build a selector for every batch.
    poll, numbers = select.poll(), {line.fileno(): number for number, line in enumerate(lines)}
    for line in lines:
        poll.register(line, select.POLLIN)
    return lambda timeout: [numbers[descriptor] for descriptor, _ in poll.poll(timeout and timeout * 1000)]


class _PipeClosed(Exception):
    pass


class _Channel:
    """The training process's end of one worker's pipe."""

    def __init__(self, line: Connection) -> None:
        self.line, self.borrower = line, Borrower(line)
        self.unsent: deque[bytes] = deque()
        self.unanswered: deque[int] = deque()  # The sizes of the messages.

    def send(self, ticket: int, job: Any) -> None:
        self.unsent.append(pickle.dumps((ticket, _plain(job), self.borrower.released()), 5))
        self._flush()

    def _flush(self) -> None:
        # Behind the job in hand, send only what the pipe can hold: the worker may be stuck sending to us.
        while self.unsent:
            size = len(self.unsent[0]) + _MESSAGE_OVERHEAD
            if self.unanswered and sum(self.unanswered) - self.unanswered[0] + size > _PIPE_BYTES:
                return
            self.unanswered.append(size)
            with contextlib.suppress(ConnectionError):  # `receive` will find the worker dead.
                self.line.send_bytes(self.unsent.popleft())

    def receive(self) -> tuple[int, Reply] | None:
        try:
            message = pickle.loads(self.line.recv_bytes())
        except (EOFError, OSError):
            raise _PipeClosed from None
        if isinstance(message, NewSlot):
            self.borrower.accept(message)
            return None
        self.unanswered.popleft()
        self._flush()
        ticket, pickled, loans, seconds = message
        start = time.perf_counter()
        buffers: list[Any] = [self.borrower.borrow(*loan) for loan in loans]
        place, *rest = pickle.loads(buffers.pop() if pickled is None else pickled, buffers=buffers)
        reply = Reply(Place(*place), *rest)
        reply.transfer = seconds + time.perf_counter() - start
        return ticket, reply


def _plain(job: Any) -> Any:
    """The usual job as a plain tuple, for the same reason as a reply."""
    indices = getattr(job, "indices", None)
    if type(indices) is np.ndarray and indices.dtype == np.int64 and indices.ndim == 1:
        return tuple(job.place), bytearray(indices.tobytes())
    return job


def _stop(owner: int, processes: list[Any], channels: list[_Channel]) -> None:
    if os.getpid() != owner:
        return
    while channels:
        line = channels.pop().line
        _private_ends.discard(line)  # Else another thread's fork might close the descriptor's next owner.
        line.close()
    _reap(processes)
    processes.clear()


def _reap(processes: list[Any]) -> None:
    deadline = time.monotonic() + GRACE_SECONDS
    for process in processes:
        process.join(max(0, deadline - time.monotonic()))
        process.kill()
        process.join()


def _serve(parcel: Parcel, identity: tuple[int, int, int], line: Connection) -> None:
    """A worker's life: do jobs until the pipe closes."""
    _private_ends.add(line)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the whole group; the loader decides.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # An inherited handler might write a checkpoint.
    gc.freeze()  # Collecting inherited objects would copy every page that holds one.
    recipe, original_id = parcel.open()
    line.poll(None)  # By now the parent has finished writing to the start-up pipe, which is watched next.
    _die_with_parent()
    lender = Lender(line)
    info = WorkerInfo(*identity, recipe.dataset)
    Generators({}).seed(info.seed)  # `worker_init_fn` may read it back as `torch.initial_seed()`.
    read, torch_knows = None, False
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            ticket, job, released = pickle.loads(line.recv_bytes())
            if type(job) is tuple:
                job = IndexJob(Place(*job[0]), np.frombuffer(job[1], np.int64))
            lender.reclaim(released)
            torch_knows = torch_knows or answer_for_torch()
            try:
                read = read or start_worker(recipe, info, "process", lender.empty)
                packed = _pack(read(job), info.id, lender, original_id)
            except Exception as error:
                packed = _pack(Reply(job.place, error=error), info.id, lender, original_id)
            line.send_bytes(pickle.dumps((ticket, *packed), 5))


def _die_with_parent() -> None:
    parent: Any = multiprocessing.parent_process()
    if sys.platform == "linux":
        import fcntl

        # The kernel sends the signal when the pipe closes, so this works even while C code holds the GIL.
        fcntl.fcntl(parent.sentinel, fcntl.F_SETOWN, os.getpid())
        fcntl.fcntl(parent.sentinel, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(parent.sentinel, fcntl.F_SETFL, os.O_ASYNC)
        if not parent.is_alive():
            os._exit(0)
    else:
        threading.Thread(target=lambda: parent.join() or os._exit(0), daemon=True).start()


def _pack(reply: Reply, worker: int, lender: Lender, original_id: Callable[[type], int | None]) -> tuple[Any, ...]:
    """Return the pickle (None if it is the last loan), the slots on loan, and the seconds that this took."""
    start, file = time.perf_counter(), io.BytesIO()
    loans: list[tuple[int, int]] = []

    def stays_in_pickle(buffer: pickle.PickleBuffer) -> bool:
        if loan := lender.lend(buffer):
            loans.append(loan)
        return loan is None

    if reply.error:
        note_traceback(reply.error, worker)
    try:
        ReplyPickler(file, original_id, stays_in_pickle).dump((tuple(reply.place), *_other_fields(reply)))
    except Exception as error:
        lender.reclaim([number for number, _ in loans])
        error.add_note("DataLoader: a batch must be picklable to leave a worker process")
        raise
    pickled = file.getvalue()
    # A long pickle would fill the pipe and stall the worker until the training loop came to read it.
    in_pipe = len(pickled) < SLOT_BYTES or stays_in_pickle(pickle.PickleBuffer(pickled))
    return pickled if in_pipe else None, loans, time.perf_counter() - start
