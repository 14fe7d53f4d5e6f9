"""Datasets and helpers that the loader's tests share. Spawned workers import this, so it stays light."""

import random
import subprocess
import sys
import textwrap
import threading
import time
from pathlib import Path

import numpy as np

from flowdata import Dataset, IterableDataset, default_collate, get_worker_info
from flowdata.arrays import map_leaves

ROOT = Path(__file__).parents[2]
SHARED_RNG = np.random.default_rng()


class Calls(Dataset):
    """Sample `i` is `function(i)`."""

    def __init__(self, size, function):
        self.size, self.function = size, function

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return self.function(index)


class Noisy(Dataset):
    """Draws from every kind of generator. None of them is seeded."""

    def __init__(self, size):
        self.size = size
        self.held = {"python": random.Random(), "numpy": [np.random.default_rng(), np.random.RandomState()]}
        enclosed = np.random.default_rng()
        self.draw = lambda: enclosed.random()
        self.lazy = None

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        self.lazy = self.lazy or random.Random()
        held = [self.held["python"], *self.held["numpy"], SHARED_RNG, self.lazy]
        draws = [random.gauss(), np.random.randn(), self.draw(), *(each.random() for each in held)]
        return index, np.array(draws)


class Counting(IterableDataset):
    """Yields (number, a draw), and splits the numbers among workers if it `shards`."""

    def __init__(self, size, shards=False):
        self.size, self.shards = size, shards

    def numbers(self):
        info = get_worker_info() if self.shards else None
        return range(info.id, self.size, info.num_workers) if info else range(self.size)

    def __iter__(self):
        return ((number, random.random()) for number in self.numbers())


def one_by_one(samples):
    """A `collate_fn` that changes nothing, except that the loader must read sample by sample."""
    return default_collate(samples)


def frozen(batches):
    """Return batches in a form that `==` compares to the byte."""

    def freeze(leaf):
        if not hasattr(leaf, "shape"):
            return leaf
        values = np.asarray(leaf)
        return type(leaf), values.dtype, values.shape, values.tobytes()

    return [map_leaves(freeze, batch) for batch in batches]


def firsts(batches):
    """Return the first field of all samples."""
    return [value for batch in batches for value in batch[0].tolist()]


def start_python(code, *args, **options):
    """Start `code` as a notebook would run it: in a `__main__` that cannot be imported."""
    command = [sys.executable, "-c", textwrap.dedent(code), *args]
    return subprocess.Popen(command, cwd=ROOT, text=True, stdout=subprocess.PIPE, **options)


def run_python(code, *args):
    with start_python(code, *args) as process:
        output = process.communicate()[0]
    assert process.returncode == 0
    return output


def all_end_within(seconds, pids):
    def running(pid):
        try:
            # The first thread can end before the others, which keep the process's pipes open.
            stats = [path.read_text() for path in Path(f"/proc/{pid}/task").glob("*/stat")]
            return any(stat.rpartition(")")[2].split()[0] not in "ZX" for stat in stats)
        except OSError:
            return Path(f"/proc/{pid}").exists()

    deadline = time.monotonic() + seconds
    while any(map(running, pids)) and time.monotonic() < deadline:
        time.sleep(0.01)
    return not any(map(running, pids))


def wait_for_retired_workers():
    for thread in threading.enumerate():
        if thread.name == "flowdata-reaper":
            thread.join(2)


def mapped_slots():
    return Path("/proc/self/maps").read_text().count("memfd:flowdata")
