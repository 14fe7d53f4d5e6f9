"""The template for contractions: any of them is a matrix product, once its axes are sorted into rows and columns.

A block stages a tile of each operand in shared memory, through the operand's own index map and with zeros for
padding. Each thread then multiplies a few rows by a few columns in registers, and runs the epilogue on them.
"""

from typing import NamedTuple

from flowcore.backends.cuda.driver import BLOCK
from flowcore.backends.cuda.formulas import Writer, c_type
from flowcore.backends.cuda.launch import Needs
from flowcore.backends.cuda.layouts import by_stride, largest, size, strides
from flowcore.compiler.kernel import Kernel, Layouts, loads
from flowcore.compiler.plan import Code
from flowcore.symbolic.index import Axis, Guard, Index
from flowcore.symbolic.scalar import Scalar, walk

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
    operands = kernel.fold.step.arguments[:2]
    by_row, by_column = operands[::-1] if row in loads(walk(operands[1:]))[0].axes else operands

    writer = Writer(kernel, layouts, blocks * BLOCK)
    writer.declare(thread="threadIdx.x", block="blockIdx.x")
    writer.declare(top=f"block / {across} % {down} * {shape[0]}", left=f"block % {across} * {shape[1]}")
    writer.declare(batch=f"block / {across * down} % {batch.size}", part=f"block / {across * down * batch.size}")
    writer.declare(y=f"thread / {SIDE} * {i.size}", x=f"thread % {SIDE} * {j.size}")
    # The padding spreads a column over the banks, and keeps rows aligned for vector loads.
    for name, length in zip(("rows", "columns"), shape, strict=True):
        writer.line(f"__shared__ __align__(16) {number} {name}[{DEPTH}][{length + 4}];")
    writer.line(f"{number} total[{i.size}][{j.size}] = {{}};")
    with writer.loop(Axis("start", term.size), f"part * {DEPTH}", parts * DEPTH):
        _stage(writer, by_row, "rows", row, "top", shape[0], column)
        _stage(writer, by_column, "columns", column, "left", shape[1], row)
        writer.line("__syncthreads();")
        with writer.loop(Axis("k", DEPTH), unroll=8), writer.loop(i, unroll=i.size), writer.loop(j, unroll=j.size):
            writer.line(f"total[i][j] = {fma}(rows[k][y + i], columns[k][x + j], total[i][j]);")
        writer.line("__syncthreads();")
    with writer.loop(i, unroll=i.size), writer.loop(j, unroll=j.size):
        writer.declare(row="top + y + i", column="left + x + j")
        with writer.block(f"if (row < {row.size} && column < {column.size})"):
            writer.finish("total[i][j]")
    source = writer.source()
    return Code(kernel, source, blocks, Needs(source))


def _stage(writer: Writer, operand: Scalar, tile: str, axis: Axis, first: str, length: int, other: Axis) -> None:
    """Copy `length` rows or columns into shared memory. Neighbouring threads read what is nearest in memory."""
    assert writer.kernel.fold is not None
    fold, scalars = writer.kernel.fold, walk([operand])
    (term,), (element,) = fold.axes, loads(scalars)
    steps = strides([axis, term], element, writer.layouts)
    turn = Axis("turn", length * DEPTH // BLOCK)
    with writer.loop(turn, unroll=turn.size):
        if steps[term] <= steps[axis]:
            writer.declare(k=f"thread % {DEPTH}", m=f"thread / {DEPTH} + turn * {BLOCK // DEPTH}")
        else:
            writer.declare(k=f"thread / {length} + turn * {BLOCK // length}", m=f"thread % {length}")
        writer.declare(**{axis.name: f"{first} + m", term.name: "start + k"})
        edges = [Guard(Index.of(axis), axis.size), Guard(Index.of(term), term.size)]
        guards = [guard for guard in fold.guards if other not in guard.value.axes]
        writer.line(f"{c_type(operand.dtype)} value = 0;")
        with writer.only_if([*edges, *guards]):
            writer.line(f"value = {writer.evaluate(scalars, '', guards)[operand]};")
        writer.line(f"{tile}[k][m] = value;")
