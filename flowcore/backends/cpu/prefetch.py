"""A processor fetches ahead along a few long streams. A kernel that has many short ones has to ask."""

import math

from flowcore.backends.cpu.cost import Schedule, span
from flowcore.compiler.kernel import Element, Kernel, loads

MIN_BYTES = 1 << 20
"""A smaller buffer is likely to be in a cache."""
PRODUCT_BYTES = 1 << 20
"""Larger operands would leave a core's own cache again before their turn."""
AHEAD_BYTES = 256
LONG_RUN = 256
MANY_STREAMS = 8


def distances(kernel: Kernel, schedule: Schedule) -> dict[Element, int]:
    """For each element that is worth asking for, how far ahead in elements: usually along the innermost loop."""
    axis = next((axis for axis in kernel.axes[::-1] if schedule.passes(axis) > 1), None)
    following = {}
    if kernel.fold and kernel.fold.axes and kernel.is_contraction:
        inner = kernel.fold.axes[-1]
        elements = [
            e for e in loads(kernel.step) if inner.size < LONG_RUN or not 0 < (e.at[0].stride(inner) or 0) <= 16
        ]
        # Vectors that a window slides over would be asked for again at every step.
        slides = {
            e
            for e in loads(kernel.step)
            for a in kernel.axes
            if e.at[0].stride(a) == abs(e.at[0].stride(inner) or 0) > 0
        }
        elements = [e for e in elements if e not in slides or schedule.lane_axis not in e.axes]
        if kernel.fold.length >= LONG_RUN and not slides:
            following = _next_product(kernel, schedule)
        if spreads_ends(kernel, schedule):
            elements += [element for element in kernel.ends if element.axes >= set(kernel.axes)]
    else:
        # On a Xeon, stores that go to two streams in turn wait for their cache lines one at a time.
        elements = kernel.ends if len(kernel.ends) > MANY_STREAMS or len(kernel.written) > 1 else []
    found = {}
    for element in elements:
        itemsize = element.buffer.dtype.itemsize
        if axis and axis in element.axes and element.buffer.storage.nbytes >= MIN_BYTES:
            step = round(
                span(element.at[0], axis) / (axis.size - 1) * schedule.width(axis) * schedule.tile.get(axis, 1)
            )
            found[element] = step * -(-AHEAD_BYTES // (step * itemsize or 1))
    return found | following


def _next_product(kernel: Kernel, schedule: Schedule) -> dict[Element, int]:
    """In a batch of long products, each would wait for memory in its first pass, and leave it idle in the others."""
    sizes = {element: element.buffer.nbytes for element in loads(kernel.step)}
    batch = [axis for axis in kernel.axes if all(axis in element.axes for element in sizes)]
    fits = sum(sizes.values()) <= PRODUCT_BYTES * math.prod(axis.size for axis in batch)
    if not (batch and fits and schedule.lane_axis in {*kernel.axes} - {*batch}):
        return {}
    return {e: span(e.at[0], batch[-1]) // (batch[-1].size - 1) for e, size in sizes.items() if size >= MIN_BYTES}


def spreads_ends(kernel: Kernel, schedule: Schedule) -> bool:
    """Whether what follows the fold is asked for during it. A whole tile at once is more than a core has room for."""
    has_outer_loop = kernel.fold is not None and len(kernel.fold.axes) > 1
    return kernel.is_contraction and has_outer_loop and bool(schedule.tile) and schedule.lane_axis in kernel.axes
