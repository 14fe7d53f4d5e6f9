"""Rotations and other affine maps. A map is six numbers that take a point of the result to its source.

Bytes follow Pillow's rules, and floats follow torchvision's for tensors, where edges fade into the fill.
"""

import math
from typing import Any

import numpy as np

from flowvision.transforms.arguments import (
    PILLOW_FILTERS,
    Colour,
    Fill,
    Interpolation,
    InterpolationMode,
    Range,
    checked_fill,
    colour_for,
    image_fill,
    interpolation_of,
    mask_fill,
    numbers_of,
    pillow_colour,
    positive_range_of,
)
from flowvision.transforms.base import Transform, between, uniform_for
from flowvision.transforms.planes import (
    Array,
    Picture,
    Pixels,
    Rows,
    floats_of,
    is_host_bytes,
    is_large,
    is_picture,
    namespace,
    through_pictures,
)
from flowvision.transforms.resizing import cubic

__all__ = ["RandomAffine", "RandomRotation"]

Mode = InterpolationMode
Warp = tuple[Rows, tuple[int, int]]
"""An (N, 6) array of maps, and the height and width of the result."""

_FRACTION_BITS = 16  # Pillow finds nearest pixels in fixed point.


class _Warping(Transform):
    def __init__(self, interpolation: Interpolation, center: Range | None, fill: Fill) -> None:
        name = type(self).__name__
        self.interpolation, self.fill = warp_mode_of(name, interpolation), checked_fill(name, fill)
        self.center = None if center is None else numbers_of(name, "center", center, (2,))

    def apply(self, pixels: Pixels, drawn: Warp) -> Pixels:
        return warp(pixels, *drawn, self.interpolation, image_fill(self.fill))

    def apply_to_mask(self, mask: Pixels, drawn: Warp) -> Pixels:
        return warp(mask, *drawn, Mode.NEAREST, mask_fill(self.fill))


class RandomRotation(_Warping):
    """Turns anticlockwise by an angle within `degrees`. With `expand`, the result grows to hold it all."""

    columns = 1

    def __init__(
        self,
        degrees: float | Range,
        interpolation: Interpolation = Mode.NEAREST,
        expand: bool = False,
        center: Range | None = None,
        fill: Fill = 0,
    ) -> None:
        self.degrees, self.expand = _angles_of("RandomRotation", "degrees", degrees, (1, 2)), expand
        super().__init__(interpolation, center, 0 if fill is None else fill)

    @property
    def keeps_shape(self) -> bool:  # type: ignore[override]
        return not self.expand

    @property
    def takes_batches(self) -> bool:
        return not self.expand

    @staticmethod
    def get_params(degrees: Range) -> float:
        """Draw an angle for `functional.rotate`."""
        return float(between(uniform_for(None, 1), degrees)[0, 0])

    def draw(self, uniform: Rows, size: tuple[int, int]) -> Warp:
        return rotation(between(uniform[:, 0], self.degrees), size, self.center, self.expand)


class RandomAffine(_Warping):
    """Turns clockwise, shifts by a share `translate` of (width, height), scales and shears, all about `center`."""

    columns = 6

    def __init__(
        self,
        degrees: float | Range,
        translate: Range | None = None,
        scale: Range | None = None,
        shear: float | Range | None = None,
        interpolation: Interpolation = Mode.NEAREST,
        fill: Fill = 0,
        center: Range | None = None,
    ) -> None:
        name = "RandomAffine"
        self.degrees = _angles_of(name, "degrees", degrees, (1, 2))
        self.translate = None if translate is None else numbers_of(name, "translate", translate, (2,))
        if self.translate and not all(0 <= share <= 1 for share in self.translate):
            raise ValueError(f"{name}: translate is a share of the width and of the height, 0 to 1, got {translate}")
        self.scale = None if scale is None else positive_range_of(name, "scale", scale)
        self.shear = None if shear is None else _angles_of(name, "shear", shear, (1, 2, 4))
        super().__init__(interpolation, center, 0 if fill is None else fill)

    @staticmethod
    def get_params(
        degrees: Range, translate: Range | None, scale_ranges: Range | None, shears: Range | None, img_size: Range
    ) -> tuple[float, tuple[int, int], float, tuple[float, float]]:
        """Draw (angle, translate, scale, shear) for `functional.affine`. `img_size` is (width, height)."""
        drawn = RandomAffine(degrees, translate, scale_ranges, shears)._motions(uniform_for(None, 6), *img_size)
        angle, right, down, scale, shear_x, shear_y = drawn[0].tolist()
        return angle, (int(right), int(down)), scale, (shear_x, shear_y)

    def draw(self, uniform: Rows, size: tuple[int, int]) -> Warp:
        return affine_maps(self._motions(uniform, size[1], size[0]).tolist(), size, self.center), size

    def _motions(self, uniform: Rows, width: float, height: float) -> Rows:
        right, down = (self.translate[0] * width, self.translate[1] * height) if self.translate else (0, 0)
        shear = *(self.shear or ()), 0, 0, 0, 0
        bounds = self.degrees, (-right, right), (-down, down), self.scale or (1, 1), shear[:2], shear[2:4]
        motions = between(uniform, np.array(bounds).T)
        np.rint(motions[:, 1:3], out=motions[:, 1:3])
        return motions


def affine_maps(motions: list[Any], size: tuple[int, int], center: Range | None) -> Rows:
    """Return the maps that undo rows of (clockwise angle, right, down, scale, x shear, y shear), in degrees."""
    x, y = (size[1] / 2, size[0] / 2) if center is None else center
    maps = []
    for angle, right, down, scale, shear_x, shear_y in motions:
        turn = math.radians(angle)
        a, b = math.cos(turn), math.sin(turn)
        if angle % 90 == 0:
            a, b = round(a), round(b)
        c, d = -b, a
        if shear_x or shear_y:
            lean, tilt = math.tan(math.radians(shear_x)), math.tan(math.radians(shear_y))
            c, d = c + tilt * a, d + tilt * b
            a, b = a + lean * c, b + lean * d
        a, b, c, d = a / scale, b / scale, c / scale, d / scale
        maps.append((a, b, x - (a * (x + right) + b * (y + down)), c, d, y - (c * (x + right) + d * (y + down))))
    return np.array(maps)


def rotation(angles: Rows, size: tuple[int, int], center: Range | None = None, expand: bool = False) -> Warp:
    """Return the warp that turns each image anticlockwise by its angle."""
    height, width = size
    maps = affine_maps([(-angle, 0, 0, 1, 0, 0) for angle in angles.tolist()], size, center)
    if not expand:
        return maps, size
    if (angles != angles[0]).any():
        raise ValueError("RandomRotation: with expand=True the results differ in size. Transform each image by itself")
    matrices = maps.reshape(-1, 2, 3)
    if center is None and angles[0] % 90 == 0:
        grown = np.abs(matrices[0, :, :2]) @ (width, height)
    else:
        corners = matrices[0] @ np.array([[0, width, 0, width], [0, 0, height, height], [1, 1, 1, 1]])
        grown = np.ceil(corners.max(1)) - np.floor(corners.min(1))
    matrices[:, :, 2] -= matrices[:, :, :2] @ ((grown - (width, height)) / 2)
    return matrices.reshape(-1, 6), (int(grown[1]), int(grown[0]))


def warp_mode_of(name: str, interpolation: Interpolation) -> Mode:
    mode = interpolation_of(name, interpolation)
    if mode not in (Mode.NEAREST, Mode.NEAREST_EXACT, Mode.BILINEAR, Mode.BICUBIC):
        raise ValueError(f"{name}: interpolation is NEAREST, BILINEAR or BICUBIC, got {mode.name}")
    return mode


def warp(pixels: Pixels, maps: Rows, size: tuple[int, int], mode: Mode, fill: Colour) -> Pixels:
    """Apply one map to each image."""
    colour, nearest = colour_for("affine", fill, pixels), not PILLOW_FILTERS[mode]
    if is_picture(pixels):
        return _warp_picture(pixels, maps[0], size, mode, colour)
    if is_host_bytes(pixels) and pixels.shape[1] in (1, 3) and (not nearest or is_large(pixels)):
        return through_pictures(pixels, lambda picture, row: _warp_picture(picture, maps[row], size, mode, colour))
    if nearest:
        return _nearest(pixels, maps, size, colour)
    return _interpolate(pixels, maps, size, mode, colour, filled=fill is not None)


def _warp_picture(
    picture: Picture, numbers: Rows, size: tuple[int, int], mode: Mode, colour: tuple[Any, ...]
) -> Picture:
    from PIL import Image

    if picture.mode.startswith("I;16") and PILLOW_FILTERS[mode]:  # Pillow would blend bytes, not pixels.
        return _warp_picture(picture.convert("I"), numbers, size, mode, colour).convert(picture.mode)
    affine, fill = Image.Transform.AFFINE, pillow_colour(colour)
    return picture.transform(size[::-1], affine, numbers.tolist(), PILLOW_FILTERS[mode], fillcolor=fill)


class _Framed:
    """Images in a frame of one pixel, which stands for everything outside them."""

    def __init__(self, planes: Array, colour: tuple[Any, ...]) -> None:
        xp, (count, channels, self.height, self.width) = namespace(planes), planes.shape
        framed = xp.empty((channels, count, self.height + 2, self.width + 2), planes.dtype)
        framed[...] = xp.asarray(colour, planes.dtype).reshape(-1, 1, 1, 1)
        framed[:, :, 1:-1, 1:-1] = planes.transpose(1, 0, 2, 3)
        self._values = framed.reshape(channels, -1)
        self._origins = (xp.arange(count) * framed[0, 0].size + self.width + 3).reshape(-1, 1, 1)

    def at(self, y: Array, x: Array) -> Array:
        """Return (N, C, H, W) values from (N, H, W) integer places."""
        places = y.clip(-1, self.height)
        places *= self.width + 2
        places += x.clip(-1, self.width)
        return self._values.take(places + self._origins, 1).transpose(1, 0, 2, 3)


def _nearest(planes: Array, maps: Rows, size: tuple[int, int], colour: tuple[Any, ...]) -> Array:
    xp, unit = namespace(planes), 1 << _FRACTION_BITS
    upright = np.flatnonzero((maps[:, 1] == 0) & (maps[:, 3] == 0))
    places = []
    for axis, (per_x, per_y, shift) in enumerate((maps[:, :3].T, maps[:, 3:].T)):
        first = shift + per_x / 2 + per_y / 2
        step_x, step_y, start = np.floor(np.array([per_x, per_y, first]) * unit + 0.5)[:, :, None]
        terms = [step_x * np.arange(size[1]), step_y * np.arange(size[0])]
        terms[axis] += start
        # For a map that only scales and shifts, Pillow adds up its steps in floating point.
        steps = (per_x, per_y)[axis][upright, None].repeat(size[1 - axis], 1)
        steps[:, 0] = first[upright]
        terms[axis][upright] = np.floor(steps.cumsum(1)) * unit
        kind = np.int32 if abs(terms[0]).max() + abs(terms[1]).max() < 2**31 else np.int64
        place = xp.asarray(terms[0].astype(kind))[:, None] + xp.asarray(terms[1].astype(kind))[:, :, None]
        place >>= _FRACTION_BITS
        places.append(place)
    return _Framed(planes, colour).at(places[1], places[0])


def _interpolate(
    planes: Array, maps: Rows, size: tuple[int, int], mode: Mode, colour: tuple[Any, ...], filled: bool
) -> Array:
    xp, fades, (height, width) = namespace(planes), planes.dtype.kind == "f", planes.shape[2:]
    kind = floats_of(planes[:0]).dtype
    a, b, c, d, e, f = xp.asarray(maps.T, kind).reshape(6, -1, 1, 1)
    across, down = xp.arange(size[1], dtype=kind) + 0.5, xp.arange(size[0], dtype=kind)[:, None] + 0.5
    x, y = a * across + (b * down + c), d * across + (e * down + f)
    x_taps, y_taps = _taps(x, width, mode, fades), _taps(y, height, mode, fades)
    framed = _Framed(planes, (0,))
    values = xp.zeros((*planes.shape[:2], *size), kind)
    for row, row_weight in y_taps:
        for column, column_weight in x_taps:
            values += framed.at(row, column) * (row_weight * column_weight)[:, None]
    fill = xp.asarray(colour, kind).reshape(-1, 1, 1)
    if not fades:
        inside = (x >= 0) & (x < width) & (y >= 0) & (y < height)
        return xp.where(inside[:, None], values.clip(0, 255), fill).astype(np.uint8)
    if filled:
        cover: Array = sum(weight for _, weight in x_taps) * sum(weight for _, weight in y_taps)
        values = (values - fill) * cover[:, None] + fill
    return values.astype(planes.dtype, copy=False)


def _taps(places: Array, length: int, mode: Mode, fades: bool) -> list[tuple[Array, Array]]:
    """Return the neighbours of each place along an axis, with their weights."""
    centres = (places - 0.5).clip(-3, length + 2)
    before = namespace(places).floor(centres)
    past, index = centres - before, before.astype(np.int32)
    if mode is Mode.BILINEAR:
        taps = [(index, 1 - past), (index + 1, past)]
    else:
        taps = [(index + offset, cubic(past - offset, -1)) for offset in (-1, 0, 1, 2)]
    if fades:
        return [(tap, weight * ((tap >= 0) & (tap < length))) for tap, weight in taps]
    return [(tap.clip(0, length - 1), weight) for tap, weight in taps]


def _angles_of(name: str, argument: str, given: float | Range, lengths: tuple[int, ...]) -> tuple[float, ...]:
    angles = tuple(map(float, numbers_of(name, argument, given, lengths)))
    if len(angles) == 1 and angles[0] < 0:
        raise ValueError(f"{name}: one number for {argument} means that much either way, and cannot be {given}")
    return (-angles[0], angles[0]) if len(angles) == 1 else angles
