"""Connects the CPU's scheduler, emitter, compiler and threads to the rest of the engine."""

import operator
import os
import struct
import threading
import time
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from flowcore.backends import Launch
from flowcore.backends.cpu import jit, loops, threads
from flowcore.backends.cpu.instructions import REGISTRY
from flowcore.backends.cpu.schedule import schedule
from flowcore.backends.cpu.target import Target
from flowcore.backends.host import get_num_threads, host_memory
from flowcore.compiler.kernel import Kernel, Layouts
from flowcore.compiler.plan import Code, Plan


class CpuBackend:
    registry = REGISTRY

    def __init__(self, target: Target) -> None:
        self.target = target

    def generate(self, kernels: Sequence[Kernel], layouts: Layouts) -> list[Code]:
        codes, known = [], dict[object, Code]()
        for kernel, chosen in schedule(kernels, layouts, self.target):
            # Layers that repeat have the same code.
            key = repr(replace(kernel, name="")), repr(chosen), *[(layouts[b], b.dtype) for b in kernel.buffers]
            known[key] = known.get(key) or loops.emit(kernel, chosen, layouts)
            codes.append(known[key]._replace(kernel=kernel))
        return codes

    def load(self, plan: Plan) -> Launch:
        return _LoadedPlan(plan, self.target)


class _LoadedPlan:
    def __init__(self, plan: Plan, target: Target) -> None:
        # The job holds bare addresses of the libraries and tables, so they are kept here.
        self.libraries = [jit.load(code.source, target, "kernel") for code in plan.codes]
        self.tables = [np.array([plan.places[b] for b in code.kernel.buffers], np.int64) for code in plan.codes]
        rows = zip(self.libraries, self.tables, plan.codes, strict=True)
        self.steps = [(library["kernel"], table.ctypes.data, code.tasks) for library, table, code in rows]
        self.job = threads.make_job(self.steps)
        self.job_address = self.job.ctypes.data
        self.most_tasks = max((code.tasks for code in plan.codes), default=1)
        self.arena_bytes = plan.arena_bytes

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
        self.lock = threading.Lock()
        self.pool: threads.Pool | None = None
        self.arena = host_memory(0)


_shared = _Shared()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: _Shared.__init__(_shared))
