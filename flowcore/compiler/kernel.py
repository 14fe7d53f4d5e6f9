"""A lowered cluster: loops over axes, at most one fold, and formulas to store. Both back ends start here."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import NamedTuple

from flowcore.dtypes import DType, Shape, is_half
from flowcore.ir import Node
from flowcore.ops.record import Family
from flowcore.symbolic.index import Axis, Guard, Index, Position, bounds, combine, picked_axis, row_major
from flowcore.symbolic.scalar import Scalar, walk


@dataclass(frozen=True)
class Layout:
    """Where the elements of an array lie. Dimension `lane_dim`, if any, is cut into blocks of `lanes`
    neighbours, and its stride is that of a block."""

    shape: Shape
    strides: Shape
    lane_dim: int | None = None
    lanes: int = 1

    @staticmethod
    def dense(shape: Shape) -> Layout:
        return Layout(shape, row_major(shape))

    @staticmethod
    def of(node: Node) -> Layout:
        """How an argument or a result lies."""
        return Layout.dense(node.shape) if node.strides is None else Layout(node.shape, node.strides)

    @lru_cache(16384)  # noqa: B019  A layout is a small value.
    def offset(self, at: Position) -> Index:
        parts = list(zip(at, self.strides, strict=True))
        if (dim := self.lane_dim) is not None:
            parts[dim : dim + 1] = [(at[dim] // self.lanes, self.strides[dim]), (at[dim] % self.lanes, 1)]
        return combine(parts)

    def step(self, dim: int, count: int) -> int:
        """How far apart two elements lie that are `count` apart along `dim`, which must be whole blocks."""
        return count // (self.lanes if dim == self.lane_dim else 1) * self.strides[dim]

    @cached_property
    def extent(self) -> range:
        """The offsets from the first element in memory to the last, unused lanes included."""
        counts = [-(-size // self.lanes) if dim == self.lane_dim else size for dim, size in enumerate(self.shape)]
        spans = [(count - 1) * stride for count, stride in zip(counts, self.strides, strict=True)]
        return range(sum(min(span, 0) for span in spans), sum(max(span, 0) for span in spans) + self.lanes)


@dataclass(frozen=True, eq=False)
class Buffer:
    shape: Shape
    dtype: DType

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def storage(self) -> Buffer:
        """The buffer that has the memory."""
        return self


@dataclass(frozen=True, eq=False)
class Slab(Buffer):
    """The part of a buffer from element `start` on. In each further turn of a loop it lies `step` elements later."""

    whole: Buffer
    start: int
    step: int

    @property
    def storage(self) -> Buffer:
        return self.whole


Layouts = dict[Buffer, Layout]


@dataclass(frozen=True)
class Element:
    """One element of a buffer. A load from outside the buffer gives an arbitrary value, and no fault."""

    buffer: Buffer
    at: Position

    @cached_property
    def axes(self) -> frozenset[Axis]:
        return frozenset().union(*[index.axes for index in self.at])

    @property
    def bounds(self) -> tuple[Guard, ...]:
        return bounds(self.at, self.buffer.shape)

    def substitute(self, values: Mapping[Axis, Index]) -> Element:
        return Element(self.buffer, tuple(index.substitute(values) for index in self.at))

    def load(self) -> Scalar:
        return Scalar("load", self.buffer.dtype, detail=self)

    def picking(self, variable: str) -> Element:
        """The element with its picked axis given by a variable of the generated code."""
        axis = picked_axis(self.at)
        return self if axis is None else self.substitute({axis: Index.of(Axis(variable, axis.size))})


@dataclass(frozen=True)
class Fold:
    """total = start; then, at each point of `axes` where the guards hold, total = step."""

    axes: tuple[Axis, ...]
    guards: tuple[Guard, ...]
    start: Scalar
    step: Scalar
    merge: Callable[[Scalar, Scalar], Scalar]
    """Joins the totals of two parts of the fold."""

    @property
    def length(self) -> int:
        return math.prod(axis.size for axis in self.axes)


class Product(NamedTuple):
    """The contraction that a fold computes, for a back end that can hand it to a library."""

    node: Node
    inputs: Mapping[Node, Buffer]
    """What the kernel reads from memory. Only views lie between those and the operands."""

    def read(self, operand: Node, at: Position) -> Scalar:
        """An operand's element: a load, or the formula of a source."""
        while operand not in self.inputs and operand.family is Family.VIEW:
            (at,), operand = operand.access(at).positions, operand.inputs[0]
        if operand in self.inputs:
            return Element(self.inputs[operand], at).load()
        assert operand.op is not None
        return operand.op.formula(at, **operand.attrs)


@dataclass(frozen=True, repr=False)
class Kernel:
    """At each point of `axes`, in any order: run the fold, compute every value, then store them.

    A stored value may be a "put" of (index, value). The index is then the value of the element's picked axis.
    """

    name: str
    axes: tuple[Axis, ...]
    stores: tuple[tuple[Element, Scalar], ...]
    fold: Fold | None = None
    serial: Axis | None = None
    """One of `axes` that a single thread must go through in order, since its points may store to one element."""
    product: Product | None = None

    @property
    def size(self) -> int:
        return math.prod(axis.size for axis in self.axes)

    @property
    def is_contraction(self) -> bool:
        return self.fold is not None and self.fold.step.instruction == "fma"

    @property
    def factors(self) -> list[Element]:
        """The two elements that a contraction multiplies, widened if they are halves, or none if it does more."""
        operands = self.fold.step.arguments[:2] if self.fold and self.is_contraction else ()
        plain = [x.arguments[0] if x.instruction == "cast" and is_half(x.arguments[0].dtype) else x for x in operands]
        return [x.detail for x in plain] if all(x.instruction == "load" for x in plain) else []

    @cached_property
    def step(self) -> list[Scalar]:
        """The instructions inside the fold."""
        return walk([self.fold.step] if self.fold else [])

    @cached_property
    def body(self) -> list[Scalar]:
        """The instructions after the fold."""
        return walk(value for _, value in self.stores)

    @cached_property
    def ends(self) -> list[Element]:
        """What is read after the fold, and then what is written."""
        return [*loads(self.body), *[element for element, _ in self.stores]]

    @cached_property
    def elements(self) -> list[Element]:
        return [*loads(self.step), *self.ends]

    @cached_property
    def buffers(self) -> list[Buffer]:
        """The kernel's parameters."""
        return list(dict.fromkeys(element.buffer for element in self.elements))

    @cached_property
    def written(self) -> set[Buffer]:
        return {element.buffer for element, _ in self.stores}

    @cached_property
    def conditions(self) -> list[Index]:
        """The indices that are used other than to find an element: in a guard, or as a number."""
        scalars = [*self.step, *self.body]
        guards = [*(self.fold.guards if self.fold else ()), *[x.detail for x in scalars if x.instruction == "inside"]]
        return [*[guard.value for guard in guards], *[x.detail for x in scalars if x.instruction == "index"]]

    def map_elements(self, change: Callable[[Element], Element]) -> Kernel:
        kernel = self.map_leaves(lambda x: replace(x, detail=change(x.detail)) if isinstance(x.detail, Element) else x)
        return replace(kernel, stores=tuple((change(element), value) for element, value in kernel.stores))

    def map_leaves(self, change: Callable[[Scalar], Scalar]) -> Kernel:
        new: dict[Scalar, Scalar] = {}
        for scalar in [*self.step, *self.body]:
            arguments = tuple(new[argument] for argument in scalar.arguments)
            rebuilt = Scalar(scalar.instruction, scalar.dtype, arguments, scalar.detail) if arguments else scalar
            new[scalar] = rebuilt if arguments and scalar.detail is None else change(rebuilt)
        fold = self.fold and replace(self.fold, step=new[self.fold.step])
        return replace(self, stores=tuple((element, new[value]) for element, value in self.stores), fold=fold)

    def substitute(self, values: Mapping[Axis, Index]) -> Kernel:
        """Rewrite every index map. The caller replaces the axes."""
        kernel = self.map_leaves(lambda s: replace(s, detail=s.detail.substitute(values)) if is_indexed(s) else s)
        fold = kernel.fold and replace(kernel.fold, guards=tuple(g.substitute(values) for g in kernel.fold.guards))
        stores = tuple((element.substitute(values), value) for element, value in kernel.stores)
        return replace(kernel, stores=stores, fold=fold)

    def given_total(self, value: Scalar) -> Kernel:
        """The kernel with `value` in place of its fold."""
        return replace(self, fold=None).map_leaves(lambda leaf: value if leaf.instruction == "total" else leaf)

    def __repr__(self) -> str:
        def loops(axes: tuple[Axis, ...]) -> str:
            return ", ".join(f"{axis} < {axis.size}" for axis in axes)

        def show(element: Element) -> str:
            return f"b{self.buffers.index(element.buffer)}{list(element.at)}" + "".join(
                f" if {g}" for g in element.bounds
            )

        def listing(scalars: list[Scalar], indent: str) -> list[str]:
            lines = []
            for scalar in scalars:
                names[scalar] = f"v{next(numbers)}"
                detail = show(scalar.detail) if isinstance(scalar.detail, Element) else scalar.detail
                operands = [names[a] for a in scalar.arguments] + [str(detail)] * (detail is not None)
                lines.append(
                    f"{indent}{names[scalar]} = {scalar.instruction} {scalar.dtype} {', '.join(operands)}".rstrip()
                )
            return lines

        names: dict[Scalar, str] = {}
        numbers = itertools.count()
        lines = [f"kernel {self.name} for {loops(self.axes) or 'once'}"]
        if fold := self.fold:
            guards = "".join(f" if {guard}" for guard in fold.guards)
            lines.append(f"  fold from {fold.start.detail} for {loops(fold.axes) or 'once'}{guards}")
            lines += listing(self.step, "    ")
        lines += listing(self.body, "  ")
        return "\n".join([*lines, *[f"  {show(element)} = {names[value]}" for element, value in self.stores]])


def total(dtype: DType) -> Scalar:
    return Scalar("total", dtype)


def is_indexed(scalar: Scalar) -> bool:
    return scalar.instruction in ("load", "pick", "index", "inside")


def loads(scalars: list[Scalar]) -> list[Element]:
    return list(dict.fromkeys(scalar.detail for scalar in scalars if scalar.instruction in ("load", "pick")))
