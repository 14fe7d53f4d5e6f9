"""Places a plan's temporary buffers in one arena. Buffers that are never alive together share bytes."""

import bisect
from collections.abc import Container, Sequence

from flowcore.compiler.kernel import Buffer, Layouts

ALIGNMENT = 256


def plan_memory(
    uses: Sequence[Sequence[Buffer]], layouts: Layouts, external: Container[Buffer]
) -> tuple[dict[Buffer, int], int]:
    """Given the buffers in use at each moment, return each temporary's offset and the arena's size, in bytes."""
    last_use = {buffer: moment for moment, buffers in enumerate(uses) for buffer in buffers if buffer not in external}
    spans: dict[Buffer, tuple[int, int]] = {}
    taken: list[tuple[int, int]] = []
    for moment, buffers in enumerate(uses):
        temporaries = [buffer for buffer in dict.fromkeys(buffers) if buffer in last_use]
        for buffer in temporaries:
            if buffer not in spans:
                size = -(-len(layouts[buffer].extent) * buffer.dtype.itemsize // ALIGNMENT) * ALIGNMENT
                start = _first_gap(taken, size)
                spans[buffer] = (start, start + size)
                bisect.insort(taken, spans[buffer])
        for buffer in temporaries:
            if last_use[buffer] == moment:
                taken.remove(spans[buffer])
    offsets = {buffer: start for buffer, (start, _) in spans.items()}
    return offsets, max((end for _, end in spans.values()), default=0)


def _first_gap(taken: list[tuple[int, int]], size: int) -> int:
    free = 0
    for start, end in taken:
        if start - free >= size:
            break
        free = end
    return free
