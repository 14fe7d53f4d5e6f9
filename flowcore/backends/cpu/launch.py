"""A compiled plan, ready to run: the tables that tell the threads which kernels to call, and on what."""

import os
import struct
import threading
import time
from collections.abc import Iterator, Sequence
from itertools import accumulate, groupby
from typing import Any

import numpy as np

from flowcore.backends.cpu.threads import Pool, Step, in_turns, make_job
from flowcore.backends.host import get_num_threads, host_memory, keep_freed_memory
from flowcore.compiler.kernel import Buffer, Slab
from flowcore.compiler.plan import Plan

Row = tuple[int, list[tuple[int, int, int, int]]]
"""A kernel's number of tasks, and the places of its buffers."""
Stage = tuple[int, list[Row]]
"""A number of turns, and the kernels of each."""

MEETING = 0.5
"""What it costs the threads to wait for each other, in tasks."""


def tabulate(plan: Plan) -> tuple[int, int, list[Stage]]:
    """All that a launch needs besides the machine code, as plain numbers."""
    shared_bytes = plan.arena_bytes - plan.private_bytes

    def place(buffer: Buffer) -> tuple[int, int, int, int]:
        base, offset = plan.places[buffer.storage]
        if isinstance(buffer, Slab):
            return base, offset + buffer.start * buffer.dtype.itemsize, buffer.step * buffer.dtype.itemsize, 0
        return base, offset, 0, plan.private_bytes * (base == 0 and offset >= shared_bytes)

    # Neighbours of one task each are one turn, so that the threads do not meet between them.
    stages = [
        (loop.turns if loop else 1, [(code.tasks, [*map(place, code.kernel.buffers)]) for code in codes])
        for (loop, _), codes in groupby(plan.codes, lambda code: (code.loop, not code.loop and code.tasks == 1))
    ]
    return shared_bytes, plan.private_bytes, stages


class _Stage:
    """Its steps hold bare addresses of its table and its job."""

    def __init__(self, turns: int, rows: list[Row], libraries: Iterator[Any]) -> None:
        self.turns, self.table = turns, np.array([place for _, places in rows for place in places], np.int64)
        starts = accumulate([len(row[1]) * self.table.strides[0] for row in rows], initial=self.table.ctypes.data)
        self.kernels = [
            Step(next(libraries)["kernel"], at, tasks) for (tasks, _), at in zip(rows, starts, strict=False)
        ]
        self.job = make_job(self.kernels)

    def steps(self, threads: int) -> list[Step]:
        """A thread takes a turn by itself. Those that do not make a full round are shared, if that is quicker."""
        tasks, rest = [step.tasks for step in self.kernels], self.turns % threads
        if not rest or sum(-(-rest * count // threads) + MEETING for count in tasks) > sum(tasks):
            return [in_turns(self.job, self.turns)]
        shared = [step._replace(first_turn=self.turns - rest, turns=rest) for step in self.kernels]
        return [in_turns(self.job, self.turns - rest), *shared] if rest < self.turns else shared


class LoadedPlan:
    def __init__(self, libraries: list[Any], shared_bytes: int, private_bytes: int, stages: list[Stage]) -> None:
        self.libraries, self.shared_bytes, self.private_bytes = libraries, shared_bytes, private_bytes
        each = iter(libraries)
        self.stages = [_Stage(turns, rows, each) for turns, rows in stages]
        self.most_tasks = max((turns * tasks for turns, rows in stages for tasks, _ in rows), default=1)
        self.jobs: dict[int, tuple[Any, int, int]] = {}
        """By the number of threads: the job, its address and its length."""

    def __call__(self, addresses: Sequence[int]) -> None:
        with _shared.lock:
            pool, bases, threads = self._prepare(addresses)
            if threads not in self.jobs:
                job = make_job(steps := [step for stage in self.stages for step in stage.steps(threads)])
                self.jobs[threads] = job, job.ctypes.data, len(steps)
            _, address, length = self.jobs[threads]
            pool.run(address, length, bases, threads)

    def profile(self, addresses: Sequence[int]) -> list[float]:
        """A loop's time is divided among its kernels as that of one turn is."""

        def timed(steps: list[Step], threads: int) -> float:
            job = make_job(steps)
            address, start = job.ctypes.data, time.perf_counter()
            pool.run(address, len(steps), bases, threads)
            return time.perf_counter() - start

        times = []
        with _shared.lock:
            pool, bases, threads = self._prepare(addresses)
            for stage in self.stages:
                whole = timed(stage.steps(threads), threads) if stage.turns > 1 else None
                parts = [timed([step], 1 if whole else threads) for step in stage.kernels]
                times += [part * whole / sum(parts) for part in parts] if whole else parts
        return times

    def _prepare(self, addresses: Sequence[int]) -> tuple[Pool, bytes, int]:
        pool = _shared.pool = _shared.pool or Pool()
        threads = min(get_num_threads(), self.most_tasks)
        if _shared.arena[0].nbytes < (size := self.shared_bytes + threads * self.private_bytes):
            _shared.arena = host_memory(size)
        return pool, struct.pack(f"{len(addresses) + 1}Q", _shared.arena[1], *addresses), threads


class _Shared:
    """A launch uses all the cores, so one runs at a time, and one arena serves every plan."""

    def __init__(self) -> None:
        self.lock = threading.RLock()  # On Python 3.14, a Ctrl-C just as `with` takes a lock leaves it held.
        self.pool: Pool | None = None
        self.arena = host_memory(0)
        keep_freed_memory()


_shared = _Shared()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: _Shared.__init__(_shared))
