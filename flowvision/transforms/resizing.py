"""Resizing, of whole images or of a box in each.

Bytes follow Pillow's rules, and floats follow torch's. On the host the work goes to cykooz.resizer or to Pillow, an
image at a time and without the GIL. Anything else is two products with matrices of weights.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from flowvision.transforms import boxes
from flowvision.transforms.arguments import (
    PILLOW_FILTERS,
    Interpolation,
    InterpolationMode,
    Range,
    Size,
    interpolation_of,
    pair_of,
    positive_range_of,
    range_of,
)
from flowvision.transforms.base import Transform, uniform_for
from flowvision.transforms.boxes import Box
from flowvision.transforms.crops import crop
from flowvision.transforms.forms import unpack
from flowvision.transforms.planes import (
    Array,
    Pixels,
    Rows,
    floats_of,
    is_host_bytes,
    is_picture,
    namespace,
    rounded_like,
    size_of,
    through_pictures,
)
from flowvision.transforms.resizers import RESIZERS

__all__ = ["RandomResizedCrop", "Resize"]

Mode = InterpolationMode

_MAX_PIXELS = 1 << 30


class Resize(Transform):
    """To (height, width), or so that the shorter side is `size` and the longer at most `max_size`."""

    keeps_shape = False

    def __init__(
        self,
        size: Size | None,
        interpolation: Interpolation = Mode.BILINEAR,
        max_size: int | None = None,
        antialias: bool | None = True,
    ) -> None:
        self.size: int | tuple[int, int] | None = None
        if size is not None or max_size is None:
            pair = pair_of("Resize", size)  # type: ignore[arg-type]
            self.size = pair if np.size(size) == 2 else pair[0]  # type: ignore[arg-type]
        if max_size is not None and (isinstance(self.size, tuple) or max_size <= (self.size or 0)):
            raise ValueError(f"Resize: max_size needs one smaller size, for the shorter side, got {max_size}, {size}")
        self.interpolation = interpolation_of("Resize", interpolation)
        self.max_size, self.antialias = max_size, antialias

    def draw(self, uniform: Rows, size: tuple[int, int]) -> tuple[list[Box], tuple[int, int]]:
        whole = [(0, 0, *size)] * len(uniform)
        if isinstance(self.size, tuple | list):
            return whole, self.size
        short, long = sorted(size)
        if self.size is not None:
            short, long = self.size, int(self.size * long / short)
        if self.max_size is not None and (self.size is None or long > self.max_size):
            short, long = max(int(self.max_size * short / long), 1), self.max_size
        return whole, (long, short) if size[1] <= size[0] else (short, long)

    def apply(self, pixels: Pixels, drawn: tuple[list[Box], tuple[int, int]]) -> Pixels:
        return pixels if drawn[1] == size_of(pixels) else resize(pixels, *drawn, self.interpolation, self.antialias)

    def apply_to_mask(self, mask: Pixels, drawn: tuple[list[Box], tuple[int, int]]) -> Pixels:
        return resize(mask, *drawn, Mode.NEAREST_EXACT)


class RandomResizedCrop(Transform):
    """Resizes a box with a random share `scale` of the area, and a random `ratio` of width to height."""

    keeps_shape = False
    columns = boxes.COLUMNS

    def __init__(
        self,
        size: Size,
        scale: Range = (0.08, 1.0),
        ratio: Range = (3 / 4, 4 / 3),
        interpolation: Interpolation = Mode.BILINEAR,
        antialias: bool | None = True,
    ) -> None:
        name = "RandomResizedCrop"
        self.size, self.scale = pair_of(name, size), range_of(name, "scale", scale, 0)
        self.ratio = positive_range_of(name, "ratio", ratio)
        self.interpolation, self.antialias = interpolation_of(name, interpolation), antialias

    @staticmethod
    def get_params(img: Any, scale: Range, ratio: Range) -> Box:
        """Draw (top, left, height, width) for `functional.resized_crop`."""
        size = size_of(unpack("RandomResizedCrop", img)[0])
        return RandomResizedCrop(1, scale, ratio).draw(uniform_for(None, boxes.COLUMNS), size)[0]

    def draw(self, uniform: Rows, size: tuple[int, int]) -> list[Box]:
        return [boxes.draw_box(row, size, self.scale, self.ratio) or self._middle(*size) for row in uniform.tolist()]

    def rows_read(self, drawn: list[Box], size: tuple[int, int]) -> range:
        ((top, _, height, _),) = drawn
        return range(top, top + height)

    def apply(self, pixels: Pixels, drawn: list[Box]) -> Pixels:
        return resize(pixels, drawn, self.size, self.interpolation, self.antialias)

    def apply_to_mask(self, mask: Pixels, drawn: list[Box]) -> Pixels:
        return resize(mask, drawn, self.size, Mode.NEAREST_EXACT)

    def _middle(self, height: int, width: int) -> Box:
        """Return the largest central box of an allowed ratio."""
        rows = max(min(height, round(width / self.ratio[0])), 1)
        columns = max(min(width, round(height * self.ratio[1])), 1)
        return (height - rows) // 2, (width - columns) // 2, rows, columns


def resize(
    pixels: Pixels, areas: list[Box], size: tuple[int, int], mode: Mode, antialias: bool | None = True
) -> Pixels:
    """Resize one box of each image. No pixel outside the box counts."""
    if size[0] * size[1] > _MAX_PIXELS:  # If cykooz cannot allocate, it ends the process.
        raise ValueError(f"resize: a result has at most {_MAX_PIXELS} pixels, and {size[0]}x{size[1]} was asked for")
    if is_picture(pixels):
        picture = pixels if areas[0] == (0, 0, pixels.height, pixels.width) else crop(pixels, *areas[0])
        if mode in RESIZERS and picture.mode in ("L", "RGB"):
            return RESIZERS[mode].picture(picture, size)
        return picture.resize(size[::-1], PILLOW_FILTERS[mode])
    is_bytes = pixels.dtype.type is np.uint8
    antialias = bool(antialias) or is_bytes
    if isinstance(pixels, np.ndarray) and (is_bytes or pixels.dtype == np.float32) and antialias and mode in RESIZERS:
        return RESIZERS[mode].planes(pixels, areas, size)
    if mode in (Mode.NEAREST, Mode.NEAREST_EXACT):
        return _pick(pixels, np.array(areas), size, centred=mode is Mode.NEAREST_EXACT or is_bytes)
    if is_host_bytes(pixels):
        return through_pictures(pixels, lambda picture, row: resize(picture, [areas[row]], size, mode))
    return _resize_by_products(pixels, np.array(areas), size, mode, antialias)


def _pick(planes: Array, areas: Rows, size: tuple[int, int], centred: bool) -> Array:
    def nearest(starts: Rows, lengths: Rows, count: int) -> Array:
        steps = lengths[:, None] / count
        if centred:  # Pillow adds up its steps, and their rounding decides the ties.
            places = np.hstack([steps / 2, steps.repeat(count - 1, 1)]).cumsum(1)
        else:
            places = steps.astype(np.float32) * np.arange(count, dtype=np.float32)
        return xp.asarray(starts[:, None] + np.minimum(places.astype(np.intp), lengths[:, None] - 1))

    xp = namespace(planes)
    ys, xs = nearest(areas[:, 0], areas[:, 2], size[0]), nearest(areas[:, 1], areas[:, 3], size[1])
    if (areas == areas[0]).all():
        return planes[:, :, ys[0]].take(xs[0], 3)
    count, channels, height, width = planes.shape
    rows = (xp.arange(count)[:, None] * height + ys) * width
    picked = planes.transpose(1, 0, 2, 3).reshape(channels, -1).take(rows[:, :, None] + xs[:, None], 1)
    return picked.transpose(1, 0, 2, 3)


def cubic(distance: Array, a: float) -> Array:
    """Return the weights of cubic interpolation. The more negative `a`, the sharper."""
    x = abs(distance)
    return (((a + 2) * x - a - 3) * x * x + 1) * (x < 1) + a * (((x - 5) * x + 8) * x - 4) * ((x >= 1) & (x < 2))


_FILTERS: dict[Mode, Callable[[Any, Array], Array]] = {
    Mode.BILINEAR: lambda xp, x: xp.maximum(1 - abs(x), 0),
    Mode.BICUBIC: lambda xp, x: cubic(x, -0.5),
    Mode.BOX: lambda xp, x: ((x > -0.5) & (x <= 0.5)) * 1.0,
    Mode.HAMMING: lambda xp, x: xp.sinc(x) * (0.54 + 0.46 * xp.cos(np.pi * x)) * (abs(x) < 1),
    Mode.LANCZOS: lambda xp, x: xp.sinc(x) * xp.sinc(x / 3) * (abs(x) < 3),
}


def _weights(xp: Any, spans: Rows, full: int, count: int, mode: Mode, antialias: bool) -> Array:
    """Return (N, count, full) weights, which take each (start, length) span of an axis to `count` pixels."""
    starts, lengths = xp.asarray(spans.T).reshape(2, -1, 1, 1)
    steps, source = lengths / count, xp.arange(full) - starts
    centres = (xp.arange(count)[:, None] + 0.5) * steps
    if mode is Mode.BICUBIC and not antialias:  # Here torch has a sharper cubic, and repeats the edge.
        taps = [xp.floor(centres - 0.5) + offset for offset in (-1, 0, 1, 2)]
        return sum(cubic(tap + 0.5 - centres, -0.75) * (source == xp.clip(tap, 0, lengths - 1)) for tap in taps)
    weights = _FILTERS[mode](xp, (source - centres + 0.5) * (1 / xp.maximum(steps, 1) if antialias else 1))
    weights *= (source >= 0) & (source < lengths)
    return weights / weights.sum(2, keepdims=True)


def _resize_by_products(planes: Array, areas: Rows, size: tuple[int, int], mode: Mode, antialias: bool) -> Array:
    xp, floats = namespace(planes), floats_of(planes)
    if (areas == areas[0]).all():
        areas = areas[:1]
    down, across = (
        _weights(xp, areas[:, axis::2], planes.shape[2 + axis], size[axis], mode, antialias).astype(floats.dtype)
        for axis in (0, 1)
    )
    narrow = rounded_like(floats @ across.transpose(0, 2, 1)[:, None], planes)  # Pillow rounds between its passes.
    return rounded_like(down[:, None] @ floats_of(narrow), planes)
