"""Workers start under every method, and leave nothing behind however the run ends."""

import contextlib
import multiprocessing
import os
import pickle
import re
import signal
import subprocess
import sys
import textwrap
import threading
import time
from multiprocessing.connection import Connection
from pathlib import Path

import numpy as np
import pytest

from flowdata import DataLoader
from flowdata.stock import Stock
from tests.flowdata.fixtures import (
    Calls,
    all_end_within,
    mapped_slots,
    run_python,
    start_python,
    wait_for_retired_workers,
)

pytestmark = pytest.mark.usefixtures("no_leftovers")

NOTEBOOK = """
    import collections, multiprocessing, sys
    from flowdata import DataLoader

    Sample = collections.namedtuple("Sample", "number")
    class BadSample(Exception): ...
    class Squares:
        def __init__(self, transform, reads):
            self.transform, self.reads = transform, reads
        def __len__(self):
            return 4
        def __getitem__(self, index):
            with self.reads.get_lock():
                self.reads.value += 1
            if index == 3:
                raise BadSample
            return Sample(self.transform(index))

    context = multiprocessing.get_context(sys.argv[1])
    dataset, method = Squares(lambda x: x * x, context.Value("i")), Sample._asdict
    batches = iter(DataLoader(dataset, 3, num_workers=1, multiprocessing_context=context))
    batch = next(batches)
    assert type(batch) is Sample and Sample._asdict is method
    try:
        next(batches)
    except BadSample:
        print(batch.number, dataset.reads.value)
"""

# Each worker gives its pid with its first batch, and then hangs in C code that holds the GIL.
HANGS = """
    import os, re, signal, sys, numpy as np
    from flowdata import DataLoader

    class Hangs:
        def __len__(self):
            return 100
        def __getitem__(self, index):
            if index > 1:
                re.match("(a+)+b", "a" * 99)
            return np.full(100_000, os.getpid())

    signal.signal(signal.SIGINT, signal.default_int_handler)
    batches = iter(DataLoader(Hangs(), num_workers=2, multiprocessing_context=sys.argv[1]))
    print(next(batches)[0, 0], next(batches)[0, 0], flush=True)
    if sys.argv[2] == "wait":
        next(batches)
"""


def worker_pids():
    return {process.pid for process in multiprocessing.active_children()}


def stalls_after(index):
    return Calls(100, lambda i: np.full(100_000, time.sleep(60 * (i > index)) or os.getpid()))


@pytest.mark.parametrize("method", ["fork", "forkserver", "spawn"])
def test_lambdas_and_notebook_classes(method):
    assert run_python(NOTEBOOK, method) == "[0 1 4] 4\n"


@pytest.mark.parametrize(
    ("die", "fate"),
    [(lambda: os.kill(os.getpid(), signal.SIGKILL), "killed by SIGKILL"), (lambda: os._exit(3), "code 3")],
)
def test_a_dead_worker_is_reported_at_once_even_behind_a_slow_one(die, fate):
    batches = iter(DataLoader(Calls(8, lambda i: die() if i == 3 else time.sleep(60 * (i < 2))), 2, num_workers=2))
    start = time.monotonic()
    with pytest.raises(RuntimeError, match=rf"worker 1 .*{fate} while loading indices \[2, 3\]"):
        next(batches)
    assert time.monotonic() - start < 2
    assert not worker_pids()


def test_break_leaves_nothing():
    list(DataLoader([0], num_workers=1))  # Under forkserver, this starts a server that stays.
    wait_for_retired_workers()
    descriptors, slots = os.listdir("/proc/self/fd"), mapped_slots()
    for _batch in DataLoader(stalls_after(0), num_workers=2):
        pids, start = worker_pids(), time.monotonic()
        assert (len(pids), mapped_slots()) == (2, slots + 1)
        break
    del _batch
    assert time.monotonic() - start < 2
    assert all_end_within(0, pids)
    assert (len(os.listdir("/proc/self/fd")), mapped_slots()) == (len(descriptors), slots)


@pytest.mark.parametrize("lingers", [False, True])
def test_a_finished_epoch_leaves_nothing_not_even_a_zombie(lingers):
    def start_thread(worker):  # A process does not exit while this runs.
        threading.Thread(target=time.sleep, args=(60 * lingers,)).start()

    descriptors = set(os.listdir("/proc/self/fd"))
    pids = {
        int(batch[0])
        for batch in DataLoader(Calls(4, lambda _: os.getpid()), num_workers=2, worker_init_fn=start_thread)
    }
    assert len(pids) == 2
    wait_for_retired_workers()
    assert not any(Path(f"/proc/{pid}").exists() for pid in pids)
    assert set(os.listdir("/proc/self/fd")) <= descriptors


def test_closing_an_iterator_ends_its_workers():
    batches = iter(DataLoader(stalls_after(0), num_workers=2))
    pids = worker_pids()
    batches.close()
    assert len(pids) == 2
    assert all_end_within(0, pids)


def test_a_timeout_leaves_nothing():
    batches = iter(DataLoader(stalls_after(-1), num_workers=2, timeout=0.1, persistent_workers=True))
    pids = worker_pids()
    with pytest.raises(RuntimeError, match=r"timed out after 0.1 s.*indices \[0\]"):
        next(batches)
    assert len(pids) == 2
    assert all_end_within(0, pids)


@pytest.mark.parametrize(
    ("method", "ending"),
    [("fork", "exit"), ("fork", "ctrl-c"), ("fork", "kill"), ("forkserver", "kill"), ("spawn", "kill")],
)
def test_the_parents_end_leaves_nothing(method, ending):
    action = "exit" if ending == "exit" else "wait"
    with start_python(HANGS, method, action, stderr=subprocess.PIPE, start_new_session=True) as parent:
        pids = set(map(int, parent.stdout.readline().split()))
        try:
            assert len(pids) == 2
            assert not any("/dev/shm" in Path(f"/proc/{pid}/maps").read_text() for pid in pids if action == "wait")
            if ending == "ctrl-c":
                os.killpg(parent.pid, signal.SIGINT)
            elif ending == "kill":
                parent.kill()
            assert all_end_within(2, pids)
            errors = parent.stderr.read()
            assert errors.count("Traceback") == errors.count("KeyboardInterrupt\n") == (ending == "ctrl-c")
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(parent.pid, signal.SIGKILL)


def test_an_interrupt_stops_the_workers_while_the_iterator_lives():
    def interrupt(batch):
        raise KeyboardInterrupt

    batches = iter(DataLoader(range(9), num_workers=2, batch_transform=interrupt))
    with pytest.raises(KeyboardInterrupt):
        next(batches)
    assert not worker_pids()


def test_persistent_workers_outlive_a_break_but_not_the_loader():
    loader = DataLoader(range(12), 2, num_workers=2, persistent_workers=True)
    next(iter(loader))
    pids = worker_pids()
    assert np.concatenate(list(loader)).tolist() == list(range(12))
    assert len(pids) == 2
    assert worker_pids() == pids
    del loader
    assert all_end_within(0, pids)


def test_long_jobs_and_long_replies_do_not_deadlock():
    loader = DataLoader(range(400_000), 100_000, num_workers=1, collate_fn=list, timeout=60)
    assert [batch[-1] for batch in loader] == [99_999, 199_999, 299_999, 399_999]


def test_a_death_is_reported_before_the_batches_already_sent():
    dataset = Calls(9, lambda index: index if index < 3 else os._exit(1))
    batches = iter(DataLoader(dataset, num_workers=1, prefetch_factor=4))
    assert all_end_within(60, worker_pids())
    with pytest.raises(RuntimeError, match=r"indices \[3\]"):
        next(batches)


def test_a_scripts_class_may_use_a_global_that_cannot_be_pickled(tmp_path):
    script = tmp_path / "train.py"
    script.write_text(
        textwrap.dedent("""
            import threading
            from flowdata import DataLoader

            lock = threading.Lock()
            def locked(samples):
                with lock:
                    return samples

            if __name__ == "__main__":
                options = {"num_workers": 1, "multiprocessing_context": "spawn"}
                print(*DataLoader(range(2), 2, collate_fn=locked, **options))
        """)
    )
    assert run_python("import runpy, sys; runpy.run_path(sys.argv[1], run_name='__main__')", script) == "[0, 1]\n"


class Scribbles:
    """Each sample tells what it finds in three large arrays, and where they lie, and then writes to the first."""

    def __init__(self):
        self.counts = np.zeros(100_001, np.uint8)
        self.columns = np.arange(80_000.0).reshape(2, -1).T
        self.fixed = np.frombuffer(bytes([7]) * 70_000, np.uint8)

    def __len__(self):
        return 4

    def __getitem__(self, index):
        self.counts[-1] += 1
        shared = bool(re.search(r" rw-p .*memfd:flowdata", Path("/proc/self/maps").read_text()))
        return int(self.counts[-1]), float(self.columns[index, 1]), int(self.fixed[-1]), shared


@pytest.mark.parametrize("method", ["forkserver", "spawn"])
def test_workers_share_a_datasets_arrays_until_they_write(method):
    dataset = Scribbles()
    loader = DataLoader(dataset, None, num_workers=2, multiprocessing_context=method, collate_fn=tuple)
    for start in (0, 5):
        dataset.counts[-1] = start
        counts, *rest = zip(*loader, strict=True)
        assert counts.count(start + 1) == 2 and dataset.counts[-1] == start
        assert rest == [(40_000, 40_001, 40_002, 40_003), (7,) * 4, (True,) * 4]


def test_a_datasets_array_is_written_once_for_all_workers():
    array, stock = np.ones(100_001, np.uint8), Stock()
    with contextlib.closing(stock):
        spans = [stock.add(pickle.PickleBuffer(part)) for part in (array, array[1:], array, array[:9])]
    assert spans == [slice(0, 100_001), slice(100_032, 200_032), slice(0, 100_001), None]


def test_a_script_without_a_guard_is_told_so(tmp_path):
    script = tmp_path / "train.py"
    script.write_text("from flowdata import DataLoader\nlist(DataLoader(range(2), num_workers=1))")
    done = subprocess.run([sys.executable, script], capture_output=True, text=True, timeout=60)
    assert done.returncode and 'if __name__ == "__main__"' in done.stderr.splitlines()[-1]


def test_a_loader_may_start_while_another_is_closing_its_pipes(monkeypatch):
    batches, close, meanwhile = iter(DataLoader(range(9), num_workers=1)), Connection._close, []

    def close_and_let_another_thread_run(line):
        monkeypatch.undo()
        descriptor = line.fileno()
        with open("/dev/zero", "rb") as file:
            os.dup2(file.fileno(), descriptor)  # The pipe is closed, and a dataset's file has its number.
        dataset = Calls(1, lambda _: os.read(descriptor, 3))
        meanwhile.extend(DataLoader(dataset, None, num_workers=1, multiprocessing_context="fork"))
        close(line)

    monkeypatch.setattr(Connection, "_close", close_and_let_another_thread_run)
    batches.close()
    assert meanwhile == [bytes(3)]
