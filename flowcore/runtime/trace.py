"""While a trace is active, ops add nodes to a program instead of computing.

A write makes a new value; arguments whose value has changed by the end are written back by the plan.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial, reduce
from typing import Any, NamedTuple

from flowcore.devices import CPU, Device
from flowcore.dtypes import DType, bool_, int64
from flowcore.ir import Node, Program, make_node
from flowcore.ops import pointwise, sources
from flowcore.runtime.array import Array, Spec, Storage
from flowcore.runtime.generator import key_offset

_STREAM_LENGTH = 2**40


class Lazy:
    """The value that a tensor has at this point of a trace."""

    writeable = True

    def __init__(self, trace: Trace, node: Node, device: Device, storage: Storage | None = None) -> None:
        self.trace, self.node, self.device, self.storage = trace, node, device, storage or Storage()
        self.shape, self.dtype = node.shape, node.dtype
        if device is not CPU and device is not trace.device:
            if trace.device is not CPU:
                raise RuntimeError(f"one graph cannot use both {trace.device} and {device}")
            trace.device = device


class Check(NamedTuple):
    """Unless the 0-d `culprit` is 0, the run changes no state, and raises IndexError with it in `message`."""

    culprit: Node
    message: str


class Trace:
    def __init__(self, name: str, tag: str | None = None) -> None:
        self.name = name
        self.tag = tag
        """How messages name the graph being traced. An eager op or composite has none."""
        self.device = CPU
        """A plan runs on the GPU if any of its values is there."""
        self.arguments: dict[Node, Lazy] = {}
        self.checks: list[Check] = []
        self.autocast: DType | None = None
        """The half in which products are computed, under mixed precision."""
        self.loss_scale: Any = None
        """`backward()` multiplies its cotangent by this, and divides the gradients again."""
        self.key: Node | None = None
        """The argument that holds the generator's next key. It is made for the first of `draws`. A GPU advances it."""
        self.draws = 0
        self.stream = 0
        """Traces that differ in this draw different numbers from one generator. Each rank has its own."""
        self.gradients: dict[Any, Any] = {}
        """`.grad` of each tensor. The eager ones are neither seen nor touched."""
        self.captures: dict[Any, tuple[Array, Node]] = {}
        """For each eager tensor that was used, its array at the time and its argument."""
        self._captured: dict[tuple[Storage, int, Spec], Node] = {}
        self._condition: Node | None = None
        self._written: dict[Lazy, None] = {}

    def argument(self, spec: Spec) -> Lazy:
        node = Node(spec.shape, spec.dtype, strides=spec.strides)
        self.arguments[node] = Lazy(self, node, spec.device)
        return self.arguments[node]

    def capture(self, tensor: Any, array: Array) -> Lazy:
        """The value of an eager tensor. Tensors that are the same memory are one argument."""
        key = (array.storage, array.address, array.spec)
        if key not in self._captured:
            self._captured[key] = self.argument(array.spec).node
        self.captures[tensor] = (array, self._captured[key])
        return self.arguments[self._captured[key]]

    def draw(self) -> tuple[Lazy, int]:
        """Return the first key of a run, and how many draws the run has made before this one."""
        self.key = self.key or self.argument(Spec((), int64, (), CPU)).node
        self.draws += 1
        return self.arguments[self.key], self.draws - 1 + self.stream * _STREAM_LENGTH

    def check(self, culprit: Lazy, message: str) -> None:
        self.checks.append(Check(culprit.node, message))

    def only_if(self, condition: Any) -> None:
        """From here on, a write takes effect only if the 0-d `condition` holds."""
        self._condition = condition.node

    def write(self, target: Lazy, value: Node) -> None:
        condition = self._condition
        target.node = value if condition is None else make_node(pointwise.where, condition, value, target.node)
        self._written[target] = None

    def finish(self, results: Sequence[Lazy], sticky: bool = False) -> Program:
        """The program returns `results`, then each check's culprit.

        A `sticky` one takes more arguments instead: a flag that says that a check has failed, in this run or
        before, and a place for each culprit.
        """
        argument_of = {lazy: node for node, lazy in self.arguments.items()}
        writes = {argument_of[lazy]: lazy.node for lazy in self._written if lazy in argument_of}
        outputs, culprits = [lazy.node for lazy in results], [check.culprit for check in self.checks]
        flag, places = Node((), bool_), [Node((), culprit.dtype) for culprit in culprits]
        if failures := [flag] * sticky + [make_node(pointwise.cast, culprit, dtype=bool_) for culprit in culprits]:
            failed = reduce(partial(make_node, pointwise.bitwise_or), failures)
            writes = {old: make_node(pointwise.where, failed, old, new) for old, new in writes.items()}
        if self.key and self.device is not CPU:  # Like the host's generator, it moves on even if a check fails.
            step = make_node(sources.full, shape=(), value=key_offset(self.draws), dtype=int64)
            writes[self.key] = make_node(pointwise.add, self.key, step)
        if not sticky:
            return Program(self.name, tuple(self.arguments), (*outputs, *culprits), writes)
        for place, culprit in zip(places, culprits, strict=True):
            writes[place] = make_node(pointwise.where, flag, place, culprit)
        return Program(self.name, (*self.arguments, flag, *places), tuple(outputs), {**writes, flag: failed})

    @property
    def writes_state(self) -> bool:
        return not self._written.keys().isdisjoint(self.arguments.values())


class _State(threading.local):
    trace: Trace | None = None
    observer: Callable[..., Any] | None = None
    """While a graph logs its build, this makes each call of a module, from (module, args, kwargs)."""


state = _State()


@contextmanager
def tracing(trace: Trace | None) -> Iterator[None]:
    """Make `trace` the active one in this thread. With None, ops compute again."""
    outer, state.trace = state.trace, trace
    try:
        yield
    finally:
        state.trace = outer
