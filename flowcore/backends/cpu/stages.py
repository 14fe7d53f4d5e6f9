"""Finds stretches of a plan that are quicker a slab at a time: a few samples, say, or a few channels.

What one kernel writes is then still in the cache when the next reads it, and what no other kernel needs is never whole.
"""

from collections import Counter, deque
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from flowcore.backends.cpu import traffic
from flowcore.backends.cpu.slabs import Fitted, Member, Turns, one_turn
from flowcore.backends.cpu.traffic import Traffic
from flowcore.compiler.kernel import Buffer, Layouts

LARGE_BYTES = 1 << 20
"""Only a kernel with a buffer of this size starts a loop."""
SLAB_BYTES = range(1 << 15, 1 << 23)
"""What a turn may take of that buffer."""
MIN_TURNS = 4
WORTH = 0.03
"""The share of its traffic that a loop must save."""
PATIENCE = 12
"""After so many kernels that cannot join it, a loop ends."""


class _Stage(NamedTuple):
    """A loop, and the kernels that have moved out of its way. Together they stand for `taken` of the waiting ones."""

    gain: float
    turns: Turns
    taken: int
    before: list[Fitted]
    inside: list[Member]
    after: list[Fitted]


def stages(
    kernels: Sequence[Fitted], outside: Iterable[Buffer], layouts: Layouts
) -> Iterator[tuple[int, list[Fitted]]]:
    """Yield the kernels in running order, in groups, each with its number of turns."""
    waiting, users = deque(kernels), Counter([*outside, *_buffers(kernels)])
    while waiting:
        tries = [
            _grown(first, waiting, Traffic(turns, users, layouts)) for turns, first in _starts(waiting[0], layouts)
        ]
        if (best := max(filter(None, tries), key=lambda stage: stage.gain, default=None)) is None:
            yield 1, [waiting.popleft()]
            continue
        inside = Counter(_buffers(member.whole for member in best.inside))
        users.subtract(_buffers([waiting.popleft() for _ in range(best.taken)]))
        users.update([*inside.elements(), *_buffers(best.before + best.after)])
        private = {buffer for buffer, count in inside.items() if count == users[buffer]}
        yield 1, best.before
        yield best.turns.full, list(one_turn(best.inside, best.turns, private, layouts))
        if best.turns.whole % best.turns.each:
            yield 1, list(one_turn(best.inside, best.turns, private, layouts, left_over=True))
        waiting.extendleft(reversed(best.after))


def _buffers(kernels: Iterable[Fitted]) -> list[Buffer]:
    return [buffer for each in kernels for buffer in each.kernel.buffers]


def _starts(first: Fitted, layouts: Layouts) -> Iterator[tuple[Turns, Member]]:
    if (largest := max(buffer.nbytes for buffer in first.kernel.buffers)) < LARGE_BYTES:
        return
    longest = max((axis.size for axis in first.kernel.axes), default=0)
    tries = [Turns(count) for count in range(min(longest, largest // SLAB_BYTES.start) + 1)]
    if (axis := first.lane_axis) and axis.size % first.lanes:  # No even cut of it would have whole vectors.
        tries += [Turns(axis.size, first.lanes << power) for power in range(axis.size.bit_length())]
    for turns in tries:
        if turns.full >= MIN_TURNS and largest // turns.full in SLAB_BYTES:
            yield from ((turns, member) for member in first.ways(turns, layouts) if not member.merge)


class _Group:
    """Kernels that keep their order."""

    def __init__(self) -> None:
        self.kernels: list[Fitted] = []
        self.uses: set[Buffer] = set()
        self.writes: set[Buffer] = set()

    def add(self, fitted: Fitted) -> None:
        self.kernels.append(fitted)
        self.uses.update(fitted.kernel.buffers)
        self.writes |= fitted.kernel.written

    def precedes(self, fitted: Fitted) -> bool:
        return not (self.writes.isdisjoint(fitted.kernel.buffers) and self.uses.isdisjoint(fitted.kernel.written))


def _grown(first: Member, waiting: Iterable[Fitted], loop: Traffic) -> _Stage | None:
    """Return the best of the loops that start with `first`, if any is worth having."""
    before, members, inside, after = list[Fitted](), list[Member](), _Group(), _Group()

    def keeps_to_its_slab(member: Member) -> bool:
        """Turns run in any order, so all that touch a buffer which is written must cut it alike."""
        return all(
            cut and all(touch.cut == cut for touch in loop.touches.get(buffer, ()))
            for buffer, cut in member.cuts.items()
            if buffer in inside.writes or buffer in member.whole.kernel.written
        )

    best, total, idle = None, 0.0, 0
    for taken, fitted in enumerate(waiting, 1):
        may_join = any(map(loop.has_cut, fitted.kernel.buffers)) and not after.precedes(fitted)
        ways = [first] if taken == 1 else fitted.ways(loop.turns, loop.layouts) if may_join else ()
        member = max(filter(keeps_to_its_slab, ways), key=loop.gain, default=None)
        # A fold that is cut holds up the rest either way. To leave out any other kernel would probably end the loop.
        least = 0 if member and member.merge else -2 * loop.turns.full * traffic.CALL - max(total, 0) / 4
        if member and ((gain := loop.gain(member)) > least or taken == 1):
            total, idle = total + gain, 0
            members.append(member)
            loop.add(member)
            inside.add(member.whole)
            if member.merge:
                after.add(member.merge)
            if total > (best.gain if best else 0) and total > WORTH * loop.time + 4 * traffic.MEETING:
                best = _Stage(total, loop.turns, taken, [*before], [*members], [*after.kernels])
        elif not members or (idle := idle + 1) > PATIENCE:
            break
        elif inside.precedes(fitted) or after.precedes(fitted):
            after.add(fitted)
        else:
            before.append(fitted)
    return best
