"""Tries a library's routines on a problem, beside the generated kernel, on made-up operands.

A routine counts only if it runs under capture and agrees with that kernel. Whatever goes wrong with one, it
loses, and the reason is kept. Timings are stored in `FLOW_CACHE`, so a problem is tried once for each kind of GPU.
"""

import json
import math
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from flowcore.backends import once, store
from flowcore.backends.cuda.cublas import Cublas
from flowcore.backends.cuda.cudnn import Cudnn
from flowcore.backends.cuda.driver import Driver, Work
from flowcore.backends.cuda.formulas import REGISTRY
from flowcore.backends.cuda.install import OutOfMemoryError, install_command
from flowcore.backends.cuda.launch import bind, compile_codes
from flowcore.backends.cuda.problem import Library, Problem, Routine
from flowcore.backends.cuda.schedule import schedule
from flowcore.compiler.kernel import Buffer, Layouts
from flowcore.compiler.lower import lower
from flowcore.compiler.partition import Cluster
from flowcore.compiler.plan import Code
from flowcore.ir import Node, make_node

FORMAT = 1
"""Part of every key. Raise it when stored timings would no longer hold."""
GENERATED = "generated"
MAX_ROUTINES = 6
REPEATS = 5
SAMPLE = 65_521
"""The elements of noise that fill an operand, over and over, and of each stretch of a result that is compared.
It is prime, so no two rows are alike."""
TOLERANCES = {"float64": 1e-10, "float32": 1e-4, "tf32": 4e-3, "float16": 4e-3, "bfloat16": 3e-2}
"""For the largest difference, as a share of the largest value."""

LIBRARIES: dict[str, Callable[[], Library]] = {"cuBLAS": Cublas, "cuDNN": Cudnn}


class Verdict(NamedTuple):
    routine: Routine | None
    """The best of those that passed."""
    seconds: dict[str, float]
    """Of each candidate that passed, if the problem is timed."""
    failures: dict[str, str]

    def describe(self) -> list[str]:
        timings = [f"{name}: {seconds * 1e6:.1f} us" for name, seconds in self.seconds.items()]
        return timings + [f"{name} is not used: {' '.join(why.split())}" for name, why in self.failures.items()]


class Judge:
    """Holds one GPU's libraries and verdicts."""

    def __init__(self, driver: Driver) -> None:
        self.driver = driver
        self.verdicts: dict[Problem, Verdict] = {}
        self._libraries: dict[str, Library | str] = {}

    def library(self, name: str) -> Library | str:
        """The library, or why it cannot be used."""
        with self.driver:
            if name not in self._libraries:
                try:
                    self._libraries[name] = LIBRARIES[name]()
                except Exception as error:
                    self._libraries[name] = reason = f"{_reason(error)}. To install it, {install_command()}"
                    warnings.warn(f"{name} cannot be used, so slower kernels take its place: {reason}", stacklevel=1)
            return self._libraries[name]

    def decide(self, problems: Iterable[Problem]) -> None:
        """Give each problem a verdict."""
        untried: list[tuple[Problem, Library, _Bench]] = []
        with self.driver:
            for problem in dict.fromkeys(problem for problem in problems if problem not in self.verdicts):
                library = self.library(name := _library_name(problem))
                if isinstance(library, str):
                    self.verdicts[problem] = Verdict(None, {}, {name: library})
                elif verdict := self._recall(problem, library):
                    self.verdicts[problem] = verdict
                else:
                    untried.append((problem, library, _Bench(problem, self.driver)))
            compile_codes(self.driver, [code for *_, bench in untried for code in bench.codes])
            for problem, library, bench in untried:
                self.verdicts[problem] = verdict = bench.try_routines(_distinct(library, problem))
                # With more memory free, the trial might end differently.
                cramped = any(why.startswith(OutOfMemoryError.__name__) for why in verdict.failures.values())
                if problem.timed and verdict.routine and not cramped:
                    store.write(self._file(problem, library), json.dumps(verdict.seconds).encode())
            if untried:
                self.driver.empty_cache()

    def _recall(self, problem: Problem, library: Library) -> Verdict | None:
        """If the stored routine cannot be made again, the problem only needs another trial."""
        if stored := store.read(self._file(problem, library)):
            seconds = json.loads(stored)
            best = min(seconds.keys() - {GENERATED}, key=seconds.__getitem__)
            with suppress(Exception):
                return Verdict(next(r for r in _distinct(library, problem) if r.name == best), seconds, {})
        return None

    def _file(self, problem: Problem, library: Library) -> str:
        return f"{store.key(FORMAT, self.driver.name, library.version, problem)}.timings"


judge_of = once(Judge)


class _Bench:
    """The generated code for a bare problem, and the means to run a candidate beside it."""

    def __init__(self, problem: Problem, driver: Driver) -> None:
        self.problem, self.driver = problem, driver
        operands = [Node(layout.shape, problem.dtype) for layout in problem.layouts[:2]]
        node = make_node(problem.op, *operands, **({"conv": problem.conv} if problem.conv else {}))
        buffers = {x: Buffer(x.shape, x.dtype) for x in (*operands, node)}
        self.buffers = list(buffers.values())
        self.layouts: Layouts = dict(zip(self.buffers, problem.layouts, strict=True))
        (kernel,) = lower(Cluster([node], {node: None}, dict.fromkeys(operands)), "trial", buffers, REGISTRY)
        self.scale = (kernel.fold.length if kernel.fold else 1) ** -0.25
        """Of the noise, so that a long sum stays within the range of float16."""
        self.codes: list[Code] = schedule(kernel, self.layouts, driver.processors)

    def try_routines(self, routines: Iterator[Routine]) -> Verdict:
        driver, problem, random = self.driver, self.problem, np.random.default_rng(0)
        memory = {b: driver.allocate(len(layout.extent) * b.dtype.itemsize) for b, layout in self.layouts.items()}
        addresses = [memory[buffer][1] for buffer in self.buffers]
        for buffer, address in zip(self.buffers[:2], addresses, strict=False):
            self._fill(buffer, address, random.uniform(-self.scale, self.scale, SAMPLE))
        generated = [
            bind(driver, run, code.tasks, [memory[buffer][1] for buffer in code.kernel.buffers])
            for run, code in zip(compile_codes(driver, self.codes), self.codes, strict=True)
        ]
        expected, taken = self._measure(generated, addresses[2])
        tolerance = TOLERANCES["tf32" if problem.tf32 else problem.dtype.name] * np.abs(expected).max()
        seconds, failures, passed = {GENERATED: taken}, {}, []
        try:
            for routine in islice(routines, MAX_ROUTINES):
                try:
                    workspace = driver.allocate(routine.workspace)
                    found, taken = self._measure([bind(driver, routine, 0, [*addresses, workspace[1]])], addresses[2])
                    if not (difference := np.abs(found - expected).max()) <= tolerance:
                        raise ArithmeticError(f"it is off by {difference:.3g}, where {tolerance:.3g} is allowed")
                except Exception as error:
                    failures[routine.name] = _reason(error)
                    continue
                if not problem.timed:
                    return Verdict(routine, {}, failures)
                seconds[routine.name] = taken
                passed.append(routine)
        except Exception as error:
            failures[_library_name(problem)] = _reason(error)
        if not passed and not failures:
            failures[_library_name(problem)] = "it has no routine for this problem"
        best = min(passed, key=lambda routine: seconds[routine.name], default=None)
        return Verdict(best, seconds if problem.timed else {}, failures)

    def _measure(self, works: list[Work], result: int) -> tuple[NDArray[Any], float]:
        """Return samples of the result of a replay, and the seconds of one run."""
        driver, buffer = self.driver, self.buffers[2]
        for work in works:  # A library may set things up on its first call, which a capture would refuse.
            work(driver.stream)
        self._fill(buffer, result, np.full(SAMPLE, math.nan))
        repeats = REPEATS if self.problem.timed else 1
        graph = driver.capture(works * repeats)
        # The first launch also uploads the graph, and hides the host's time for the second.
        seconds = min(driver.time([graph.launch] * (2 if self.problem.timed else 1))) / repeats
        count = min(SAMPLE, buffer.size)
        samples = np.empty((3, count), buffer.dtype)
        for number, sample in enumerate(samples):
            driver.download(sample, result + (buffer.size - count) * number // 2 * buffer.dtype.itemsize)
        return samples.astype(np.float64), seconds

    def _fill(self, buffer: Buffer, address: int, values: NDArray[Any]) -> None:
        length = len(self.layouts[buffer].extent)
        self.driver.upload(address, values[:length].astype(buffer.dtype))
        filled, nbytes = values.size * buffer.dtype.itemsize, length * buffer.dtype.itemsize
        while filled < nbytes:
            self.driver.copy(address + filled, address, min(filled, nbytes - filled))
            filled *= 2


def _distinct(library: Library, problem: Problem) -> Iterator[Routine]:
    names = set()
    for routine in library.routines(problem):
        if routine.name not in names:
            names.add(routine.name)
            yield routine


def _library_name(problem: Problem) -> str:
    return "cuDNN" if problem.conv else "cuBLAS"


def _reason(error: Exception) -> str:
    return f"{type(error).__name__}: {error}"
