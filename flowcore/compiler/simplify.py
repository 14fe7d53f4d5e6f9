"""Folds constants, merges common subexpressions, and drops dead code and views that change nothing."""

from typing import Any

import numpy as np

from flowcore.ir import Node, Program, make_node
from flowcore.ops import pointwise, sources, views
from flowcore.ops.record import Family


def simplify(program: Program) -> Program:
    """Afterwards each result and each write is a `copy` of its own, so it can have a buffer of its own.

    A write is a copy of a copy: the inner one can be stored early, if other writes would spoil its inputs.
    """
    replacement: dict[Node, Node] = {argument: argument for argument in program.arguments}
    known: dict[Any, Node] = {}
    for node in program.nodes():
        if node.op is not None:
            new = _rewrite(
                Node(node.shape, node.dtype, node.op, tuple(map(replacement.__getitem__, node.inputs)), node.attrs)
            )
            # By repr, because 0.0 == -0.0 and nan != nan.
            key = new if new.op is None else (new.op, new.inputs, repr(sorted(new.attrs.items())))
            replacement[node] = known.setdefault(key, new)

    def copied(node: Node) -> Node:
        return make_node(pointwise.copy, replacement[node])

    changed = {target: value for target, value in program.writes.items() if replacement[value] is not target}
    writes = {target: make_node(pointwise.copy, copied(value)) for target, value in changed.items()}
    return Program(program.name, program.arguments, tuple(map(copied, program.results)), writes)


def _rewrite(node: Node) -> Node:
    assert node.op is not None
    if not node.size:
        return _filled(node, 0)
    if any(not source.size for source in node.inputs):
        return _filled(node, node.op.identity(node.dtype, **node.attrs))
    if node.family in (Family.VIEW, Family.POINTWISE) and all(s.op is sources.full for s in node.inputs):
        values = [np.array(source.attrs["value"], source.dtype) for source in node.inputs]
        with np.errstate(all="ignore"):
            value = values[0] if node.family is Family.VIEW else node.op.numpy(*values, **node.attrs)
        return _filled(node, value.item())
    if node.op is views.reshape and node.inputs[0].op is views.reshape:
        node = make_node(views.reshape, *node.inputs[0].inputs, **node.attrs)
    if node.op in (pointwise.copy, views.reshape, views.expand) and node.shape == node.inputs[0].shape:
        return node.inputs[0]
    return node


def _filled(node: Node, value: Any) -> Node:
    return make_node(sources.full, shape=node.shape, value=value, dtype=node.dtype)
