"""The cluster executor: turns a cluster into kernels, by asking each op for its index map and formula."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from functools import reduce
from typing import NamedTuple

from flowcore import ordering
from flowcore.compiler.kernel import Buffer, Element, Fold, Kernel, total
from flowcore.compiler.partition import Cluster, everywhere, needs_loop, terms
from flowcore.dtypes import DType, bool_, int64, widened
from flowcore.ir import Node
from flowcore.ops.record import Access, Family
from flowcore.symbolic.index import PICKED, Axis, Guard, Index, Position, bounds, make_axes, picked_axis, with_item
from flowcore.symbolic.scalar import Scalar, constant, select


class Registry(NamedTuple):
    """The dtypes for which a device implements each instruction."""

    device: str
    dtypes: Mapping[str, tuple[DType, ...]]


def lower(cluster: Cluster, name: str, buffers: Mapping[Node, Buffer], registry: Registry) -> list[Kernel]:
    """`buffers` says where the cluster's inputs and outputs lie. There is one kernel, or two for a scatter."""
    ops = ordering.sort(cluster.ops, lambda node: node.inputs)
    here = everywhere(cluster.shape)

    # An op is emitted once for each position at which it is read.
    wanted: dict[Node, dict[Position, list[Access]]] = defaultdict(dict)
    for node in cluster.outputs:
        wanted[node][here] = []
    for node in reversed(ops):
        for at, accesses in wanted[node].items():
            accesses += terms(node, at)
            for access in accesses:
                for source, where in zip(node.inputs, access.positions, strict=True):
                    wanted[source].setdefault(where, [])

    builder = _Builder(registry, cluster.outputs)
    for node in cluster.inputs:
        builder.scope |= {(node, at): Element(buffers[node], at).load() for at in wanted[node]}
    for node in ops:
        for at, accesses in wanted[node].items():
            builder.emit(node, at, accesses)
    stores = tuple((Element(buffers[node], here), builder.scope[node, here]) for node in cluster.outputs)
    axes = tuple(axis for axis in make_axes("i", cluster.shape) if axis.size > 1)
    kernel = Kernel(name, axes, stores, builder.fold)
    if (node := cluster.outputs[0]).family is Family.SCATTER:
        return [kernel, builder.scatter(f"{name}_scatter", node, buffers[node])]
    return [kernel]


class _Builder:
    def __init__(self, registry: Registry, outputs: Iterable[Node]) -> None:
        self.registry, self.outputs = registry, set(outputs)
        self.scope: dict[tuple[Node, Position], Scalar] = {}
        self.fold: Fold | None = None
        self.checked: set[Scalar] = set()

    def emit(self, node: Node, at: Position, accesses: list[Access]) -> None:
        assert node.op is not None
        if node.family is Family.SOURCE:
            value = node.op.formula(at, **node.attrs)
        elif node.family in (Family.VIEW, Family.SCATTER):
            value = self.scope[node.inputs[0], accesses[0].positions[0]]
        elif node.family is Family.GATHER:
            value = self.scope[node.inputs[0], accesses[0].positions[0]]
            if value.instruction == "load":
                value = _pick(value.detail, self._operands(node, accesses[0])[1])
        elif node.family is Family.POINTWISE:
            value = node.op.formula(*self._operands(node, accesses[0]), **node.attrs)
        else:
            start = constant(node.op.identity(node.dtype, **node.attrs), node.dtype).cast(widened(node.dtype))
            value = self._loop(node, start, accesses[0]) if needs_loop(node) else self._unroll(node, start, accesses)
        self._check(node, value)
        # A half stays float32 until it is stored. Then those who read it here see what later kernels will.
        self.scope[node, at] = value.cast(widened(node.dtype)).cast(node.dtype) if node in self.outputs else value

    def scatter(self, name: str, node: Node, buffer: Buffer) -> Kernel:
        """The kernel that changes the picked elements, once the first operand has been copied to `buffer`."""
        assert node.op is not None
        here, dim = everywhere(node.shape), node.attrs["dim"]
        access = node.access(here)
        _, index, element = self._operands(node, access)
        target = Element(buffer, with_item(here, dim, Index.of(Axis(PICKED, node.shape[dim]))))
        value = node.op.formula(_pick(target, index).cast(element.dtype), element, **node.attrs)
        value = value.cast(node.dtype)
        put = Scalar("put", node.dtype, (_clamped(index, node.shape[dim]), value))
        axes = with_item(make_axes("i", node.shape), dim, access.axes[0])
        return Kernel(name, tuple(axis for axis in axes if axis.size > 1), ((target, put),), serial=access.axes[0])

    def _loop(self, node: Node, start: Scalar, access: Access) -> Scalar:
        assert node.op is not None
        operands, so_far = self._operands(node, access), total(start.dtype)
        if node.family is Family.CONTRACTION:
            step = Scalar("fma", start.dtype, (*operands, so_far))
        else:
            step = node.op.formula(so_far, *operands)
        self._check(node, step)
        axes = tuple(axis for axis in access.axes if axis.size > 1)
        self.fold = Fold(axes, _guards(node, access), start, step, node.op.formula)
        return total(start.dtype)

    def _unroll(self, node: Node, start: Scalar, accesses: list[Access]) -> Scalar:
        assert node.op is not None
        parts = []
        for access in accesses:
            (part,) = self._operands(node, access)
            for guard in _guards(node, access):
                part = select(Scalar("inside", bool_, detail=guard) ^ True, start, part)
            parts.append(part)
        return reduce(node.op.formula, parts)

    def _operands(self, node: Node, access: Access) -> list[Scalar]:
        reads = zip(node.inputs, access.positions, strict=True)
        return [self.scope[source, at].cast(widened(source.dtype)) for source, at in reads]

    def _check(self, node: Node, value: Scalar) -> None:
        for scalar in ordering.reachable([value], lambda s: () if s in self.checked else s.arguments):
            self.checked.add(scalar)
            registered = self.registry.dtypes.get(scalar.instruction, ())
            if scalar.arguments and (dtype := widened(scalar.arguments[-1].dtype)) not in registered:
                raise NotImplementedError(
                    f"{node.op} has no kernel for {dtype} on {self.registry.device}. "
                    f"Registered: {', '.join(map(str, registered)) or 'none'}"
                )


def _pick(element: Element, index: Scalar) -> Scalar:
    axis = picked_axis(element.at)
    return (
        element.load() if axis is None else Scalar("pick", element.buffer.dtype, (_clamped(index, axis.size),), element)
    )


def _clamped(index: Scalar, size: int) -> Scalar:
    index = index.cast(int64)
    return select(index < 0, 0, select(index.like(size) <= index, size - 1, index))


def _guards(node: Node, access: Access) -> tuple[Guard, ...]:
    inside = [g for source, at in zip(node.inputs, access.positions, strict=True) for g in bounds(at, source.shape)]
    return tuple(guard for guard in dict.fromkeys([*access.guards, *inside]) if not guard.always)
