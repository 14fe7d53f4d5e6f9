"""Orders each temporary's dimensions in memory, and each kernel's axes to match.

Convolutions read and write channels-last. Every other kernel writes in the order in which it reads, so that
order spreads to the normalisations, activations and pools between them.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace

from flowcore.compiler.kernel import Element, Kernel, Layout, Layouts, loads
from flowcore.dtypes import Shape
from flowcore.symbolic.index import Axis, Index, row_major, unravel

CHANNELS_LAST = (0, 2, 3, 1)


def ordered(shape: Shape, order: Sequence[int]) -> Layout:
    """The dense layout whose dimensions lie in `order`, the outermost first."""
    strides = dict(zip(order, row_major([shape[dim] for dim in order]), strict=True))
    return Layout(shape, tuple(strides[dim] for dim in range(len(shape))))


def lay_out(kernels: Sequence[Kernel], layouts: Layouts) -> None:
    for kernel in kernels:
        if kernel.product:
            convolves = "conv" in kernel.product.node.attrs
            for element in [*loads(kernel.step) * convolves, *[element for element, _ in kernel.stores]]:
                shape = element.buffer.shape
                order = CHANNELS_LAST if convolves and len(shape) == 4 else range(len(shape))
                layouts.setdefault(element.buffer, ordered(shape, order))
    for kernel in kernels:
        stores = [element for element, _ in kernel.stores]
        if all(element.buffer in layouts for element in stores):
            continue
        whole = [e for e in (*stores, *loads(kernel.step), *loads(kernel.body)) if e.axes >= set(kernel.axes)]
        guide = largest(element for element in whole if element.buffer in layouts)
        axes = by_stride(kernel.axes, guide, layouts) if guide else list(kernel.axes)
        for element in stores:
            ranks = [max(map(axes.index, index.axes & set(axes)), default=-1) for index in element.at]
            dims = sorted(range(len(ranks)), key=ranks.__getitem__)
            layouts.setdefault(element.buffer, ordered(element.buffer.shape, dims))


def largest(elements: Iterable[Element]) -> Element | None:
    """The first of those that lie in the largest buffer."""
    return max(elements, key=lambda element: element.buffer.size, default=None)


def strides(axes: Sequence[Axis], element: Element, layouts: Layouts) -> dict[Axis, float]:
    """How far the first step along each axis moves `element`. It is infinite for an axis that never does."""
    offset = layouts[element.buffer].offset(element.at)
    origin = {axis: Index.of(0) for axis in offset.axes}
    start = offset.substitute(origin).constant

    def stride(axis: Axis) -> float:
        # Behind a division, as in a pool's gradient, the first steps may go nowhere.
        places = (offset.substitute({**origin, axis: Index.of(n)}).constant for n in (1, axis.size - 1))
        return next((abs(place - start) for place in places if place != start), math.inf)

    return {axis: stride(axis) if axis in origin else math.inf for axis in axes}


def by_stride(axes: Sequence[Axis], element: Element, layouts: Layouts) -> list[Axis]:
    """`axes` in the order in which `element` runs through memory, the slowest first."""
    return sorted(axes, key=strides(axes, element, layouts).__getitem__, reverse=True)


def flatten(kernel: Kernel, *groups: tuple[Sequence[Axis], Index]) -> Kernel:
    """Count through each group of axes with one index. Where memory has the same order, the divisions cancel."""
    values: dict[Axis, Index] = {}
    for axes, flat in groups:
        values.update(zip(axes, unravel(flat, [axis.size for axis in axes]), strict=True))
    return replace(kernel.substitute(values), product=None)


def size(axes: Iterable[Axis]) -> int:
    return math.prod(axis.size for axis in axes)
