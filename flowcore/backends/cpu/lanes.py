"""Chooses the axis that lies in a kernel's vector lanes, and with it the layouts of what the kernel writes."""

from __future__ import annotations

import math
from collections import ChainMap
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from flowcore.backends.cpu.addresses import Address, offset_of
from flowcore.backends.cpu.cost import PER_CYCLE, Outline, Schedule, access_of, best_schedule, streamed
from flowcore.backends.cpu.target import Target
from flowcore.compiler.kernel import Buffer, Element, Kernel, Layout, Layouts, loads
from flowcore.dtypes import Shape, float32, is_float, widened
from flowcore.symbolic.index import Axis, Index, row_major, with_item

WIDE = 32
"""A convolution with this many filters has them in its lanes, so that a wide network keeps one layout throughout."""
FAR = 256
"""A fold whose vectors lie this many elements apart meets a new page, or the same few cache sets, at every step."""
MIN_REUSE = 32


class Choice(NamedTuple):
    schedule: Schedule
    layouts: Layouts
    """Of the buffers that the kernel writes."""
    repacks: Layouts
    """The layouts into which operands are first copied."""

    @property
    def cycles(self) -> float:
        return self.schedule.cycles + sum(buffer.size for buffer in self.repacks) / PER_CYCLE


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
        repacks = dict(_repacks(kernel, known, axis, lanes)) if axis and kernel.is_contraction else {}
        outline = Outline.of(kernel, known.new_child(repacks))
        yield Choice(best_schedule(outline, axis, lanes if axis else 1, target), new, repacks)


def blocked(shape: Shape, dim: int, lanes: int) -> Layout:
    """The blocks of `dim` are outermost. So the other dimensions stay dense, and can be one long loop."""
    inner = [stride * lanes for stride in row_major(with_item(shape, dim, 1))]
    block = math.prod(shape) // shape[dim] * lanes
    # Blocks a large power of two apart would compete for a few cache sets.
    return Layout(shape, with_item(tuple(inner), dim, block + 16 * (block % 256 == 0)), dim, lanes)


def _candidates(kernel: Kernel, lanes: int) -> list[Axis]:
    axes = [a for a in (*kernel.axes[::-1], *(kernel.fold.axes[::-1] if kernel.fold else ())) if a != kernel.serial]
    if not kernel.is_contraction:
        return axes
    # Not an axis that a window slides along: whatever came next would find its result hard to read.
    operands = loads(kernel.step)
    indices = [index for element in operands for index in element.at]
    sliding = {axis for index in indices if len(index.axes) > 1 for axis in index.terms}
    axes = [axis for axis in axes if Index.of(axis) in indices and axis not in sliding]
    dense = [Layout.dense(element.buffer.shape).offset(element.at) for element in operands]
    wide = [
        axis
        for axis in axes
        if axis.size >= WIDE and -axis.size % lanes <= axis.size / 4 and len(streamed(kernel.axes, dense, axis)) > 1
    ]
    return wide or axes


def layout_for(element: Element, axis: Axis | None, lanes: int) -> Layout:
    """The layout in which `element` is read or written a vector at a time, if there is one."""
    if axis is None or Index.of(axis) not in element.at:
        return Layout.dense(element.buffer.shape)
    return blocked(element.buffer.shape, element.at.index(Index.of(axis)), lanes)


def _repacks(
    kernel: Kernel, layouts: Mapping[Buffer, Layout], axis: Axis, lanes: int
) -> Iterator[tuple[Buffer, Layout]]:
    assert kernel.fold is not None
    for element in loads(kernel.step):
        if isinstance(element, Address) or Index.of(axis) not in element.at:
            continue
        offset, better = offset_of(element, layouts), layout_for(element, axis, lanes)
        is_far = kernel.fold.axes and abs(offset.stride(kernel.fold.axes[-1]) or 0) >= FAR
        is_reused = kernel.size * kernel.fold.length >= MIN_REUSE * element.buffer.size
        is_slow = access_of(offset, axis, lanes).scattered or (is_far and is_reused and axis in kernel.axes)
        if (
            is_slow
            and better != layouts[element.buffer]
            and not access_of(better.offset(element.at), axis, lanes).scattered
        ):
            yield element.buffer, better
