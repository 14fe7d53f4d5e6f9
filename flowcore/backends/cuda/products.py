"""Takes a contraction apart for a library: copies that put its operands in shape, the bare product, the epilogue."""

import math
from typing import NamedTuple

from flowcore.backends.cuda import cublas, switches
from flowcore.backends.cuda.layouts import CHANNELS_LAST, ordered
from flowcore.backends.cuda.problem import Problem
from flowcore.compiler.kernel import Buffer, Element, Kernel, Layout, Layouts, Product
from flowcore.compiler.partition import everywhere
from flowcore.dtypes import Shape, float32, is_float, widened
from flowcore.ir import Node
from flowcore.ops.pointwise import broadcast_position
from flowcore.symbolic.index import Index, make_axes, unravel
from flowcore.symbolic.scalar import Scalar

LEAST_PRODUCTS = 1 << 20
"""Below this many multiplications a launch is the whole cost, and a generated kernel needs only one."""
LEAST_CHANNELS = 32
"""A convolution with fewer, in and out, has little use for tensor cores."""
MAX_ELEMENTS = 1 << 31
"""Both libraries count in 32 bits."""


class Route(NamedTuple):
    """How a kernel's work is done if a library computes its product."""

    problem: Problem
    copies: list[Kernel]
    operands: list[Buffer]
    result: Buffer
    epilogue: list[Kernel]


class Router:
    def __init__(self, layouts: Layouts) -> None:
        self.layouts = layouts
        self._copies: dict[tuple[Node, Layout], Kernel] = {}
        """The passes of a layer share them."""

    def route(self, kernel: Kernel) -> Route | None:
        """None if the kernel is no product, or one that is best left to generated code."""
        if not (kernel.product and kernel.fold and is_float(kernel.product.node.dtype)):
            return None
        product, node = kernel.product, kernel.product.node
        conv, settings = node.attrs.get("conv"), switches.cudnn
        if node.size * kernel.fold.length < LEAST_PRODUCTS or max(x.size for x in (node, *node.inputs)) >= MAX_ELEMENTS:
            return None
        if conv and not (settings.enabled and max(conv.images[1], conv.weights[0]) >= LEAST_CHANNELS):
            return None
        copies: list[Kernel] = []
        if conv:
            shapes = [x.shape for x in (*node.inputs, node)]
            described = [ordered(shape, self._order(kernel, product)) for shape in shapes]
            pairs = zip(node.inputs, described, strict=False)
            operands = [self._in_layout(kernel, product, source, layout, copies) for source, layout in pairs]
            result_layout = described[2]
        else:
            matrices = [self._as_matrices(kernel, product, source, copies) for source in node.inputs]
            operands, result_layout = [buffer for buffer, _ in matrices], Layout.dense(node.shape)
            described = [*[layout for _, layout in matrices], Layout.dense(_batched(node.shape, node))]
        assert node.op is not None
        tf32 = node.dtype == float32 and (settings if conv else switches.matmul).allow_tf32
        timed = settings.benchmark and not settings.deterministic
        problem = Problem(node.op, conv, node.dtype, tuple(described), tf32, settings.deterministic, timed)
        return Route(problem, copies, operands, *self._epilogue(kernel, node, result_layout))

    def _order(self, kernel: Kernel, product: Product) -> tuple[int, ...]:
        """Channels last, unless all that the kernel touches is dense already, as in eager mode."""
        values = [product.read(source, everywhere(source.shape)) for source in product.node.inputs]
        values.append(kernel.stores[0][0].load())
        shapes = [x.shape for x in (*product.node.inputs, product.node)]
        for order in (CHANNELS_LAST, (0, 1, 2, 3)):
            if all(self._lies_as(value, ordered(shape, order)) for value, shape in zip(values, shapes, strict=True)):
                return order
        return CHANNELS_LAST

    def _lies_as(self, value: Scalar, layout: Layout) -> bool:
        """Whether `value`, the element at each position of the layout's shape, is a load from there."""
        return self._offset(value) == layout.offset(everywhere(layout.shape))

    def _offset(self, value: Scalar) -> Index | None:
        return self.layouts[value.detail.buffer].offset(value.detail.at) if value.instruction == "load" else None

    def _in_layout(
        self, kernel: Kernel, product: Product, source: Node, layout: Layout, copies: list[Kernel]
    ) -> Buffer:
        """The buffer that holds `source`, broadcast to the layout's shape. A copy is added if there is none."""
        here = everywhere(layout.shape)
        value = product.read(source, broadcast_position(here, source.shape))
        if self._lies_as(value, layout):
            found: Buffer = value.detail.buffer
            return found
        if (source, layout) not in self._copies:
            buffer = Buffer(layout.shape, source.dtype)
            self.layouts[buffer] = layout
            axes = tuple(axis for axis in make_axes("i", layout.shape) if axis.size > 1)
            self._copies[source, layout] = Kernel(f"{kernel.name}_copy", axes, ((Element(buffer, here), value),))
        copies.append(self._copies[source, layout])
        return copies[-1].stores[0][0].buffer

    def _as_matrices(
        self, kernel: Kernel, product: Product, source: Node, copies: list[Kernel]
    ) -> tuple[Buffer, Layout]:
        """The buffer that holds an operand, and its (batch, rows, terms) layout there."""
        node = product.node
        shape = source.shape if _shares_matrix(node) else (*node.shape[:-2], *source.shape[-2:])
        batch, row, term = axes = make_axes("i", batched := _batched(shape, node))
        at = (*unravel(Index.of(batch) * row.size + Index.of(row), shape[:-1]), Index.of(term))
        value = product.read(source, broadcast_position(at, source.shape))
        if (offset := self._offset(value)) is not None and not offset.constant and not offset.divisions:
            layout = Layout(batched, tuple(offset.terms.get(axis, 0) for axis in axes))
            if cublas.matrix(layout) and len(layout.extent) < MAX_ELEMENTS:
                return value.detail.buffer, layout
        return self._in_layout(kernel, product, source, Layout.dense(shape), copies), Layout.dense(batched)

    def _epilogue(self, kernel: Kernel, node: Node, layout: Layout) -> tuple[Buffer, list[Kernel]]:
        """The buffer for the product, and the kernel that does the rest, if there is any."""

        def is_product(value: Scalar) -> bool:
            unrounded = value.arguments[0] if value.instruction == "cast" else value
            return unrounded.instruction == "total" and value.dtype == node.dtype

        stored = (e.buffer for e, value in kernel.stores if is_product(value) and self._lies_as(e.load(), layout))
        result = next(stored, Buffer(node.shape, node.dtype))
        self.layouts.setdefault(result, layout)
        rest = kernel.given_total(Element(result, everywhere(node.shape)).load().cast(widened(node.dtype)))
        stores = tuple((element, value) for element, value in rest.stores if element.buffer is not result)
        return result, [Kernel(f"{kernel.name}_epilogue", kernel.axes, stores)] * bool(stores)


def _shares_matrix(node: Node) -> bool:
    return len(node.inputs[1].shape) == 2


def _batched(shape: Shape, node: Node) -> Shape:
    """Samples that are all multiplied by one matrix are the rows of one product."""
    return (1, math.prod(shape[:-1]), shape[-1]) if _shares_matrix(node) else (math.prod(shape[:-2]), *shape[-2:])
