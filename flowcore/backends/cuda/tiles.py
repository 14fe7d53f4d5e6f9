"""The template for contractions: any of them is a matrix product, once its axes are sorted into rows and columns.

A block stages a tile of each operand in shared memory, through the operand's own index map and with zeros for
padding. Each thread then multiplies a few rows by a few columns in registers, and runs the epilogue on them.
Neighbours in memory, shared or global, move as one vector.
"""

import math
from dataclasses import replace
from typing import NamedTuple

from flowcore.backends.cuda.driver import BLOCK
from flowcore.backends.cuda.formulas import c_type
from flowcore.backends.cuda.launch import VECTOR_BYTES, Needs
from flowcore.backends.cuda.layouts import by_stride, largest, size, strides
from flowcore.backends.cuda.vectors import LaneWriter, is_vector
from flowcore.compiler.kernel import Kernel, Layouts, loads
from flowcore.compiler.plan import Code
from flowcore.symbolic.index import Axis, Guard, Index
from flowcore.symbolic.scalar import walk

SIDE = 16
"""A block's threads form a square."""
DEPTH = 32
"""The terms in a tile."""
SHAPES = ((64, 64), (64, 32), (32, 64), (32, 32), (64, 16), (16, 64), (32, 16), (16, 32), (16, 16))
"""The rows and columns of a tile, the most efficient first."""
LEAST = 8
"""With fewer rows, columns or terms than this, a tile would be mostly empty."""


class Sides(NamedTuple):
    """The axes of both operands, of only one, of only the other, and of the fold. Each is in memory order."""

    batch: list[Axis]
    row: list[Axis]
    column: list[Axis]
    term: list[Axis]


def sides(kernel: Kernel, layouts: Layouts) -> Sides | None:
    """None unless the kernel is a contraction that gains from tiles."""
    operands = [loads(walk([x])) for x in kernel.fold.step.arguments[:2]] if kernel.fold else []
    if not (kernel.fold and kernel.is_contraction and all(operands)):
        return None
    (a,), (b,) = operands
    axes = by_stride(kernel.axes, kernel.stores[0][0], layouts)
    row, column = ([axis for axis in axes if axis not in other.axes] for other in (b, a))
    row = [axis for axis in row if axis not in column]
    if axes and axes[-1] in row:
        row, column = column, row
    guards = [guard.value.axes for guard in kernel.fold.guards]
    if min(size(row), size(column), kernel.fold.length) < LEAST or any(g & {*row} and g & {*column} for g in guards):
        return None
    batch = [axis for axis in axes if axis not in (*row, *column)]
    return Sides(batch, row, column, by_stride(kernel.fold.axes, largest([a, b]) or a, layouts))


def emit(kernel: Kernel, layouts: Layouts, shape: tuple[int, int], parts: int = 1) -> Code:
    """The kernel's axes are (batch, row, column), and its fold has one."""
    assert kernel.fold is not None
    (batch, row, column), (term,) = kernel.axes, kernel.fold.axes
    down, across = -(-row.size // shape[0]), -(-column.size // shape[1])
    blocks, number = parts * batch.size * down * across, c_type(kernel.fold.start.dtype)
    fma = "fmaf" if number == "float" else "fma"
    i, j = Axis("i", shape[0] // SIDE), Axis("j", shape[1] // SIDE)
    by_row = int(row in loads(walk(kernel.fold.step.arguments[1:2]))[0].axes)
    width = math.gcd(j.size, column.size)

    writer = LaneWriter(_in_lanes(kernel, column, width), layouts, blocks * BLOCK)
    writer.declare(thread="threadIdx.x", block="blockIdx.x")
    writer.declare(top=f"block / {across} % {down} * {shape[0]}", left=f"block % {across} * {shape[1]}")
    writer.declare(batch=f"block / {across * down} % {batch.size}", part=f"block / {across * down * batch.size}")
    writer.declare(y=f"thread / {SIDE} * {i.size}", x=f"thread % {SIDE} * {j.size}")
    # The padding spreads a column over the banks, and keeps rows aligned for vector loads.
    for name, length in zip(("rows", "columns"), shape, strict=True):
        writer.line(f"__shared__ __align__(16) {number} {name}[{DEPTH}][{length + 4}];")
    writer.line(f"{number} total[{i.size}][{j.size}] = {{}};")
    with writer.loop(Axis("start", term.size), f"part * {DEPTH}", parts * DEPTH):
        _stage(writer, kernel, by_row, row, "top", shape[0])
        _stage(writer, kernel, 1 - by_row, column, "left", shape[1])
        writer.line("__syncthreads();")
        with writer.loop(Axis("k", DEPTH), unroll=8):
            writer.line(f"const auto a = *(const Pack<{number}, {i.size}>*)&rows[k][y];")
            writer.line(f"const auto b = *(const Pack<{number}, {j.size}>*)&columns[k][x];")
            with writer.loop(i, unroll=i.size), writer.loop(j, unroll=j.size):
                writer.line(f"total[i][j] = {fma}(a.at[i], b.at[j], total[i][j]);")
        writer.line("__syncthreads();")
    writer.lane, writer.total = writer.kernel.axes[-1], f"total[i][j + {writer.index}]"
    with writer.loop(i, unroll=i.size), writer.loop(j, step=width, unroll=j.size // width):
        writer.declare(row="top + y + i", column="left + x + j", item=f"column / {width}")
        with writer.block(f"if (row < {row.size} && column < {column.size})"):
            writer.store()
    source = writer.source()
    return Code(kernel, source, blocks, Needs(source, frozenset(writer.aligned)))


def _in_lanes(kernel: Kernel, axis: Axis, width: int) -> Kernel:
    """The kernel with `axis` counted by an item and a lane."""
    item, lane = Axis("item", axis.size // width), Axis("lane", width)
    split = kernel.substitute({axis: Index.of(item) * width + Index.of(lane)})
    return replace(split, axes=(*[other for other in kernel.axes if other != axis], item, lane))


def _stage(writer: LaneWriter, kernel: Kernel, side: int, axis: Axis, first: str, length: int) -> None:
    """Copy `length` rows or columns of an operand into shared memory. Neighbouring threads read what is nearest."""
    assert kernel.fold is not None
    (term,), (element,) = kernel.fold.axes, loads(walk([kernel.fold.step.arguments[side]]))
    steps, (other,) = strides([axis, term], element, writer.layouts), set(kernel.axes[1:]) - {axis}
    fast, span = (term, DEPTH) if steps[term] <= steps[axis] else (axis, length)
    own = tuple(guard for guard in kernel.fold.guards if other not in guard.value.axes)
    kernel = replace(kernel, fold=replace(kernel.fold, guards=own))

    # The widest vector that leaves no thread idle, and whose lanes are all padding or none.
    width = math.gcd(fast.size, length * DEPTH // BLOCK, VECTOR_BYTES // element.buffer.dtype.itemsize)
    while True:
        split = _in_lanes(kernel, fast, width)
        assert split.fold is not None
        operand, guards, lane = split.fold.step.arguments[side], split.fold.guards, split.axes[-1]
        scalars = walk([operand])
        shared = not any(lane in guard.value.axes for guard in guards)
        if width == 1 or (shared and is_vector(loads(scalars)[0], writer.layouts, lane)):
            break
        width //= 2

    writer.lane, tile, pack = lane, f"{axis}s", f"Pack<{c_type(operand.dtype)}, {width}>"
    turn, threads = Axis("turn", length * DEPTH // (BLOCK * width)), span // width
    near, far = f"thread % {threads} * {width}", f"thread / {threads} + turn * {BLOCK // threads}"
    with writer.loop(turn, unroll=turn.size):
        writer.declare(**dict(zip("km" if fast == term else "mk", (near, far), strict=True)))
        writer.declare(**{axis.name: f"{first} + m", term.name: "start + k"}, item=f"{fast} / {width}")
        writer.line(f"{pack} values{{}};")
        with writer.only_if([Guard(Index.of(axis), axis.size), Guard(Index.of(term), term.size), *guards]):
            writer.load(scalars, guards)
            with writer.loop(lane, unroll=width):
                writer.line(f"values.at[lane] = {writer.evaluate(scalars, '', guards)[operand]};")
        if fast == term:
            with writer.loop(lane, unroll=width):
                writer.line(f"{tile}[k + lane][m] = values.at[lane];")
        else:
            writer.line(f"*({pack}*)&{tile}[k][m] = values;")
