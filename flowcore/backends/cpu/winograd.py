"""Winograd's minimal filtering: a 3x3 convolution with a quarter of the multiplications, or a 5x5 with 36%.

Each pass of a convolution sums products of an image with either the taps or the output's gradient, and gives the
other. Cut into tiles and transformed, the three meet element by element, so that the sum becomes a batch of matrix
products. The rewrite works on index maps, and so serves all three passes.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, reduce
from typing import NamedTuple

import numpy as np

from flowcore.backends.cpu.cost import PER_CYCLE
from flowcore.backends.cpu.lanes import blocked
from flowcore.compiler.kernel import Buffer, Element, Fold, Kernel, Layouts, total
from flowcore.compiler.split import each_group
from flowcore.dtypes import bool_, float32, widened
from flowcore.symbolic.index import Axis, Guard, Index, combine, position, row_major
from flowcore.symbolic.scalar import Scalar, constant, select

SIDES = {3: (2, 4), 5: (2,)}
"""By the number of taps, the sides that a tile of the output may have."""
POINTS = {4: (0, 1, -1), 6: (0, 0.625, -0.625, 1.5, -1.5)}
"""By the side of a tile of the image, where the polynomials are evaluated. These round less than 1 and 2 do."""
TRANSFORM_CYCLES = 12
"""What it costs to compute a transformed vector, store it and load it again."""
MAX_GROUPS = 4
"""Each has kernels of its own to compile."""

Matrix = list[list[float]]
Grid = list[list[Scalar]]


class _Window(NamedTuple):
    """The image is read at `long + short`, or at `long - short` if `backwards`."""

    long: Axis
    short: Axis
    backwards: bool


def rewrite(kernel: Kernel, layouts: Layouts, lanes: int) -> list[Kernel] | None:
    """Return kernels that do the work of `kernel` sooner, and lay out their buffers, or else return None."""
    forms = []
    for group in each_group(kernel, MAX_GROUPS):
        if (form := _best_form(group, lanes)) is None:
            return None
        forms.append(form)
    return [part for form in forms for part in form.kernels(layouts)]


def _best_form(kernel: Kernel, lanes: int) -> _Form | None:
    if any(widened(element.buffer.dtype) != float32 for element in kernel.factors):
        return None
    for image, other in itertools.permutations(kernel.factors, 2):
        windows = list(_windows(kernel, image, other))
        taps = {window.short.size for window in windows}
        if len(windows) == 2 and len({*windows[0][:2], *windows[1][:2]}) == 4 and len(taps) == 1:
            forms = [_Form(kernel, image, other, windows, side, lanes) for side in SIDES[taps.pop()]]
            best = min(forms, key=_Form.cycles)
            if best.is_regular() and best.cycles() < best.direct_cycles():
                return best
    return None


def _windows(kernel: Kernel, image: Element, other: Element) -> Iterator[_Window]:
    assert kernel.fold is not None
    indices = [*image.at, *[guard.value for guard in kernel.fold.guards]]
    for summed, kept in itertools.product(kernel.fold.axes, kernel.axes):
        short, long = sorted((summed, kept), key=lambda axis: (axis.size not in SIDES, axis.size))
        if short.size in SIDES and {long, short} <= image.axes and summed in other.axes and kept not in other.axes:
            for step in (1, -1):
                along = {long: Index.of(long) - Index.of(short) * step}
                if not any(short in index.substitute(along).axes for index in indices):
                    yield _Window(long, short, step < 0)


class _Form:
    """The kernel in terms of tiles with `side` elements along each long axis."""

    def __init__(
        self, kernel: Kernel, image: Element, other: Element, windows: Sequence[_Window], side: int, lanes: int
    ) -> None:
        assert kernel.fold is not None
        self.kernel, self.fold, self.image, self.other = kernel, kernel.fold, image, other
        self.windows, self.side, self.lanes = windows, side, lanes
        self.taps, self.gives_taps = windows[0].short.size, windows[0].short in kernel.axes
        sliding = {axis for window in windows for axis in window[:2]}
        self.rest = [axis for axis in (*kernel.axes, *kernel.fold.axes) if axis not in sliding]
        taps, output = (set(kernel.axes), other.axes) if self.gives_taps else (other.axes, set(kernel.axes))
        self.channels = [axis for axis in self.rest if axis in image.axes and axis in taps and axis not in output]
        self.filters = [axis for axis in self.rest if axis in output and axis in taps and axis not in image.axes]
        self.samples = [axis for axis in self.rest if axis in image.axes and axis in output and axis not in taps]
        self.grid = [Axis(window.long.name, -(-window.long.size // side)) for window in windows]
        self.tiles = Axis("tile", math.prod(axis.size for axis in (*self.samples, *self.grid)))
        self.points = Axis("point", (side + self.taps - 1) ** 2)

    def is_regular(self) -> bool:
        """Whether this is a plain convolution: a grouped one has an axis that all three tensors share."""
        return (
            len(self.channels) == len(self.filters) == 1
            and len(self.samples) == len(self.rest) - 2
            and (self.windows[1].short in self.kernel.axes) == self.gives_taps
            and all(guard.value.axes <= self.image.axes for guard in self.fold.guards)
        )

    def cycles(self) -> float:
        channels, filters = (math.prod(axis.size for axis in axes) for axes in (self.channels, self.filters))
        channels, filters = (-(-count // self.lanes) * self.lanes for count in (channels, filters))
        transformed = self.tiles.size * (channels + filters) + channels * filters
        products = self.tiles.size * channels * filters
        return self.points.size * (products / PER_CYCLE + transformed * TRANSFORM_CYCLES) / self.lanes

    def direct_cycles(self) -> float:
        return self.kernel.size * self.fold.length / PER_CYCLE / self.lanes

    def kernels(self, layouts: Layouts) -> list[Kernel]:
        (channel,), (filter_,), tiles = self.channels, self.filters, self.tiles
        for_output, for_taps, for_image = _matrices(self.side, self.taps)
        # Each transformed tensor has a channel in the vector lanes. That of the taps is the one which is not summed.
        pair = (filter_, channel) if filter_ in self.kernel.axes else (channel, filter_)
        image, output, taps = [_Transformed(self, *axes) for axes in ((channel, tiles), (filter_, tiles), pair)]
        layouts |= {part.buffer: blocked(part.buffer.shape, 1, self.lanes) for part in (image, output, taps)}
        if self.gives_taps:
            second, result = output.made_by(for_output, self._read_output, "gradient"), taps
            last = taps.undone_by(for_taps, self._at_tap)
        else:
            second, result = taps.made_by(for_taps, self._read_tap, "taps"), output
            last = output.undone_by(for_output, self._at_output)
        factors = image, output if self.gives_taps else taps
        (summed,) = {*image.axes} - {*result.axes}
        step = Scalar("fma", float32, (*[part.element().load() for part in factors], total(float32)))
        fold = Fold(_loops([summed]), (), self.fold.start, step, self.fold.merge)
        axes = _loops([self.points, *result.axes])
        product = Kernel(f"{self.kernel.name}_product", axes, ((result.element(), total(float32)),), fold)
        return [image.made_by(for_image, self._read_image, "image"), second, product, last]

    def _at_output(self, *place: int) -> dict[Axis, Index]:
        return {w.long: Index.of(t) * self.side + k for w, t, k in zip(self.windows, self.grid, place, strict=True)}

    def _at_tap(self, *place: int) -> dict[Axis, Index]:
        last = self.taps - 1
        return {w.short: Index.of(last - k if w.backwards else k) for w, k in zip(self.windows, place, strict=True)}

    def _read_tap(self, *place: int) -> Scalar:
        return self.other.substitute(self._at_tap(*place)).load().cast(float32)

    def _read_output(self, *place: int) -> Scalar:
        return _load_or_zero(
            self.other, [Guard(Index.of(w.long), w.long.size) for w in self.windows], self._at_output(*place)
        )

    def _read_image(self, *place: int) -> Scalar:
        needed = [Guard(Index.of(window.long), window.long.size + self.taps - 1) for window in self.windows]
        return _load_or_zero(self.image, [*self.fold.guards, *needed], self._at_output(*place) | self._at_tap(0, 0))


class _Transformed:
    """One of the three tensors, as a matrix for each point."""

    def __init__(self, form: _Form, *axes: Axis) -> None:
        self.form, self.axes = form, axes
        # A transform reads or writes all the points at once, so they must not fall into the same cache sets.
        self.buffer = Buffer((form.points.size, axes[0].size, axes[1].size + (2 - axes[1].size) % 4), float32)
        parts = [*form.samples, *form.grid]
        self.loops = _loops([axes[0], *parts] if axes[1] == form.tiles else axes)
        self.tile = combine(zip(position(parts), row_major([axis.size for axis in parts]), strict=True))

    def element(self, point: int | None = None) -> Element:
        """At the product's axes, or at one point and the axes of a transform."""
        element = Element(self.buffer, position((self.form.points, *self.axes)))
        return (
            element
            if point is None
            else element.substitute({self.form.points: Index.of(point), self.form.tiles: self.tile})
        )

    def made_by(self, matrix: Matrix, read: Callable[[int, int], Scalar], name: str) -> Kernel:
        size = len(matrix[0])
        values = itertools.chain(*_both_ways(matrix, [[read(y, x) for x in range(size)] for y in range(size)]))
        stores = tuple((self.element(point), value) for point, value in enumerate(values))
        return Kernel(f"{self.form.kernel.name}_{name}", self.loops, stores)

    def undone_by(self, matrix: Matrix, at: Callable[[int, int], Mapping[Axis, Index]]) -> Kernel:
        """The kernel that transforms back, and then does what came after the fold for each element of a tile."""
        size, stores = len(matrix), list[tuple[Element, Scalar]]()
        given = [[self.element(y * size + x).load() for x in range(size)] for y in range(size)]
        for y, row in enumerate(_both_ways(np.transpose(matrix).tolist(), given)):
            for x, value in enumerate(row):
                stores += self.form.kernel.substitute(at(y, x)).given_total(value).stores
        return Kernel(self.form.kernel.name, self.loops, tuple(stores))


def _loops(axes: Sequence[Axis]) -> tuple[Axis, ...]:
    return tuple(axis for axis in axes if axis.size > 1)


def _load_or_zero(element: Element, guards: Sequence[Guard], at: Mapping[Axis, Index]) -> Scalar:
    value, zero = element.substitute(at).load().cast(float32), constant(0, float32)
    tests = [guard for guard in dict.fromkeys(guard.substitute(at) for guard in guards) if not guard.always]
    if not tests or any(guard.never for guard in tests):
        return zero if tests else value
    return select(reduce(Scalar.__and__, [Scalar("inside", bool_, detail=guard) for guard in tests]), value, zero)


def _both_ways(matrix: Matrix, grid: Grid) -> Grid:
    """matrix @ grid @ matrix.T"""
    rows = [[_dot(weights, row) for weights in matrix] for row in grid]
    return [[_dot(weights, column) for column in zip(*rows, strict=True)] for weights in matrix]


def _dot(weights: Sequence[float], values: Sequence[Scalar]) -> Scalar:
    terms = [(w, value) for w, value in zip(weights, values, strict=True) if w and value.instruction != "constant"]
    if not terms:
        return constant(0, float32)
    (weight, result), *rest = sorted(terms, key=lambda term: term[0] != 1)
    result = result if weight == 1 else result * weight
    for weight, value in rest:
        result = (
            result + value if weight == 1 else result - value if weight == -1 else value.call("fma", weight, result)
        )
    return result


@cache
def _matrices(side: int, count: int) -> tuple[Matrix, Matrix, Matrix]:
    """The transforms of the output, the taps and the image, by Toom-Cook. The last point of each is infinity."""
    points, polynomial = np.array(POINTS[side + count - 1]), np.polynomial.polynomial
    others = [np.delete(points, number) for number in range(len(points))]
    scales = np.array([np.prod(point - rest) for point, rest in zip(points, others, strict=True)])
    output = [*np.vander(points, side, True), np.eye(side)[-1]]
    taps = [*np.vander(points, count, True) / scales[:, None], np.eye(count)[-1]]
    image = [*[np.append(polynomial.polyfromroots(rest), 0) for rest in others], polynomial.polyfromroots(points)]
    return np.array(output).tolist(), np.array(taps).tolist(), np.array(image).tolist()
