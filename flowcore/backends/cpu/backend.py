"""Connects the CPU's scheduler, emitter, compiler and threads to the rest of the engine."""

import json
import operator
import os
import struct
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np

from flowcore.backends import Launch, store
from flowcore.backends.cpu import jit, loops, threads
from flowcore.backends.cpu.instructions import REGISTRY
from flowcore.backends.cpu.schedule import schedule
from flowcore.backends.cpu.target import Target
from flowcore.backends.host import get_num_threads, host_memory
from flowcore.compiler.kernel import Kernel, Layouts
from flowcore.compiler.plan import Code, Plan
from flowcore.ir import Program


class CpuBackend:
    registry = REGISTRY

    def __init__(self, target: Target) -> None:
        self.target = target

    def generate(self, kernels: Sequence[Kernel], layouts: Layouts) -> list[Code]:
        codes, known = [], dict[object, Code]()
        for kernel, chosen in schedule(kernels, layouts, self.target):
            # Layers that repeat have the same code.
            key = repr(replace(kernel, name="")), repr(chosen), *[(layouts[b], b.dtype) for b in kernel.buffers]
            if key not in known:
                known[key] = loops.emit(kernel, chosen, layouts)
            codes.append(known[key]._replace(kernel=kernel))
        return codes

    def launcher(self, program: Program, compile: Callable[[], Plan]) -> Launch:
        """A program that has been compiled before is loaded from the disk, with no pass of the compiler."""
        strides = [node.strides for node in program.arguments]
        name = f"{store.key(_compiler_version(), self.target, replace(program, name=''), strides)}.plan"
        if stored := store.read(name):
            arena_bytes, keys, rows = json.loads(stored)
            libraries = [jit.recall(key, "kernel") for key in keys]
            if None not in libraries:
                return _LoadedPlan(arena_bytes, libraries, rows)
        plan = compile()
        rows = [(code.tasks, [plan.places[buffer] for buffer in code.kernel.buffers]) for code in plan.codes]
        libraries = [jit.load(code.source, self.target, "kernel") for code in plan.codes]
        keys = [jit.key_of(code.source, self.target) for code in plan.codes]
        store.write(name, json.dumps([plan.arena_bytes, keys, rows]).encode())
        return _LoadedPlan(plan.arena_bytes, libraries, rows)


@cache
def _compiler_version() -> str:
    """A hash of the code that turns a program into a plan, so that a change to it leaves no plan stale."""
    root = Path(__file__).parents[2]
    paths = [
        path for part in (".", "symbolic", "ops", "compiler", "backends/cpu") for path in (root / part).glob("*.py")
    ]
    return store.key(np.__version__, *[path.read_bytes() for path in sorted(paths)])


class _LoadedPlan:
    def __init__(self, arena_bytes: int, libraries: list[Any], rows: Sequence[tuple[int, Any]]) -> None:
        """A row is a kernel's number of tasks, and the places of its buffers."""
        # The job holds bare addresses of the libraries and the table, so they are kept here.
        self.arena_bytes, self.libraries = arena_bytes, libraries
        self.table = np.array([place for _, places in rows for place in places], np.int64)
        starts = accumulate([len(places) * self.table.strides[0] for _, places in rows], initial=self.table.ctypes.data)
        kernels = zip(libraries, starts, rows, strict=False)
        self.steps = [(library["kernel"], start, tasks) for library, start, (tasks, _) in kernels]
        self.job = threads.make_job(self.steps)
        self.job_address = self.job.ctypes.data
        self.most_tasks = max((tasks for tasks, _ in rows), default=1)

    def __call__(self, addresses: Sequence[int]) -> None:
        with _shared.lock:
            pool, bases, workers = self._prepare(addresses)
            pool.run(self.job_address, len(self.steps), bases, workers)

    def profile(self, addresses: Sequence[int]) -> list[float]:
        jobs, times = [threads.make_job([step]) for step in self.steps], []
        with _shared.lock:
            pool, bases, workers = self._prepare(addresses)
            for job in [job.ctypes.data for job in jobs]:
                times.append(time.perf_counter())
                pool.run(job, 1, bases, workers)
            return list(map(operator.sub, [*times[1:], time.perf_counter()], times))

    def _prepare(self, addresses: Sequence[int]) -> tuple[threads.Pool, bytes, int]:
        pool = _shared.pool = _shared.pool or threads.Pool()
        if _shared.arena[0].nbytes < self.arena_bytes:
            _shared.arena = host_memory(self.arena_bytes)
        bases = struct.pack(f"{len(addresses) + 1}Q", _shared.arena[1], *addresses)
        return pool, bases, min(get_num_threads(), self.most_tasks)


class _Shared:
    """A launch uses all the cores, so launches take turns, and one arena serves every plan."""

    def __init__(self) -> None:
        self.lock = threading.RLock()  # On Python 3.14, a Ctrl-C just as `with` takes a lock leaves it held.
        self.pool: threads.Pool | None = None
        self.arena = host_memory(0)


_shared = _Shared()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: _Shared.__init__(_shared))
