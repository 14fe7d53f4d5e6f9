"""Cuts a trace in two, with an average over the ranks between the halves.

The first half writes nothing: it returns what is to be averaged, and the few other values that are still needed. The
second makes every write. So a check that fails on one rank stops all ranks before any has changed its state.
"""

import copy
import itertools
from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np

from flowcore import distributed, dtypes
from flowcore.dtypes import DType, Shape
from flowcore.runtime.array import Array, HostArray, Spec
from flowcore.runtime.executable import Executable
from flowcore.runtime.trace import Lazy, Trace
from flowcore.symbolic.index import row_major


class Cut(NamedTuple):
    first: Trace
    averaged: list[Lazy]
    carried: list[Lazy]
    culprits: list[tuple[Lazy, str]]
    kept: list[int]
    """The places of the first half's arguments that the second takes too."""
    flat: Lazy
    """The second half's argument that holds the averages, end to end."""
    samples: int
    """This rank's weight in the average."""


def cut(trace: Trace, averaged: Sequence[Lazy], carried: Sequence[Lazy], samples: int) -> Cut:
    """Make `trace` go on as the second half, in which only `carried` and the state keep their values."""
    first = copy.copy(trace)
    first.arguments, first.checks, first._written = dict(trace.arguments), [], {}
    culprits = [(Lazy(first, check.culprit, trace.device), check.message) for check in trace.checks]

    def as_it_is(lazy: Lazy) -> Lazy:
        return Lazy(first, lazy.node, trace.device)

    def argument(shape: Shape, dtype: DType) -> Lazy:
        return trace.argument(Spec(shape, dtype, row_major(shape), trace.device))

    written = [lazy for lazy in trace.arguments.values() if lazy in trace._written]
    carried = list(dict.fromkeys([*carried, *[lazy for lazy in written if lazy not in averaged]]))
    before = list(map(as_it_is, averaged)), list(map(as_it_is, carried))

    # Inputs are left behind, or each would be copied to a GPU twice.
    needed = {node for _, node in trace.captures.values()}
    given = [(node, lazy) for node, lazy in trace.arguments.items() if node is not trace.key]
    kept = [slot for slot, (node, lazy) in enumerate(given) if node in needed or lazy in written]
    trace.arguments, trace.checks = dict(given[slot] for slot in kept), []
    trace.key, trace.draws, trace.stream = None, 0, 0
    for lazy in carried:
        lazy.node = argument(lazy.shape, lazy.dtype).node
    dtype = reduce(dtypes.promote, [lazy.dtype for lazy in averaged], dtypes.float32)
    flat = argument((sum(lazy.node.size for lazy in averaged),), dtype)
    return Cut(first, *before, culprits, kept, flat, samples)


class Exchange:
    """Runs the first half and averages. That gives the arguments of the second."""

    def __init__(self, cut: Cut) -> None:
        self._cut = cut
        self.executable = Executable(cut.first, [*cut.averaged, *cut.carried, *[lazy for lazy, _ in cut.culprits]])
        self._count = len(cut.first.arguments) - (cut.first.key is not None)
        self._flat = np.empty(cut.flat.shape, cut.flat.dtype)
        ends = itertools.accumulate(lazy.node.size for lazy in cut.averaged)
        self._parts = np.split(self._flat, list(ends)[:-1])

    def run(self, arguments: Sequence[Array]) -> list[Array]:
        cut, results = self._cut, iter(self.executable.run(arguments[: self._count]))
        averaged, carried = [next(results) for _ in cut.averaged], [next(results) for _ in cut.carried]
        found = [(result.numpy().item(), message) for result, (_, message) in zip(results, cut.culprits, strict=True)]
        reports = distributed.gather_objects((cut.samples, [text.format(value) for value, text in found if value]))
        for rank, (_, errors) in enumerate(reports):
            if errors:
                raise IndexError(f"{errors[0]} (on rank {rank})")

        if cut.samples:
            share = cut.samples / sum(samples for samples, _ in reports)
            for array, part in zip(averaged, self._parts, strict=True):
                np.multiply(array.numpy().reshape(-1), share, out=part, dtype=part.dtype)
        else:
            self._flat.fill(0)  # The mean of no samples is NaN, whatever its weight.
        distributed.all_reduce(self._flat)
        flat = HostArray(self._flat).to(cut.flat.device)
        return [*[arguments[slot] for slot in cut.kept], *carried, flat, *arguments[self._count :]]
