"""A program is a graph of immutable values: arguments in; results and new contents of arguments out."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from flowcore.dtypes import DType, Shape
from flowcore.ops.record import Access, Family, Op
from flowcore.ordering import reachable
from flowcore.symbolic.index import Position


@dataclass(eq=False, repr=False)
class Node:
    """The result of an op, or, with no op, an argument that lies in memory with `strides`."""

    shape: Shape
    dtype: DType
    op: Op | None = None
    inputs: tuple[Node, ...] = ()
    attrs: Mapping[str, Any] = field(default_factory=dict)
    strides: Shape | None = None
    serial: int = field(default_factory=itertools.count().__next__)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def family(self) -> Family | None:
        return None if self.op is None else self.op.family

    def access(self, at: Position) -> Access:
        assert self.op is not None
        return self.op.access(at, *[source.shape for source in self.inputs], **self.attrs)

    def __repr__(self) -> str:
        return f"{self.op or 'argument'}: {self.dtype}{list(self.shape)}"


def make_node(op: Op, *inputs: Node, **attrs: Any) -> Node:
    shape = op.shape(*[source.shape for source in inputs], **attrs)
    return Node(shape, op.dtype(*[source.dtype for source in inputs], **attrs), op, inputs, attrs)


@dataclass(frozen=True, repr=False)
class Program:
    name: str
    arguments: tuple[Node, ...]
    results: tuple[Node, ...]
    writes: Mapping[Node, Node]
    """The value that each changed argument holds afterwards."""

    def nodes(self) -> list[Node]:
        """The live nodes in the order they were made, in which values also die as early as in eager mode."""
        live = reachable([*self.arguments, *self.results, *self.writes.values()], lambda node: node.inputs)
        return sorted(live, key=lambda node: node.serial)

    def __repr__(self) -> str:
        names = {node: f"%{number}" for number, node in enumerate(self.nodes())}
        lines = [f"program {self.name}"]
        for node, name in names.items():
            operands = [*map(names.__getitem__, node.inputs), *[f"{k}={v!r}" for k, v in node.attrs.items()]]
            lines.append(f"  {name} = {node}" + (f" <- {', '.join(operands)}" if operands else ""))
        lines += [f"  write {names[target]} <- {names[value]}" for target, value in self.writes.items()]
        return "\n".join([*lines, f"  return {', '.join(names[node] for node in self.results)}"])
