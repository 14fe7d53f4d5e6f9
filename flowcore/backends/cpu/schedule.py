"""Fits kernels to the CPU, in running order: each takes its inputs as they lie, and lays out its results."""

import math
from collections.abc import Iterator
from dataclasses import replace

from flowcore.backends.cpu.cost import Schedule, choose
from flowcore.backends.cpu.target import Target
from flowcore.compiler.kernel import Buffer, Element, Kernel, Layout, Layouts, loads
from flowcore.compiler.split import split_fold
from flowcore.symbolic.index import Axis, Index, make_axes, position, unravel
from flowcore.symbolic.scalar import Scalar

PART_BYTES = 128 * 1024
"""What one part of a split fold reads. It stays in a core's own cache while the tiles pass over it."""
MIN_PART_LENGTH = 256


def schedule(kernel: Kernel, layouts: Layouts, target: Target) -> Iterator[tuple[Kernel, Schedule]]:
    """Yield the kernels that do `kernel`'s work, and add the layouts of the buffers that they write."""
    if kernel.fold is None:
        kernel = _flatten(kernel, layouts)
    chosen = choose(kernel, layouts, target)
    for buffer, layout in chosen.repacks.items():
        packed = Buffer(buffer.shape, buffer.dtype)
        layouts[packed] = layout
        yield from schedule(_copy(f"{kernel.name}_pack", buffer, packed), layouts, target)
        kernel = _reading(kernel, buffer, packed)

    rest = None
    if kernel.fold and (chunk := _chunk(kernel, chosen)):
        outer = kernel.fold.axes[0]
        kernel, rest = split_fold(kernel, chunk)
        within = Axis(outer.name, chunk)
        tile = {axis: size for axis, size in chosen.tile.items() if axis != outer}
        chosen = replace(chosen, lane_axis=within if chosen.lane_axis == outer else chosen.lane_axis, tile=tile)
    for element, _ in kernel.stores:
        layouts.setdefault(element.buffer, chosen.layout_for(element))
    yield kernel, chosen
    if rest:
        yield from schedule(rest, layouts, target)


def _flatten(kernel: Kernel, layouts: Layouts) -> Kernel:
    """Merge the innermost axes for as long as every access steps evenly through them."""

    def layout(element: Element) -> Layout:
        return layouts.get(element.buffer) or Layout.dense(element.buffer.shape)

    if any(layout(element).lane_dim is not None for element in kernel.elements):
        return kernel
    if any(scalar.instruction in ("index", "inside") for scalar in kernel.body):
        return kernel
    for first in range(len(kernel.axes) - 1):
        inner = kernel.axes[first:]
        flat = Axis("flat", math.prod(axis.size for axis in inner))
        pieces = dict(zip(inner, unravel(Index.of(flat), [axis.size for axis in inner]), strict=True))
        if all(layout(e).offset(e.substitute(pieces).at).stride(flat) in (0, 1) for e in kernel.elements):
            return replace(kernel.substitute(pieces), axes=(*kernel.axes[:first], flat))
    return kernel


def _copy(name: str, source: Buffer, to: Buffer) -> Kernel:
    axes = make_axes("i", source.shape)
    store = (Element(to, position(axes)), Element(source, position(axes)).load())
    return Kernel(name, tuple(axis for axis in axes if axis.size > 1), (store,))


def _reading(kernel: Kernel, old: Buffer, new: Buffer) -> Kernel:
    def redirect(leaf: Scalar) -> Scalar:
        reads_old = leaf.instruction == "load" and leaf.detail.buffer is old
        return Element(new, leaf.detail.at).load() if reads_old else leaf

    return kernel.map_leaves(redirect)


def _chunk(kernel: Kernel, chosen: Schedule) -> int | None:
    """How many steps of the fold's outermost axis make one part, or None if it is better left whole."""
    assert kernel.fold is not None
    buffers = {element.buffer for element in loads(kernel.step)}
    elements = sum(buffer.size for buffer in buffers)
    parts = min(
        sum(buffer.size * buffer.dtype.itemsize for buffer in buffers) // PART_BYTES,
        kernel.fold.length // MIN_PART_LENGTH,
        elements // (8 * kernel.size),
    )
    if parts < 2:
        return None
    outer = kernel.fold.axes[0]
    vectors = -(-chosen.vectors(outer) // parts)
    return vectors * chosen.width(outer) if vectors < chosen.vectors(outer) else None
