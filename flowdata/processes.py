"""Worker processes, each on one duplex pipe. Either side learns of the other's death when it closes."""

import contextlib
import gc
import io
import multiprocessing
import os
import pickle
import signal
import sys
import threading
import time
import weakref
from collections.abc import Callable
from multiprocessing.connection import Connection, wait
from queue import SimpleQueue
from typing import Any, NoReturn

from flowdata.collate import LARGE_BYTES
from flowdata.pickling import Parcel, ReplyPickler, note_traceback
from flowdata.pools import GRACE_SECONDS, Pool, start_worker
from flowdata.readers import Recipe, Reply
from flowdata.seeding import Generators
from flowdata.slots import Borrower, Lender, NewSlot
from flowdata.worker_info import WorkerInfo, answer_for_torch

# A pipe closes only when every copy of its end has, so forked children must drop the copies they inherit.
_private_ends: weakref.WeakSet[Connection] = weakref.WeakSet()
if sys.platform != "win32":
    os.register_at_fork(after_in_child=lambda: [end.close() for end in _private_ends])  # type: ignore[func-returns-value]


class ProcessPool(Pool):
    """Workers with their own copies of the dataset."""

    def __init__(self, recipe: Recipe, seeds: list[int], timeout: float, context: Any) -> None:
        super().__init__(len(seeds), timeout)
        if context is None or isinstance(context, str):
            context = multiprocessing.get_context(context)
        self._lines: list[Connection] = []
        self._processes: list[Any] = []
        self._borrowers: list[Borrower] = []
        self.close = weakref.finalize(self, _stop, os.getpid(), self._processes, self._lines, self._borrowers)
        try:
            for worker, seed in enumerate(seeds):
                ours, theirs = context.Pipe()
                _private_ends.add(ours)
                self._lines.append(ours)
                self._borrowers.append(Borrower(ours))
                args = Parcel(recipe), (worker, self.size, seed), theirs
                process = context.Process(target=_serve, args=args, name=f"flowdata-{worker}", daemon=True)
                with theirs:
                    process.start()
                self._processes.append(process)
        except BaseException:
            self.close()
            raise

    def _send(self, worker: int, ticket: int, job: Any) -> None:
        message = pickle.dumps((ticket, job, self._borrowers[worker].released()), 5)
        with contextlib.suppress(ConnectionError):  # `_receive` will find the worker dead.
            self._lines[worker].send_bytes(message)

    def _receive(self, timeout: float | None) -> None:
        ready = wait(self._lines, timeout)
        for worker, line in enumerate(self._lines):
            if line in ready:
                self._receive_from(worker)

    def _receive_from(self, worker: int) -> None:
        borrower = self._borrowers[worker]
        try:
            message = self._lines[worker].recv()
        except (EOFError, OSError):
            self._report_death(worker)
        if isinstance(message, NewSlot):
            with contextlib.suppress(EOFError, ConnectionError):  # The next read finds the worker dead.
                borrower.accept(message)
            return
        ticket, pickled, loans, seconds = message
        start = time.perf_counter()
        buffers: list[Any] = [borrower.borrow(*loan) for loan in loans]
        reply = pickle.loads(buffers.pop() if pickled is None else pickled, buffers=buffers)
        reply.transfer = seconds + time.perf_counter() - start
        self._arrived(worker, ticket, reply)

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
        raise RuntimeError(
            f"DataLoader worker {worker} (pid {process.pid}) {fate} while {doing}. {advice}"
        ) from None


def _stop(owner: int, processes: list[Any], lines: list[Connection], borrowers: list[Borrower]) -> None:
    if os.getpid() != owner:
        return
    for line in lines:
        line.close()
    borrowers.clear()
    deadline = time.monotonic() + GRACE_SECONDS
    for process in processes:
        process.join(max(0, deadline - time.monotonic()))
        process.kill()
        process.join()
        process.close()


def _serve(parcel: Parcel, identity: tuple[int, int, int], line: Connection) -> None:
    """A worker's life: do jobs until the pipe closes."""
    _detach_from_parent(line)
    lender = Lender(line)
    inbox: SimpleQueue[bytes] = SimpleQueue()
    threading.Thread(target=_listen, args=(line, inbox), daemon=True).start()
    recipe, original_id = parcel.open()
    info = WorkerInfo(*identity, recipe.dataset)
    Generators({}).seed(info.seed)
    read, torch_knows = None, False
    with contextlib.suppress(ConnectionError):
        for message in iter(inbox.get, b""):
            ticket, job, released = pickle.loads(message)
            lender.reclaim(released)
            torch_knows = torch_knows or answer_for_torch()
            try:
                read = read or start_worker(recipe, info, "process", lender.empty)
                packed = _pack(read(job), info.id, lender, original_id)
            except Exception as error:
                packed = _pack(Reply(job.place, error=error), info.id, lender, original_id)
            line.send_bytes(pickle.dumps((ticket, *packed), 5))


def _detach_from_parent(line: Connection) -> None:
    _private_ends.add(line)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the whole group; the loader decides.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # An inherited handler might write a checkpoint.
    gc.freeze()  # Collecting inherited objects would copy every page that holds one.


def _die_with_parent() -> None:
    """Have the kernel kill this process, for `_listen` cannot act while C code holds the GIL."""
    if sys.platform == "linux" and (parent := multiprocessing.parent_process()):
        import fcntl

        fcntl.fcntl(parent.sentinel, fcntl.F_SETOWN, os.getpid())
        fcntl.fcntl(parent.sentinel, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(parent.sentinel, fcntl.F_SETFL, os.O_ASYNC)


def _listen(line: Connection, inbox: SimpleQueue[bytes]) -> None:
    """Keep the pipe drained, so that the two sides are never both stuck sending."""
    with contextlib.suppress(EOFError, OSError):
        message = line.recv_bytes()
        _die_with_parent()  # Not sooner: the start-up data is written to the same pipe that this watches.
        while True:
            inbox.put(message)
            message = line.recv_bytes()
    inbox.put(b"")
    time.sleep(GRACE_SECONDS)
    os._exit(0)


def _pack(
    reply: Reply, worker: int, lender: Lender, original_id: Callable[[type], int | None]
) -> tuple[Any, ...]:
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
        ReplyPickler(file, original_id, stays_in_pickle).dump(reply)
    except Exception as error:
        lender.reclaim([number for number, _ in loans])
        error.add_note("DataLoader: a batch must be picklable to leave a worker process")
        raise
    pickled = file.getvalue()
    # A long pickle would fill the pipe and stall the worker until the training loop came to read it.
    in_pipe = len(pickled) < LARGE_BYTES or stays_in_pickle(pickle.PickleBuffer(pickled))
    return pickled if in_pipe else None, loans, time.perf_counter() - start
