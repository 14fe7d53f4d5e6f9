"""Groups a program's ops into clusters, each of which becomes one kernel.

Walking back from the results, an op joins the cluster that reads it unless it would then be computed
twice. (It may be if that is cheaper than storing it: padding, a cast to a wider type, a shift or scaling, or a few
ops on what its readers have anyway.) Walking forward, a cluster with no long fold joins the last cluster that it reads
from, if it reads that one element for element.
Clusters only ever move to a place after all their inputs, so there is no cycle.
"""

from __future__ import annotations

import itertools
import math
from collections import Counter, defaultdict
from dataclasses import dataclass, field

from flowcore.dtypes import Shape
from flowcore.ir import Node, Program
from flowcore.ops import pointwise, views
from flowcore.ops.record import Access, Family
from flowcore.symbolic.index import Index, Position, make_axes, picked_axis, position

SHORT_FOLD = 16
"""A fold of at most this many terms is written out in full, and then fuses like a pointwise op."""
MAX_TERMS = 256
"""Bounds a kernel's length, so that compile time is linear in a program's."""
MAX_EPILOGUE = 32
"""More terms after a product would leave it a small tile, which costs more than storing its result."""
MAX_DIVISIONS = 24
"""Bounds an index map's length, which could otherwise double with each view in a chain."""
MAX_WRITES = 4
SMALL = 4096
WORTH_REPEATING, MAX_REPEATED, MAX_READS = 1 << 18, 4, 3
"""With so many elements, a value costs more to store than a chain of so many ops costs to repeat for so many reads."""
RESCALING = pointwise.add, pointwise.sub, pointwise.mul, pointwise.neg
"""These cost so little that they are repeated at any size, and for twice as many reads."""


@dataclass(eq=False)
class Cluster:
    """Ops in any order, the values read from memory, and those written to it. The rest are internal."""

    outputs: list[Node]
    ops: dict[Node, None] = field(default_factory=dict)
    inputs: dict[Node, None] = field(default_factory=dict)

    @property
    def shape(self) -> Shape:
        return self.outputs[0].shape

    def __repr__(self) -> str:
        ops = ", ".join(str(node.op) for node in self.ops)
        return f"cluster {list(self.shape)}: {len(self.inputs)} in, {len(self.outputs)} out: {ops}"


def everywhere(shape: Shape) -> Position:
    """The position of the element that one iteration of a kernel of `shape` computes."""
    return position(make_axes("i", shape))


def needs_loop(node: Node) -> bool:
    return node.family in (Family.CONTRACTION, Family.SCATTER) or _fold_length(node) > SHORT_FOLD


def terms(node: Node, at: Position) -> list[Access]:
    """What `node` reads for its element `at`: one access, or one for each term of a short fold."""
    if node.family is not Family.REDUCE or needs_loop(node):
        return [node.access(at)]
    own = make_axes("i", node.shape)
    access = node.access(position(own))
    # `at` goes in together with the terms' numbers: it may hold an outer fold's axes, which have the same names.
    points = itertools.product(*[map(Index.of, range(axis.size)) for axis in access.axes])
    return [
        Access(
            tuple(tuple(index.substitute(point) for index in where) for where in access.positions),
            guards=tuple(guard.substitute(point) for guard in access.guards),
        )
        for point in (dict(zip((*own, *access.axes), (*at, *values), strict=True)) for values in points)
    ]


def partition(program: Program) -> list[Cluster]:
    """Return the clusters of a simplified program in running order. Those that write state come last."""
    return _Partition(program).clusters()


class _Partition:
    def __init__(self, program: Program) -> None:
        self.program = program
        self.results, self.nodes = set(program.results), program.nodes()
        self.uses = Counter(source for node in self.nodes for source in node.inputs)
        self.reads: dict[Node, dict[tuple[Cluster, Position], None]] = defaultdict(dict)
        self.length: dict[Cluster, int] = defaultdict(int)
        self.iterations: dict[Cluster, int] = {}
        self.targets: dict[Cluster, list[Node]] = {}

    def clusters(self) -> list[Cluster]:
        self._open_writes()
        owners = [self._place(node) for node in reversed(self.nodes) if node.size]
        clusters = [*self._merge(_settings_first([cluster for cluster in reversed(owners) if cluster])), *self.targets]
        needed = self.results.union(*[cluster.inputs for cluster in clusters])
        for cluster in clusters:
            if cluster not in self.targets:
                cluster.outputs = [node for node in cluster.outputs if node in needed]
        return clusters

    def _open_writes(self) -> None:
        """Neighbouring writes of one shape, such as a weight and its momentum, share a cluster."""
        writes = [(target, value) for target, value in self.program.writes.items() if target.size]
        for shape, run in itertools.groupby(writes, lambda write: write[0].shape):
            while group := dict(itertools.islice(run, MAX_WRITES)):
                cluster = Cluster(list(group.values()))
                self.targets[cluster] = list(group)
                self.iterations[cluster] = math.prod(shape)
                for value in cluster.outputs:
                    self.reads[value][cluster, everywhere(shape)] = None

    def _place(self, node: Node) -> Cluster | None:
        """Put `node` in the clusters that read it, or return a new cluster that stores it."""
        reads, own = list(self.reads[node]), None
        if node.op is None or node in self.results or not self._inlines(node, reads):
            for reader, _ in reads:
                reader.inputs[node] = None
            if node.op is None:
                return None
            own = Cluster([node])
            self.iterations[own] = node.size * (_fold_length(node) if needs_loop(node) else 1)
            reads = [(own, everywhere(node.shape))]
        for cluster, at in reads:
            cluster.ops[node] = None
            for access in terms(node, at):
                self.length[cluster] += node.family not in (Family.VIEW, Family.SOURCE)
                for source, where in zip(node.inputs, access.positions, strict=True):
                    self.reads[source][cluster, where] = None
        return own

    def _inlines(self, node: Node, reads: list[tuple[Cluster, Position]]) -> bool:
        if node.family is not Family.VIEW and any(picked_axis(at) for _, at in reads):
            return False
        if node.family in (Family.VIEW, Family.SOURCE):
            return all(len(index.divisions) <= MAX_DIVISIONS for _, at in reads for index in at)
        cluster = reads[0][0]
        if node in cluster.outputs:
            return True
        once = all(reader is cluster for reader, _ in reads) and len(reads) * self.iterations[cluster] < 2 * node.size
        widens = node.op is pointwise.cast and node.inputs[0].dtype.itemsize < node.dtype.itemsize
        return (
            (once or widens or node.op is views.pad or self._saves_a_store(node, reads))
            and not needs_loop(node)
            and node.op is not pointwise.stored
            and all(
                reader.outputs[0].family is not Family.CONTRACTION
                and self.length[reader] + len(reads) * _fold_length(node) <= MAX_TERMS
                and (reader not in self.targets or self._reads_old_state(node, reader, at))
                for reader, at in reads
            )
        )

    def _saves_a_store(self, node: Node, reads: list[tuple[Cluster, Position]]) -> bool:
        """Whether each reader can compute the value and read no more, as with a centred input or SiLU's sigmoid."""

        def follows(value: Node, read: tuple[Cluster, Position], steps: int) -> bool:
            return value.family is Family.POINTWISE and all(
                _elements(source) <= SMALL
                or read in self.reads.get(source, ())
                or (steps > 1 and follows(source, read, steps - 1))
                for source in value.inputs
            )

        if len(reads) > 2 * MAX_READS or any(self.iterations[reader] != node.size for reader, _ in reads):
            return False
        is_worth_it = node.size >= WORTH_REPEATING and len(reads) <= MAX_READS
        return self._only_rescales(node) or (is_worth_it and all(follows(node, read, MAX_REPEATED) for read in reads))

    def _only_rescales(self, node: Node) -> bool:
        """Whether `node` is a few shifts and scalings of one large value that has another use."""
        for _ in range(MAX_REPEATED):
            large = [source for source in node.inputs if _elements(source) >= node.size]
            if node.op not in RESCALING or len(large) != 1:
                break
            if self.uses[node := large[0]] > 1:
                return True
        return False

    def _reads_old_state(self, node: Node, cluster: Cluster, at: Position) -> bool:
        """A cluster that writes state in place may read only the very elements that it is about to replace."""
        aligned = node.family is Family.POINTWISE and at == everywhere(cluster.shape)
        for source in node.inputs:
            if not (aligned and source in self.targets[cluster]) and _viewed(source) in self.program.writes:
                return False
        return True

    def _merge(self, clusters: list[Cluster]) -> list[Cluster]:
        merged: list[Cluster] = []
        home: dict[Node, int] = {}
        positions: dict[tuple[Cluster, Node], set[Position]] = defaultdict(set)
        for node, reads in self.reads.items():
            for cluster, at in reads:
                positions[cluster, node].add(at)
        for cluster in clusters:
            (node,) = cluster.outputs
            last = max((home[source] for source in cluster.inputs if source in home), default=-1)
            shared = [source for source in cluster.inputs if home.get(source) == last]
            if (
                shared
                and not needs_loop(node)
                and (host := merged[last]).shape == cluster.shape
                and host.outputs[0].family is not Family.SCATTER
                and self.length[host] + self.length[cluster] <= MAX_TERMS
                and (host.outputs[0].family is not Family.CONTRACTION or self.length[cluster] <= MAX_EPILOGUE)
                and all(positions[cluster, source] == {everywhere(node.shape)} for source in shared)
            ):
                host.outputs.append(node)
                host.ops |= cluster.ops
                host.inputs |= {source: None for source in cluster.inputs if source not in shared}
                self.length[host] += self.length[cluster]
                home[node] = last
            else:
                home[node] = len(merged)
                merged.append(cluster)
        return merged


def _settings_first(clusters: list[Cluster]) -> list[Cluster]:
    """Start with the small maps of arguments, such as a norm's scales. What uses them can then join a product."""
    early: set[Node] = set()
    for cluster in clusters:
        (node,) = cluster.outputs
        if node.size <= SMALL and not needs_loop(node) and all(x.op is None or x in early for x in cluster.inputs):
            early.add(node)
    return sorted(clusters, key=lambda cluster: cluster.outputs[0] not in early)


def _viewed(node: Node) -> Node:
    """The value behind a chain of views."""
    while node.family is Family.VIEW:
        node = node.inputs[0]
    return node


def _elements(node: Node) -> int:
    """How many elements of memory lie behind `node`."""
    node = _viewed(node)
    return 0 if node.family is Family.SOURCE else node.size


def _fold_length(node: Node) -> int:
    if node.family not in (Family.REDUCE, Family.CONTRACTION):
        return 1
    return math.prod(axis.size for axis in node.access(everywhere(node.shape)).axes)
