"""Runs the compiler's stages in order, and keeps what each made so that it can be printed."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any, NamedTuple, Protocol

from flowcore.compiler.kernel import Buffer, Kernel, Layout, Layouts, Product
from flowcore.compiler.lower import Registry, lower
from flowcore.compiler.memory import plan_memory
from flowcore.compiler.order import recompute, update_early
from flowcore.compiler.partition import Cluster, partition
from flowcore.compiler.simplify import simplify
from flowcore.ir import Node, Program
from flowcore.ops.record import Family


@dataclass(frozen=True, eq=False)
class Loop:
    """Neighbouring kernels that have the same one run in turns, each time on the next slab of their buffers."""

    turns: int


class Code(NamedTuple):
    """A kernel as a back end has written it. `tasks` is how many pieces of it can run at once."""

    kernel: Kernel
    source: str
    tasks: int
    detail: Any = None
    """Whatever else the back end needs to launch it."""
    loop: Loop | None = None


class Generator(Protocol):
    """A back end's part in compiling."""

    @property
    def registry(self) -> Registry: ...

    @property
    def overlap(self) -> int:
        """How many of the codes after one might run beside it, if they did not reuse its memory."""

    @property
    def generate(self) -> Callable[[Sequence[Kernel], Layouts], list[Code]]:
        """Schedules and emits kernels, and adds a layout for each buffer that has none."""


class Place(NamedTuple):
    """Where a buffer lies, in bytes from a base. The bases are the arena, the arguments, then the results."""

    base: int
    offset: int


@dataclass(frozen=True)
class Plan:
    program: Program
    clusters: list[Cluster]
    codes: list[Code]
    places: dict[Buffer, Place]
    arena_bytes: int
    private_bytes: int
    """The end of the arena, which is needed once for each turn of a loop that runs at the same time."""

    def describe_memory(self) -> str:
        lines = [f"arena: {self.arena_bytes} bytes"]
        for code in self.codes:
            places = [self.places[buffer.storage] for buffer in code.kernel.buffers]
            names = [f"external {base - 1}" if base else f"arena+{offset}" for base, offset in places]
            turns = f", {code.loop.turns} turns" if code.loop else ""
            lines.append(f"  {code.kernel.name}{turns}: {', '.join(names)}")
        return "\n".join(lines)


def compile_plan(program: Program, generator: Generator) -> Plan:
    program = simplify(program)
    clusters = recompute(update_early(partition(program), program), program)

    outside = [*program.arguments, *program.results]
    buffers = {node: Buffer(node.shape, node.dtype) for node in outside}
    places = {buffers[node]: Place(base, 0) for base, node in enumerate(outside, 1)}
    layouts = {buffers[node]: Layout.of(node) for node in outside}
    buffers |= {value: buffers[target] for target, value in program.writes.items()}

    fixed, kernels = set(buffers), []
    for number, cluster in enumerate(clusters):
        # A cluster that runs twice has a new buffer the second time.
        buffers |= {node: Buffer(node.shape, node.dtype) for node in cluster.outputs if node not in fixed}
        lowered = lower(cluster, f"{program.name}_{number}", buffers, generator.registry)
        kernels += [replace(kernel, product=_product(cluster, buffers)) for kernel in lowered]
    codes = generator.generate(kernels, layouts)
    (shared, start), (private, size) = (plan_memory(uses, layouts, places, generator.overlap) for uses in _uses(codes))
    places |= {buffer: Place(0, offset) for buffer, offset in shared.items()}
    places |= {buffer: Place(0, start + offset) for buffer, offset in private.items()}
    return Plan(program, clusters, codes, places, start + size, size)


def _uses(codes: Sequence[Code]) -> tuple[list[list[Buffer]], list[list[Buffer]]]:
    """The buffers that are in use at each moment: those that the threads share, and those that last for one turn."""
    shared, private = [], []
    for loop, group in groupby(codes, lambda code: code.loop):
        kernels = [code.kernel for code in group]
        if loop is None:
            shared += [[buffer.storage for buffer in kernel.buffers] for kernel in kernels]
            continue
        own = {buffer for kernel in kernels for buffer in kernel.written if buffer.storage is buffer}
        shared.append([buffer.storage for kernel in kernels for buffer in kernel.buffers if buffer not in own])
        private += [[buffer for buffer in kernel.buffers if buffer in own] for kernel in kernels]
    return shared, private


def _product(cluster: Cluster, buffers: Mapping[Node, Buffer]) -> Product | None:
    node = next((node for node in cluster.ops if node.family is Family.CONTRACTION), None)
    return None if node is None else Product(node, {source: buffers[source] for source in cluster.inputs})
