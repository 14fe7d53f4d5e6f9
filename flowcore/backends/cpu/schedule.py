"""Fits kernels to the CPU, in running order: each takes its inputs as they lie, and lays out its results."""

import math
from collections import ChainMap, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from flowcore.backends.cpu import winograd
from flowcore.backends.cpu.cost import Schedule, options
from flowcore.backends.cpu.target import Target
from flowcore.compiler.kernel import Buffer, Element, Kernel, Layout, Layouts, loads
from flowcore.compiler.split import split_fold
from flowcore.symbolic.index import Axis, Index, make_axes, position, unravel
from flowcore.symbolic.scalar import Scalar

PART_BYTES = 128 * 1024
"""What one part of a split fold reads. It stays in a core's own cache while the tiles pass over it."""
MIN_PART_LENGTH = 256


def schedule(kernels: Sequence[Kernel], layouts: Layouts, target: Target) -> list[tuple[Kernel, Schedule]]:
    """Return the kernels that do the work of `kernels`, and add the layouts of the buffers that they write."""
    scheduler = _Scheduler(kernels, layouts, target)
    return [pair for kernel in kernels for pair in scheduler.fit(kernel)]


class _Scheduler:
    def __init__(self, kernels: Sequence[Kernel], layouts: Layouts, target: Target) -> None:
        self.layouts, self.target = layouts, target
        self.packed: dict[tuple[Buffer, Layout], Buffer] = {}
        self.maps_reading: dict[Buffer, list[Kernel]] = defaultdict(list)
        for kernel in kernels:
            for buffer in dict.fromkeys(element.buffer for element in loads(kernel.body) if not kernel.fold):
                self.maps_reading[buffer].append(kernel)

    def fit(self, kernel: Kernel) -> Iterator[tuple[Kernel, Schedule]]:
        if faster := winograd.rewrite(kernel, self.layouts, self.target.vector_bytes // 4):
            for part in faster:
                yield from self.fit(part)
            return
        kernel = _flatten(kernel, self.layouts)
        choices = options(kernel, self.layouts, self.target)
        chosen = min(choices, key=lambda choice: choice.cycles + self._aftermath(kernel, choice))
        for buffer, layout in chosen.repacks.items():
            if (buffer, layout) not in self.packed:
                packed = self.packed[buffer, layout] = Buffer(buffer.shape, buffer.dtype)
                self.layouts[packed] = layout
                yield from self.fit(_copy(f"{kernel.name}_pack", buffer, packed))
            kernel = _reading(kernel, buffer, self.packed[buffer, layout])

        rest = None
        if kernel.fold and (chunk := _chunk(kernel, chosen)):
            outer = kernel.fold.axes[0]
            kernel, rest = split_fold(kernel, chunk)
            if chosen.lane_axis == outer:
                chosen = replace(chosen, lane_axis=Axis(outer.name, chunk))
        self.layouts |= self._new_layouts(kernel, chosen)
        yield kernel, chosen
        if rest:
            yield from self.fit(rest)

    def _new_layouts(self, kernel: Kernel, chosen: Schedule) -> Layouts:
        return {e.buffer: chosen.layout_for(e) for e, _ in kernel.stores if e.buffer not in self.layouts}

    def _aftermath(self, kernel: Kernel, choice: Schedule) -> float:
        """The cycles of the maps that read a contraction's result, if it is laid out this way."""
        if not kernel.is_contraction:
            return 0
        new = self._new_layouts(kernel, choice)
        layouts = ChainMap(new, self.layouts)
        readers = [reader for buffer in new for reader in self.maps_reading[buffer]]
        return sum(min(o.cycles for o in options(_flatten(r, layouts), layouts, self.target)) for r in readers)


def _flatten(kernel: Kernel, layouts: Mapping[Buffer, Layout]) -> Kernel:
    """Merge the innermost axes of a map for as long as every access steps evenly through them."""

    def is_even(element: Element) -> bool:
        layout = layouts.get(element.buffer) or Layout.dense(element.buffer.shape)
        return layout.offset(element.substitute(pieces).at).stride(flat) is not None

    if kernel.fold or kernel.serial or any(scalar.instruction in ("index", "inside") for scalar in kernel.body):
        return kernel
    for first in range(len(kernel.axes) - 1):
        inner = kernel.axes[first:]
        flat = Axis("flat", math.prod(axis.size for axis in inner))
        pieces = dict(zip(inner, unravel(Index.of(flat), [axis.size for axis in inner]), strict=True))
        if all(map(is_even, kernel.elements)):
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
