"""Chooses the axis that lies in a kernel's vector lanes, and with it the layouts of what the kernel writes."""

from __future__ import annotations

import math
from collections import ChainMap
from collections.abc import Container, Iterator, Mapping
from typing import NamedTuple

from flowcore.backends.cpu.addresses import Address, offset_of
from flowcore.backends.cpu.cost import FAR, PER_CYCLE, Outline, Schedule, access_of, best_schedule, streamed
from flowcore.backends.cpu.target import Target
from flowcore.compiler.kernel import Buffer, Element, Kernel, Layout, Layouts, loads
from flowcore.dtypes import Shape, float32, is_float, widened
from flowcore.symbolic.index import Axis, Index, Position, make_axes, position, row_major, with_item

WIDE = 32
"""A convolution with more filters has them in its lanes, so that a wide network keeps one layout throughout."""
MIN_REUSE = 32
CROWDED_STRIDE, CACHE_WAYS = 4096, 8
"""Streams that lie a multiple of so many elements apart evict each other, once there are more than so many."""
LONG_WAIT = 128
"""Steps. By then a cache line that was read has left the first cache."""


class Pack(NamedTuple):
    """A copy of an operand, made before the kernel so that it can be read a vector at a time."""

    source: Element
    """In terms of the copy's own dimensions."""
    layout: Layout
    at: Position
    """Where the kernel reads the copy."""

    @property
    def offset(self) -> Index:
        return self.layout.offset(self.at)


class Choice(NamedTuple):
    schedule: Schedule
    layouts: Layouts
    """Of the buffers that the kernel writes."""
    packs: dict[Element, Pack]

    def cycles(self, made: Container[tuple[Element, Layout]]) -> float:
        """The copies that have been `made` for an earlier kernel are free."""
        copies = {pack[:2] for pack in self.packs.values() if pack[:2] not in made}
        return self.schedule.cycles + sum(math.prod(layout.shape) for _, layout in copies) / PER_CYCLE


def choices(kernel: Kernel, layouts: Mapping[Buffer, Layout], target: Target) -> Iterator[Choice]:
    """The best schedule for each axis. A buffer that is read but has no layout yet is taken to get the best."""
    values = [*kernel.step, *[value for _, value in kernel.stores]]
    floats = [widened(value.dtype) for value in values if is_float(value.dtype)] or [float32]
    lanes = target.vector_bytes // min(dtype.itemsize for dtype in floats)
    unplaced = {element.buffer: element for element in kernel.elements if element.buffer not in layouts}
    axes = _candidates(kernel, lanes)
    dense = {buffer: Layout.dense(buffer.shape) for buffer in unplaced}
    options = [
        (axis, {buffer: layout_for(element, axis, lanes) for buffer, element in unplaced.items()}) for axis in axes
    ]
    if options and kernel.axes[-1:] == (axes[0],) and options[0][1] != dense:
        options.insert(len(options) * kernel.is_contraction, (axes[0], dense))
    for axis, new in [*options, (None, dense)]:
        known = ChainMap(new, layouts)  # type: ignore[arg-type]
        packs = dict(_packs(kernel, known, axis, lanes)) if axis and kernel.is_contraction else {}
        turned = dict(_turned(kernel, known, axis, lanes)) if axis else {}
        for copies in [packs, turned | packs] if turned else [packs]:
            outline = Outline.of(kernel, known, {element: pack.offset for element, pack in copies.items()})
            yield Choice(best_schedule(outline, axis, lanes if axis else 1, target), new, copies)


def blocked(shape: Shape, dim: int, lanes: int) -> Layout:
    """The blocks of `dim` are outermost. So the other dimensions stay dense, and can be one long loop."""
    inner = [stride * lanes for stride in row_major(with_item(shape, dim, 1))]
    block = math.prod(shape) // shape[dim] * lanes
    # Blocks a large power of two apart would compete for a few cache sets. So would the channels of a block of samples.
    if dim == 0 and len(shape) > 2 and shape[1] > CACHE_WAYS and inner[1] % CROWDED_STRIDE == 0:
        inner[1] += 4 * lanes  # About the width of a tile.
        block = inner[1] * shape[1]
    return Layout(shape, with_item(tuple(inner), dim, block + 16 * (block % 256 == 0)), dim, lanes)


def layout_for(element: Element, axis: Axis | None, lanes: int) -> Layout:
    """The layout in which `element` is read or written a vector at a time, if there is one."""
    dims = [dim for dim, index in enumerate(element.at) if axis and index.stride(axis) == 1 and not _slides(index)]
    return blocked(element.buffer.shape, dims[0], lanes) if dims else Layout.dense(element.buffer.shape)


def _slides(index: Index) -> bool:
    """Whether it has divisions, or comes to one value in several ways, as it does along a sliding window."""
    count = math.prod(axis.size for axis in index.axes)
    return bool(index.divisions) or count > index.high - index.low + 1


def _candidates(kernel: Kernel, lanes: int) -> list[Axis]:
    axes = [a for a in (*kernel.axes[::-1], *(kernel.fold.axes[::-1] if kernel.fold else ())) if a != kernel.serial]
    if not kernel.is_contraction:
        return axes
    # Not an axis that a window slides along: whatever came next would find its result hard to read.
    operands = loads(kernel.step)
    indices = [index for element in operands for index in element.at]
    sliding = {axis for index in indices if _slides(index) for axis in index.terms}
    axes = [a for a in axes if a not in sliding and any(i.stride(a) == 1 and not i.constant for i in indices)]
    dense = [Layout.dense(element.buffer.shape).offset(element.at) for element in operands]
    wide = [
        axis
        for axis in axes
        if axis.size > WIDE and -axis.size % lanes <= axis.size / 4 and len(streamed(kernel.axes, dense, axis)) > 1
    ]
    return wide or axes


def _packs(kernel: Kernel, layouts: Mapping[Buffer, Layout], axis: Axis, lanes: int) -> Iterator[tuple[Element, Pack]]:
    assert kernel.fold is not None
    for element in loads(kernel.step):
        if isinstance(element, Address):
            continue
        is_reused = kernel.size * kernel.fold.length >= MIN_REUSE * element.buffer.size
        if axis not in element.axes:
            if is_reused and (nearer := _nearer_axis(kernel, element, layouts[element.buffer])):
                yield element, _pack(element, nearer, lanes)
            continue
        offset = offset_of(element, layouts)
        is_far = kernel.fold.axes and abs(offset.stride(kernel.fold.axes[-1]) or 0) >= FAR
        if access_of(offset, axis, lanes).scattered or (is_far and is_reused and axis in kernel.axes):
            pack = _pack(element, axis, lanes)
            if pack.offset != offset and not access_of(pack.offset, axis, lanes).scattered:
                yield element, pack


def _turned(kernel: Kernel, layouts: Mapping[Buffer, Layout], axis: Axis, lanes: int) -> Iterator[tuple[Element, Pack]]:
    """Copies, blocked along `axis`, of the other inputs that are blocked along another."""
    if len(kernel.step) + len(kernel.body) == 1:  # It is such a copy.
        return
    for scalar in [*(() if kernel.is_contraction else kernel.step), *kernel.body]:
        if scalar.instruction == "load" and not isinstance(element := scalar.detail, Address):
            buffer, dim = element.buffer, layouts[element.buffer].lane_dim
            is_across = dim is not None and axis in element.axes - element.at[dim].axes
            if is_across and (layout := layout_for(element, axis, lanes)).lane_dim is not None:
                yield element, Pack(Element(buffer, position(make_axes("i", buffer.shape))), layout, element.at)


def _nearer_axis(kernel: Kernel, element: Element, layout: Layout) -> Axis | None:
    """A broadcast takes one number from a block, so the loops should soon come back for the next.

    If they would not, return an axis along which to block a copy.
    """

    def wait(axis: Axis) -> int:
        alike = element.axes.intersection(kernel.axes) if axis in kernel.axes else element.axes.difference(kernel.axes)
        return math.prod(other.size for other in alike - {axis})

    if layout.lane_dim is None or min(map(wait, element.at[layout.lane_dim].axes), default=0) < LONG_WAIT:
        return None
    plain = [axis for index in element.at if not _slides(index) for axis in index.axes if index.stride(axis) == 1]
    return next((axis for axis in plain if wait(axis) < LONG_WAIT and 2 * axis.size >= layout.lanes), None)


def _pack(element: Element, axis: Axis, lanes: int) -> Pack:
    """The copy has a dimension for each axis that reads it, except where a window slides."""
    dims: dict[Axis, Index] = {}
    source = []
    for index, size in zip(element.at, element.buffer.shape, strict=True):
        if _slides(index):
            dims[whole := Axis(f"i{len(dims)}", size)] = index
            source.append(Index.of(whole))
            continue
        renamed = {}
        for old in sorted(index.axes, key=lambda old: -index.terms[old]):
            dims[new := Axis(f"i{len(dims)}", old.size)] = Index.of(old)
            renamed[old] = Index.of(new)
        source.append(index.substitute(renamed))
    copy = Element(Buffer(tuple(new.size for new in dims), element.buffer.dtype), tuple(dims.values()))
    return Pack(Element(element.buffer, tuple(source)), layout_for(copy, axis, lanes), copy.at)
