"""Places a plan's temporary buffers in one arena. Buffers that are never alive together share bytes."""

import bisect
from collections import defaultdict
from collections.abc import Container, Sequence

from flowcore.compiler.kernel import Buffer, Layouts

ALIGNMENT = 256
OVERLAP_BYTES = 1 << 25
"""A kernel over a larger buffer fills any device alone."""


def plan_memory(
    uses: Sequence[Sequence[Buffer]], layouts: Layouts, external: Container[Buffer], overlap: int
) -> tuple[dict[Buffer, int], int]:
    """Given the buffers in use at each moment, return each temporary's offset and the arena's size, in bytes.

    Unless a buffer is large, its bytes rest for `overlap` moments after its last use.
    """
    last_use = {buffer: moment for moment, buffers in enumerate(uses) for buffer in buffers if buffer not in external}
    freed: dict[int, list[Buffer]] = defaultdict(list)
    for buffer, moment in last_use.items():
        freed[moment + overlap * (buffer.nbytes <= OVERLAP_BYTES)].append(buffer)
    spans: dict[Buffer, tuple[int, int]] = {}
    taken: list[tuple[int, int]] = []
    for moment, buffers in enumerate(uses):
        for buffer in buffers:
            if buffer in last_use and buffer not in spans:
                size = -(-len(layouts[buffer].extent) * buffer.dtype.itemsize // ALIGNMENT) * ALIGNMENT
                start = _first_gap(taken, size)
                spans[buffer] = (start, start + size)
                bisect.insort(taken, spans[buffer])
        for buffer in freed[moment]:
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
