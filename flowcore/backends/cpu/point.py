"""Emits formulas at one point of a register tile: index arithmetic, loads, instructions and stores."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cache, reduce

from flowcore.backends.cpu import halves, instructions, pairs, polynomials
from flowcore.backends.cpu.assembler import Assembler
from flowcore.backends.cpu.instructions import literal, memory_type, register_type, vector_type
from flowcore.backends.cpu.runs import Run, find_runs
from flowcore.compiler.kernel import Buffer, Element, Layouts, is_indexed
from flowcore.dtypes import DType, float32, int32, int64, is_half
from flowcore.symbolic.index import Axis, Guard, Index
from flowcore.symbolic.scalar import Scalar, walk

ZEROS = "@zeros = private constant [128 x i8] zeroinitializer"
"""Where a load goes instead of leaving its buffer."""


class Point:
    """`values` gives the kernel's axes in terms of `lane` and of loop counters, whose names are registers."""

    reloads = False
    """Keeps LLVM from holding what one step of a window has read for the next, which would spill the tile."""

    def __init__(
        self,
        asm: Assembler,
        parameters: Mapping[Buffer, str],
        layouts: Layouts,
        values: Mapping[Axis, Index],
        lane: Axis,
    ) -> None:
        self.asm, self.parameters, self.layouts, self.values, self.lane = (asm, parameters, layouts, values, lane)
        self.width, self.lanes = lane.size, _each_lane(lane)

    def evaluate(self, scalars: Sequence[Scalar], given: Mapping[Scalar, str]) -> dict[Scalar, str]:
        """Return the register of each of `scalars`, which are in order. Those `given` have one already."""
        registers = dict(given)
        for scalar in scalars:
            if scalar not in registers:
                registers[scalar] = self._emit(scalar, [registers[argument] for argument in scalar.arguments])
        return registers

    def formula(self, result: Scalar, given: Mapping[Scalar, str]) -> str:
        return self.evaluate(walk([result]), given)[result]

    def where(self, guards: Sequence[Guard], inside: str, outside: str, dtype: DType) -> str:
        """Choose between two registers, by guards on the kernel's axes."""
        bound = [guard.substitute(self.values) for guard in guards]
        if all(guard.always for guard in bound):
            return inside
        type_ = vector_type(dtype, self.width)
        return self.asm.value(f"select <{self.width} x i1> {self.mask(bound)}, {type_} {inside}, {type_} {outside}")

    def mask(self, guards: Sequence[Guard]) -> str:
        """The lanes in which the guards, already in terms of counters, all hold."""
        even = [g for g in guards if g.value.stride(self.lane) and len(g.value.axes) > 1 and not g.always]
        rest = [guard for guard in guards if guard not in even]
        lanes = self.lanes if any(self.lane in guard.value.axes for guard in rest) else self.lanes[:1]
        mask = self._gather("i1", [self.condition([guard.substitute(lane) for guard in rest]) for lane in lanes])
        for value, size in even:
            dtype = int32 if max(-value.low, value.high, size) < 1 << 31 else int64
            compared = f"{vector_type(dtype, self.width)} {self._counting(value, dtype)}, {literal(size, dtype)}"
            mask = self.asm.value(f"and <{self.width} x i1> {mask}, {self.asm.value(f'icmp ult {compared}')}")
        return mask

    def condition(self, guards: Sequence[Guard]) -> str:
        if any(guard.never for guard in guards):
            return "false"
        tests = [self.asm.value(f"icmp ult i64 {self._index(g.value)}, {g.size}") for g in guards if not g.always]
        return reduce(lambda a, b: self.asm.value(f"and i1 {a}, {b}"), tests) if tests else "true"

    def store(self, element: Element, value: Scalar, registers: Mapping[Scalar, str]) -> None:
        element = element.substitute(self.values)
        if value.instruction != "put":
            self._store(element, registers[value])
            return
        index, type_ = value.arguments[0], vector_type(value.dtype, self.width)
        for number, (point, picked) in enumerate(self._picked(element, index, registers[index])):
            lanes = range(number, number + point.width)
            point._store(picked, instructions.shuffle(self.asm, registers[value], type_, lanes))

    def _picked(self, element: Element, index: Scalar, register: str) -> list[tuple[Point, Element]]:
        """The element that `index` picks: for all the lanes at once if they agree on it, else for each."""

        def lane_of(number: int) -> Element:
            return element.picking(self.asm.value(f"extractelement <{self.width} x i64> {register}, i32 {number}"))

        leaves = [scalar.detail.substitute(self.values) for scalar in walk([index]) if is_indexed(scalar)]
        if all(leaf.substitute(self.lanes[0]) == leaf for leaf in leaves):
            return [(self, lane_of(0))]
        single = Point(self.asm, self.parameters, self.layouts, {}, self.lane._replace(size=1))
        return [(single, lane_of(number).substitute(lane)) for number, lane in enumerate(self.lanes)]

    def _store(self, element: Element, register: str) -> None:
        """An element outside its buffer is not stored."""
        across = [guard for guard in element.bounds if self.lane in guard.value.axes]
        with self.asm.when(self.condition([guard for guard in element.bounds if guard not in across])):
            self._store_lanes(element, register, across)

    def _store_lanes(self, element: Element, register: str, guards: Sequence[Guard]) -> None:
        dtype = element.buffer.dtype
        offset, type_ = element.at[0], memory_type(dtype)
        vector = f"<{self.width} x {type_}>"
        if dtype.kind == "b":
            register = self.asm.value(f"zext {vector_type(dtype, self.width)} {register} to {vector}")
        if offset.stride(self.lane) == 1 and self._is_whole_block(element, guards):
            address = self.address(element.buffer, offset.substitute(self.lanes[0]))
            self.asm.do(f"store {vector} {register}, ptr {address}, align {dtype.itemsize}")
            return
        runs = self._runs(offset, guards)
        for run in runs:
            run.store(self.asm, self.address(element.buffer, run.start), self.mask(guards), register, dtype, self.width)
        for number, lane in enumerate(() if runs else self.lanes):
            with self.asm.when(self.condition([guard.substitute(lane) for guard in guards])):
                value = self.asm.value(f"extractelement {vector} {register}, i32 {number}")
                self.asm.do(f"store {type_} {value}, ptr {self.address(element.buffer, offset.substitute(lane))}")

    def _runs(self, offset: Index, guards: Sequence[Guard]) -> list[Run]:
        inside = (n for n, lane in enumerate(self.lanes) if not any(g.substitute(lane).never for g in guards))
        return find_runs(offset, self.lane, inside, self.width)

    def _is_whole_block(self, element: Element, across: Sequence[Guard]) -> bool:
        """Whether the guards only cut a block short. A blocked layout has room for the lanes past its end."""
        layout = self.layouts[element.buffer]
        end = layout.shape[layout.lane_dim] if layout.lane_dim is not None and layout.lanes == self.width else None
        return all(guard.size == end and guard.value % self.width == Index.of(self.lane) for guard in across)

    def _emit(self, scalar: Scalar, arguments: list[str]) -> str:
        match scalar.instruction:
            case "constant":
                return literal(scalar.detail, scalar.dtype)
            case "load":
                key = scalar.detail.substitute(self.values), self.width
                if key not in self.asm.known:
                    self.asm.known[key] = self._load(key[0])
                register: str = self.asm.known[key]
                return register
            case "pick":
                picks = self._picked(scalar.detail.substitute(self.values), scalar.arguments[0], arguments[0])
                vectors, type_ = [point._load(element) for point, element in picks], register_type(scalar.dtype)
                if len(vectors) == 1:
                    return vectors[0]
                return self._gather(
                    type_, [self.asm.value(f"extractelement <1 x {type_}> {x}, i32 0") for x in vectors]
                )
            case "put":
                return arguments[1]
            case "cast" if is_half(scalar.dtype) or is_half(scalar.arguments[0].dtype):
                x = Scalar("given", scalar.arguments[0].dtype)
                return self.formula(halves.convert(x, scalar.dtype), {x: arguments[0]})
            case "fma" if scalar.arguments[0].dtype != scalar.dtype:
                if self.width == 16:
                    return instructions.multiply_pairs(self.asm, *arguments)
                given = [Scalar("given", argument.dtype) for argument in scalar.arguments]
                return self.formula(pairs.step(*given), dict(zip(given, arguments, strict=True)))
            case "inside":
                return self.mask([scalar.detail.substitute(self.values)])
            case "index":
                return self._counting(scalar.detail.substitute(self.values), scalar.dtype)
            case name if name in polynomials.FOR_FLOAT32 and scalar.dtype == float32:
                x = Scalar("given", float32)
                return self.formula(polynomials.FOR_FLOAT32[name](x), {x: arguments[0]})
        return instructions.compute(self.asm, scalar, arguments, self.width)

    def _load(self, element: Element) -> str:
        buffer, layout, type_ = (element.buffer, self.layouts[element.buffer], memory_type(element.buffer.dtype))
        offset = element.at[0]
        guards = () if offset.low in layout.extent and offset.high in layout.extent else element.bounds

        def read(what: str, lane: Mapping[Axis, Index]) -> str:
            inside = self.condition([guard.substitute(lane) for guard in guards])
            address = self.address(buffer, offset.substitute(lane))
            if inside != "true":
                address = self.asm.value(f"select i1 {inside}, ptr {address}, ptr @zeros")
            return self.asm.value(
                f"load {'volatile ' * self.reloads}{what}, ptr {address}, align {buffer.dtype.itemsize}"
            )

        vector, lanes = f"<{self.width} x {type_}>", self.lanes
        across = [guard for guard in guards if self.lane in guard.value.axes]
        stride = offset.stride(self.lane) if self._is_whole_block(element, across) else None
        if stride == 1:
            register = read(vector, lanes[0])
        elif stride != 0 and (runs := self._runs(offset, guards)):
            register, mask = "zeroinitializer", self.mask(guards)
            for run in runs:
                register = run.load(self.asm, self.address(buffer, run.start), mask, register, buffer.dtype, self.width)
        else:
            register = self._gather(type_, [read(type_, lane) for lane in (lanes[:1] if stride == 0 else lanes)])
        if buffer.dtype.kind == "b":
            register = self.asm.value(f"icmp ne {vector} {register}, zeroinitializer")
        return register

    def _counting(self, index: Index, dtype: DType) -> str:
        step, type_ = index.stride(self.lane), vector_type(dtype, self.width)
        lanes = self.lanes if step is None else self.lanes[:1]
        vector = self._gather("i64", [self._index(index.substitute(lane)) for lane in lanes])
        if dtype.itemsize < 8:
            vector = self.asm.value(f"trunc <{self.width} x i64> {vector} to {type_}")
        steps = ", ".join(f"{register_type(dtype)} {number * (step or 0)}" for number in range(self.width))
        return self.asm.value(f"add {type_} {vector}, <{steps}>") if step else vector

    def _gather(self, type_: str, scalars: list[str]) -> str:
        """A vector of one scalar for each lane, or of one for all."""
        vector, register = f"<{self.width} x {type_}>", "poison"
        uniform = len(set(scalars)) == 1
        for number, scalar in enumerate(scalars[:1] if uniform else scalars):
            register = self.asm.value(f"insertelement {vector} {register}, {type_} {scalar}, i32 {number}")
        return instructions.shuffle(self.asm, register, vector, [0] * self.width) if uniform else register

    def address(self, buffer: Buffer, offset: Index) -> str:
        """The constant is added last, so that the points of a tile share one base register."""
        address = self.parameters[buffer]
        for part in (self._index(Index(offset.terms)), str(offset.constant)):
            if part != "0":
                address = self.asm.value(f"getelementptr {memory_type(buffer.dtype)}, ptr {address}, i64 {part}")
        return address

    def _index(self, index: Index) -> str:
        if index not in self.asm.known:
            self.asm.known[index] = self._sum(index)
        register: str = self.asm.known[index]
        return register

    def _sum(self, index: Index) -> str:
        parts = []
        for atom, factor in sorted(index.terms.items(), key=lambda term: str(term[0])):
            if isinstance(atom, Axis):
                register = atom.name
            else:
                register = self.asm.value(
                    f"{'urem' if atom.remainder else 'udiv'} i64 {self._index(atom.of)}, {atom.by}"
                )
            parts.append(register if factor == 1 else self.asm.value(f"mul nsw i64 {register}, {factor}"))
        if index.constant or not parts:
            parts.append(str(index.constant))
        return reduce(lambda a, b: self.asm.value(f"add nsw i64 {a}, {b}"), parts)


@cache
def _each_lane(lane: Axis) -> list[dict[Axis, Index]]:
    return [{lane: Index.of(number)} for number in range(lane.size)]
