"""Cuts a kernel into tasks. They spread it over the threads, and they are also its blocks for the caches."""

import math

from flowcore.backends.cpu.cost import Schedule, streamed
from flowcore.compiler.kernel import Kernel, loads
from flowcore.symbolic.index import Axis

TASK_CYCLES = 12_000
"""About this much work makes one task: enough to hide the cost of claiming it."""
MAX_TASKS = 512
BLOCK_BYTES = 128 * 1024
"""What stays in a core's own cache while the tiles pass over it."""
MIN_PART_LENGTH, MAX_PART_LENGTH = 256, 2048
"""Steps of a fold. A longer run of additions to one total would round too much."""
MIN_BLOCK_PASSES = 8


def chunks(kernel: Kernel, schedule: Schedule) -> list[int]:
    """How many steps of the fold's outermost axes make one part. There are none if it is better left whole."""
    if not kernel.fold:
        return []
    buffers = {element.buffer for element in loads(kernel.step)}
    steps = math.prod(map(schedule.vectors, kernel.fold.axes))
    parts = min(
        max(sum(buffer.nbytes for buffer in buffers) // BLOCK_BYTES, steps // MAX_PART_LENGTH),
        steps // MIN_PART_LENGTH,
        sum(buffer.size for buffer in buffers) // (8 * kernel.size),
    )
    found = []
    for axis in kernel.fold.axes:
        if parts < 2:
            break
        found.append(min(-(-schedule.vectors(axis) // parts) * schedule.width(axis), axis.size))
        parts //= schedule.vectors(axis)
    return found


def shares(kernel: Kernel, schedule: Schedule) -> dict[Axis, int]:
    """Into how many ranges each axis is cut. Neighbouring tasks differ in the last of these."""
    counts = _blocks(kernel, schedule)
    wanted = min(math.ceil(schedule.cycles / TASK_CYCLES), MAX_TASKS) // math.prod(counts.values())
    for axis in kernel.axes:
        if axis != kernel.serial:
            more = max(1, min(schedule.passes(axis) // counts.get(axis, 1), wanted))
            counts[axis], wanted = counts.get(axis, 1) * more, wanted // more
    return counts


def _blocks(kernel: Kernel, schedule: Schedule) -> dict[Axis, int]:
    """A task of a product has a block of the streamed operand, and goes over it once for each panel of the other."""
    operands = loads(kernel.step) if kernel.is_contraction else []
    others = streamed(kernel.axes, [element.at[0] for element in operands], schedule.lane_axis)
    if not others:
        return {}
    buffer = next(element.buffer for element in operands if others[0] in element.axes)
    axes = [axis for axis in kernel.axes if axis != schedule.lane_axis]
    most = math.prod(map(schedule.passes, axes)) // MIN_BLOCK_PASSES
    counts, wanted = {}, max(1, min(buffer.nbytes // BLOCK_BYTES, most))
    for axis in axes:
        counts[axis] = min(schedule.passes(axis), wanted)
        wanted = -(-wanted // counts[axis])
    return counts
