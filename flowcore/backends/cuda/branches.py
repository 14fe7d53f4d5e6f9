"""Spreads a plan's codes over the branches of a CUDA graph, so that those that share no memory run at once.

Most kernels of a step are too small to fill a GPU. Casts of weights, their gradients and their updates are all
off the chain from the input to the loss and back, and cost next to nothing beside it.
"""

from collections import defaultdict

from flowcore.backends.cuda.driver import BRANCHES, Turn
from flowcore.compiler.kernel import Buffer
from flowcore.compiler.plan import Plan


def spread(plan: Plan) -> list[Turn]:
    """The longest chain has branch 0 to itself, since a wait for another branch is slower than one for its own."""
    needs = _dependencies(plan)
    chain, turns = _longest_chain(needs), list[Turn]()
    last = dict.fromkeys(range(1, BRANCHES), -1)
    """The latest code on each of the other branches."""
    for code, needed in enumerate(needs):
        branch = 0
        if code not in chain and last:
            followed = [branch for branch in last if last[branch] in needed]
            branch = max(followed, key=last.__getitem__) if followed else min(last, key=last.__getitem__)
            last[branch] = code
        latest = {turns[other].branch: other for other in sorted(needed)}
        turns.append(Turn(branch, [other for where, other in latest.items() if where != branch]))
    return turns


def _dependencies(plan: Plan) -> list[set[int]]:
    """For each code, the earlier ones that write what it uses, or use what it writes."""

    def ends(buffer: Buffer) -> list[tuple[int, int]]:
        base, offset = plan.places[buffer]
        return [(base, offset), (base, offset + buffer.nbytes)]

    # Buffers of the arena overlap, so memory is cut into pieces wherever one starts or ends.
    cuts = {end: number for number, end in enumerate(sorted({end for buffer in plan.places for end in ends(buffer)}))}
    writers: dict[int, set[int]] = defaultdict(set)
    users: dict[int, set[int]] = defaultdict(set)
    needs = []
    for code, (kernel, *_) in enumerate(plan.codes):
        needed: set[int] = set()
        for buffer in kernel.buffers:
            for piece in range(*map(cuts.__getitem__, ends(buffer))):
                if buffer in kernel.written:
                    needed |= users[piece]
                    writers[piece], users[piece] = {code}, {code}
                else:
                    needed |= writers[piece]
                    users[piece].add(code)
        needs.append(needed - {code})
    return needs


def _longest_chain(needs: list[set[int]]) -> set[int]:
    lengths: list[int] = []
    for needed in needs:
        lengths.append(1 + max(map(lengths.__getitem__, needed), default=0))
    chain, candidates = set(), set(range(len(needs)))
    while candidates:
        chain.add(code := max(sorted(candidates), key=lengths.__getitem__))
        candidates = needs[code]
    return chain
