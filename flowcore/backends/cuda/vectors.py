"""The template for maps and folds. A thread takes a few neighbouring results, and moves them as one vector.

A team of threads may share their fold: it takes the terms in turns, then merges its totals in a fixed tree,
by shuffles within a warp and through shared memory between warps.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

from flowcore.backends.cuda.driver import BLOCK
from flowcore.backends.cuda.formulas import Writer, c_type, condition, literal
from flowcore.backends.cuda.launch import Needs
from flowcore.compiler.kernel import Buffer, Element, Fold, Kernel, Layouts, total
from flowcore.compiler.plan import Code
from flowcore.symbolic.index import Axis, Guard, Index, picked_axis
from flowcore.symbolic.scalar import Scalar, walk


def is_vector(element: Element, layouts: Layouts, lane: Axis) -> bool:
    """Whether the lanes' elements are neighbours that start on a multiple of their number, all inside or all out."""
    offset = layouts[element.buffer].offset(element.at)
    rest = [offset.constant, *[factor for atom, factor in offset.terms.items() if atom != lane]]
    return (
        offset.stride(lane) == 1
        and not any(factor % lane.size for factor in rest)
        and not any(lane in guard.value.axes for guard in element.bounds)
        and picked_axis(element.at) is None
    )


def emit(kernel: Kernel, layouts: Layouts, team: int = 1, along: bool = False, parts: int = 1) -> Code:
    """The kernel's axes are (item, lane). With `along`, a team's threads are neighbours; else its items are."""
    item, _ = kernel.axes
    items = BLOCK // team
    groups = -(-item.size // items)
    writer = LaneWriter(kernel, layouts, groups * parts * BLOCK)
    slot, member = (f"thread / {team}", f"thread % {team}") if along else (f"thread % {items}", f"thread / {items}")
    writer.declare(thread="threadIdx.x", block="blockIdx.x")
    if parts > 1:
        writer.declare(part=f"block / {groups}")
    writer.declare(item=f"{f'block % {groups}' if parts > 1 else 'block'} * {items} + {slot}")
    if team > 1:
        writer.declare(member=member)
    if kernel.fold:
        writer.fold(kernel.fold, team, parts)
    if kernel.fold and team > 1:
        writer.merge(kernel.fold, *((team // 2, 1) if along else (BLOCK // 2, items)))
    writer.line(f"if (item >= {item.size}{' || member' * (team > 1)}) return;")
    with writer.loop(kernel.serial) if kernel.serial else ExitStack():
        writer.store()
    source = writer.source()
    return Code(kernel, source, groups * parts, Needs(source, frozenset(writer.aligned)))


class LaneWriter(Writer):
    """The kernel's last axes are (item, lane). What is next to each other along the lane moves as one vector."""

    def __init__(self, kernel: Kernel, layouts: Layouts, threads: int) -> None:
        super().__init__(kernel, layouts, threads)
        *_, self.item, self.lane = kernel.axes
        self.aligned: set[Buffer] = set()
        self.index = "lane" if self.lane.size > 1 else "0"
        self.total = f"total.at[{self.index}]"

    def fold(self, fold: Fold, team: int, parts: int) -> None:
        self.line(f"{self._pack(fold.start)} total;")
        with self.lanes():
            self.line(f"{self.total} = {literal(fold.start.detail, fold.start.dtype)};")
        own = [guard for guard in fold.guards if self.lane in guard.value.axes]
        common = [guard for guard in fold.guards if guard not in own]
        with self.block(f"if (item < {self.item.size})"), ExitStack() as loops:
            first = 0 if team == 1 else "member" + f" + part * {team}" * (parts > 1)
            for axis in fold.axes:
                # Unrolling keeps several loads in flight.
                loops.enter_context(self.loop(axis, first, team * parts, 4 * (axis is fold.axes[-1] and axis.size > 8)))
            with self.only_if(common):
                self.load(self.kernel.step, common)
                with self.lanes(), self.only_if(own):
                    self.line(f"{self.total} = {self.evaluate(self.kernel.step, self.total, fold.guards)[fold.step]};")

    def merge(self, fold: Fold, widest: int, narrowest: int) -> None:
        """Every thread of the block comes here, whether it has an item or not."""
        self.line("#pragma unroll")
        with self.block(f"for (int gap = {widest}; gap >= {narrowest}; gap /= 2)"):
            self.line(f"const {self._pack(fold.start)} others = partner(total, gap);")
            merged = fold.merge(total(fold.start.dtype), other := Scalar("given", fold.start.dtype))
            with self.lanes():
                names = self.evaluate(walk([merged]), self.total, given={other: f"others.at[{self.index}]"})
                self.line(f"{self.total} = {names[merged]};")

    def store(self) -> None:
        self.load(self.kernel.body, ())
        packed = [(element, value) for element, value in self.kernel.stores if self._moves_whole(element)]
        for number, (_, value) in enumerate(packed):
            self.line(f"{self._pack(value)} out{number};")
        with self.lanes():
            self.finish(self.total, {element: f"out{number}.at[lane]" for number, (element, _) in enumerate(packed)})
        for number, (element, value) in enumerate(packed):
            self.line(f"*({self._pack(value)}*)&{self._first(element)} = out{number};")

    def load(self, scalars: Sequence[Scalar], checked: Sequence[Guard]) -> None:
        self.held = {}
        for scalar in scalars:
            if scalar.instruction == "load" and scalar.detail not in self.held and self._moves_whole(scalar.detail):
                pack, name = self._pack(scalar), f"in{len(self.held)}"
                text = f"*(const {pack}*)&{self._first(scalar.detail)}"
                guards = [guard for guard in scalar.detail.bounds if guard not in checked]
                self.line(
                    f"{pack} {name}" + (f"{{}}; if ({condition(guards)}) {name}" if guards else "") + f" = {text};"
                )
                self.held[scalar.detail] = f"{name}.at[lane]"

    def _moves_whole(self, element: Element) -> bool:
        return self.lane.size > 1 and is_vector(element, self.layouts, self.lane)

    def _first(self, element: Element) -> str:
        self.aligned.add(element.buffer)
        return f"b{self.kernel.buffers.index(element.buffer)}[{self.offset(element) - Index.of(self.lane)}]"

    def _pack(self, scalar: Scalar) -> str:
        return f"Pack<{c_type(scalar.dtype)}, {self.lane.size}>"

    @contextmanager
    def lanes(self) -> Iterator[None]:
        with self.loop(self.lane, unroll=self.lane.size) if self.lane.size > 1 else ExitStack():
            yield
