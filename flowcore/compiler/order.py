"""Changes when clusters run, so that a plan holds less memory."""

import itertools
from collections import defaultdict
from collections.abc import Mapping, Sequence

from flowcore.compiler.partition import Cluster, needs_loop
from flowcore.ir import Node, Program

LARGE = 1 << 18
"""Elements. A smaller value is not worth computing twice."""
CROWDED = 1 << 27
"""Elements. In a plan that stores fewer than this in all, time matters more than memory."""
LONG_WAIT = 16
"""Clusters."""


def update_early(clusters: Sequence[Cluster], program: Program) -> list[Cluster]:
    """Run each write, and the maps that serve only writes, as soon as may be.

    A gradient is then used while it is in the cache, and its memory is free for the next.
    """
    early, needed_late = set(), set(program.results)
    for cluster in reversed(clusters):
        if needed_late.isdisjoint(cluster.outputs) and not needs_loop(cluster.outputs[0]):
            early.add(cluster)
        else:
            needed_late.update(cluster.inputs)
    replaced = {value: target for target, value in program.writes.items()}
    made: dict[Node, int] = defaultdict(int)
    read: dict[Node, int] = defaultdict(int)
    turns = {}
    for turn, cluster in enumerate(clusters):
        if cluster in early:
            overwritten = [read[replaced[node]] for node in cluster.outputs if node in replaced]
            turn = max([0, *overwritten, *[made[node] for node in cluster.inputs]])
        turns[cluster] = turn
        made |= dict.fromkeys(cluster.outputs, turn)
        read |= {node: max(read[node], turn) for node in cluster.inputs}
    return sorted(clusters, key=turns.__getitem__)


def recompute(clusters: Sequence[Cluster], program: Program) -> list[Cluster]:
    """Run a map again after a long wait, rather than keep its result, if what it reads is kept anyway.

    An activation after a norm is such a result: the backward pass needs the norm's input too.
    """
    if sum(node.size for cluster in clusters for node in cluster.outputs) < CROWDED:
        return list(clusters)
    readers: dict[Node, list[int]] = defaultdict(list)
    for number, cluster in enumerate(clusters):
        for node in cluster.inputs:
            readers[node].append(number)
    again: dict[int, list[Cluster]] = defaultdict(list)
    dropped: set[Node] = set()
    for cluster in clusters:
        turn = _after_wait(cluster, readers)
        if turn and cluster.outputs[0] not in program.results:
            large = [node for node in cluster.inputs if node.size >= LARGE and node.op]
            kept = all(readers[node][-1] >= turn and node not in dropped for node in large)
            if kept and program.writes.keys().isdisjoint(cluster.inputs):
                again[turn].append(cluster)
                dropped.update(cluster.outputs)
    return [each for turn, cluster in enumerate(clusters) for each in (*again.get(turn, ()), cluster)]


def _after_wait(cluster: Cluster, readers: Mapping[Node, list[int]]) -> int | None:
    """The turn at which a large map's one result is next read after a long wait."""
    node = cluster.outputs[0]
    if len(cluster.outputs) > 1 or node.size < LARGE or any(map(needs_loop, cluster.ops)):
        return None
    turns = readers.get(node, [])
    return next((late for early, late in itertools.pairwise(turns) if late - early >= LONG_WAIT), None)
