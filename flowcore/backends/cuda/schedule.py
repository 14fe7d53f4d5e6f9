"""Fits a kernel to the GPU: picks its template, and how many threads and blocks share each result."""

from dataclasses import replace

from flowcore.backends.cuda import tiles, vectors
from flowcore.backends.cuda.driver import BLOCK
from flowcore.backends.cuda.layouts import by_stride, flatten, largest, size, strides
from flowcore.compiler.kernel import Buffer, Element, Fold, Kernel, Layout, Layouts, loads, total
from flowcore.compiler.plan import Code
from flowcore.symbolic.index import Axis, Index, position

WARP = 32
SECTOR_BYTES, LINE_BYTES = 32, 128
"""The least that a load fetches, and what it fetches best."""
THREADS_PER_PROCESSOR = 1024
"""About how many keep a multiprocessor busy while some of them wait for memory."""
MAX_TERMS = 4096
"""The most that one thread adds up, which bounds the rounding error."""
SPLIT_TERMS = 32
"""A fold that leaves a thread fewer terms than this is not worth a second launch."""
MAX_UNROLLED = 2048
"""Bounds a kernel's instructions times its lanes, and with that the time to compile it."""


def schedule(kernel: Kernel, layouts: Layouts, processors: int) -> list[Code]:
    """Return the code for `kernel`. A long fold with few results takes two launches: parts, then their merge."""
    if sides := tiles.sides(kernel, layouts):
        return _tiled(kernel, sides, layouts, processors)
    stores, read = [element for element, _ in kernel.stores], largest(loads(kernel.step))
    guide = read if read and not kernel.is_contraction else largest(stores)
    assert guide is not None
    axes = by_stride([axis for axis in kernel.axes if axis != kernel.serial], guide, layouts)
    busy = processors * THREADS_PER_PROCESSOR
    item, lane = _vector(kernel, axes, guide, layouts, busy)
    flat = replace(flatten(kernel, (axes, Index.of(item) * lane.size + Index.of(lane))), axes=(item, lane))
    if (fold := kernel.fold) is None:
        return [vectors.emit(flat, layouts)]

    read = read or guide
    steps = strides([*axes, *fold.axes], read, layouts)
    # Where a result's terms are neighbours in memory, so are the threads that share it.
    along = bool(fold.axes) and min(steps, key=steps.__getitem__) in fold.axes
    wanted = max(busy // item.size, fold.length // MAX_TERMS, WARP * (along and not kernel.is_contraction))
    sharers = _power_of_two(min(wanted, fold.length // 4))

    def team_for(nbytes: int) -> int:
        """The largest team that leaves a block enough neighbouring items to read `nbytes` in one piece."""
        neighbours = 1 if along else min(item.size, nbytes // (lane.size * read.buffer.dtype.itemsize), WARP)
        return min(sharers, BLOCK // _power_of_two(neighbours))

    team, parts = team_for(SECTOR_BYTES), 1
    if fold.length > team * SPLIT_TERMS:
        team = team_for(LINE_BYTES)
        parts = min(sharers // team, fold.length // (team * 8))
    terms = sorted(fold.axes, key=steps.__getitem__, reverse=True)
    if team > 1:
        term = Axis("term", fold.length)
        flat, terms = flatten(flat, (terms, Index.of(term))), [term]
    assert flat.fold is not None
    flat = replace(flat, fold=replace(flat.fold, axes=tuple(terms)))
    if parts == 1:
        return [vectors.emit(flat, layouts, team, along)]
    first, merge = _split(kernel, axes, flat, Index.of(item) * lane.size + Index.of(lane), parts, layouts)
    return [vectors.emit(first, layouts, team, along, parts), *schedule(merge, layouts, processors)]


def _vector(kernel: Kernel, axes: list[Axis], guide: Element, layouts: Layouts, busy: int) -> tuple[Axis, Axis]:
    """The axes over threads, and over the neighbouring results that each takes, if `guide` can move them as one."""
    count, fold = size(axes), kernel.fold
    # A fold's lanes stay within one row, so that they share its guards and index arithmetic.
    row = axes[-1].size if fold and axes else count
    narrowest = min(e.buffer.dtype.itemsize for e in (guide, *kernel.elements) if e is guide or e.buffer.size >= count)
    for width in (8, 4, 2) if narrowest <= 2 else (4, 2):
        short = width * (len(kernel.step) + len(kernel.body)) <= MAX_UNROLLED
        enough = count * fold.length >= busy if fold else count // width >= busy // 4
        if short and enough and not row % width and not kernel.serial:
            item, lane = Axis("item", count // width), Axis("lane", width)
            probe = Kernel("", (), ((guide, total(guide.buffer.dtype)),))
            ((moved, _),) = flatten(probe, (axes, Index.of(item) * width + Index.of(lane))).stores
            if vectors.is_vector(moved, layouts, lane):
                return item, lane
    return Axis("item", count), Axis("lane", 1)


def _tiled(kernel: Kernel, sides: tiles.Sides, layouts: Layouts, processors: int) -> list[Code]:
    flat_axes = [Axis(name, size(axes)) for name, axes in sides._asdict().items()]
    batch, row, column, term = flat_axes
    flat = flatten(kernel, *zip(sides, position(flat_axes), strict=True))
    assert flat.fold is not None
    flat = replace(flat, axes=(batch, row, column), fold=replace(flat.fold, axes=(term,)))

    def count(shape: tuple[int, int]) -> int:
        return batch.size * -(-row.size // shape[0]) * -(-column.size // shape[1])

    # The largest tile that is mostly filled, unless that leaves processors idle and the fold is too short to split.
    fitting = [(m, n) for m, n in tiles.SHAPES if m < max(2 * row.size, 17) and n < max(2 * column.size, 17)]
    most = max(term.size // (4 * tiles.DEPTH), 1) if term.size > 16 * tiles.DEPTH else 1
    shape = next((shape for shape in fitting if count(shape) * most >= processors), fitting[-1])
    parts = max(min(2 * processors // count(shape), most), -(-term.size // (4 * MAX_TERMS)))
    if parts == 1:
        return [tiles.emit(flat, layouts, shape)]
    place = (Index.of(batch) * row.size + Index.of(row)) * column.size + Index.of(column)
    first, merge = _split(kernel, [*sides.batch, *sides.row, *sides.column], flat, place, parts, layouts)
    return [tiles.emit(first, layouts, shape, parts), *schedule(merge, layouts, processors)]


def _split(
    kernel: Kernel, axes: list[Axis], flat: Kernel, place: Index, parts: int, layouts: Layouts
) -> tuple[Kernel, Kernel]:
    """Return `flat` made to store each part's total, and `kernel` made to merge those. `place` counts `axes`."""
    assert kernel.fold is not None
    dtype, part = kernel.fold.start.dtype, Axis("part", parts)
    totals = Buffer((parts, size(axes)), dtype)
    layouts[totals] = Layout.dense(totals.shape)
    first = replace(
        flat, name=f"{kernel.name}_parts", stores=((Element(totals, (Index.of(part), place)), total(dtype)),)
    )
    each, counted = Axis("r0", parts), Layout.dense(tuple(axis.size for axis in axes)).offset(position(axes))
    step = kernel.fold.merge(total(dtype), Element(totals, (Index.of(each), counted)).load())
    return first, replace(kernel, fold=Fold((each,), (), kernel.fold.start, step, kernel.fold.merge), product=None)


def _power_of_two(limit: int) -> int:
    """The greatest that is at most `limit`, or 1."""
    return 1 << max(limit.bit_length() - 1, 0)
