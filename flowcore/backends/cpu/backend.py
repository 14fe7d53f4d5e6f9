"""Connects the CPU's scheduler, emitter, compiler and threads to the rest of the engine."""

import json
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np

from flowcore.backends import Launch, store
from flowcore.backends.cpu import jit, loops
from flowcore.backends.cpu.instructions import REGISTRY
from flowcore.backends.cpu.launch import LoadedPlan, tabulate
from flowcore.backends.cpu.schedule import schedule
from flowcore.backends.cpu.target import Target
from flowcore.compiler.kernel import Kernel, Layouts
from flowcore.compiler.plan import Code, Plan
from flowcore.ir import Program


class CpuBackend:
    registry, overlap = REGISTRY, 0

    def __init__(self, target: Target) -> None:
        self.target = target

    def generate(self, kernels: Sequence[Kernel], layouts: Layouts) -> list[Code]:
        codes, known = [], dict[object, Code]()
        for kernel, chosen, loop in schedule(kernels, layouts, self.target):
            # Layers that repeat have the same code.
            key = repr(replace(kernel, name="")), repr(chosen), *[(layouts[b], b.dtype) for b in kernel.buffers]
            if key not in known:
                known[key] = loops.emit(kernel, chosen, layouts)
            codes.append(known[key]._replace(kernel=kernel, loop=loop))
        return codes

    def launcher(self, program: Program, compile: Callable[[], Plan]) -> Launch:
        """A program that has been compiled before is loaded from the disk, with no pass of the compiler."""
        strides = [node.strides for node in program.arguments]
        name = f"{store.key(_compiler_version(), self.target, replace(program, name=''), strides)}.plan"
        if stored := store.read(name):
            keys, table = json.loads(stored)
            libraries = [jit.recall(key, "kernel") for key in keys]
            if None not in libraries:
                return LoadedPlan(libraries, *table)
        plan = compile()
        libraries = jit.load([code.source for code in plan.codes], self.target, "kernel")
        keys = [jit.key_of(code.source, self.target) for code in plan.codes]
        store.write(name, json.dumps([keys, table := tabulate(plan)]).encode())
        return LoadedPlan(libraries, *table)


@cache
def _compiler_version() -> str:
    """A hash of the code that turns a program into a plan, so that a change to it leaves no plan stale."""
    root = Path(__file__).parents[2]
    paths = [
        path for part in (".", "symbolic", "ops", "compiler", "backends/cpu") for path in (root / part).glob("*.py")
    ]
    return store.key(np.__version__, *[path.read_bytes() for path in sorted(paths)])
