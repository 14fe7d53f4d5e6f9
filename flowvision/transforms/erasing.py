"""Random erasing: a box of each image is painted over."""

from typing import Any

import numpy as np

from flowvision.transforms import boxes
from flowvision.transforms.arguments import Range, checked_fill, colour_for, positive_range_of, probability_of, range_of
from flowvision.transforms.base import Transform, generator_of, uniform_for
from flowvision.transforms.forms import like, unpack
from flowvision.transforms.planes import Array, Pixels, Rows, is_picture, namespace, shape_of, through_planes

__all__ = ["RandomErasing"]

_NO_BOX = 0, 0, 0, 0


class RandomErasing(Transform):
    """With probability `p`, fills a box with `value`, or with noise if that is "random". The input is never changed.

    `scale` bounds the box's share of the area, and `ratio` its height over its width.
    """

    columns = 2 + boxes.COLUMNS

    def __init__(
        self,
        p: float = 0.5,
        scale: Range = (0.02, 0.33),
        ratio: Range = (0.3, 3.3),
        value: float | Range | str = 0,
        inplace: bool = False,
    ) -> None:
        name = "RandomErasing"
        self.p, self.scale = probability_of(name, p), range_of(name, "scale", scale, 0, 1)
        self.ratio = positive_range_of(name, "ratio", ratio)
        if not isinstance(value, str):
            checked_fill(name, value)
        elif value != "random":
            raise ValueError(f"{name}: value takes a number, one for each channel, or 'random', got {value!r}")
        self.value, self.inplace = value, inplace

    @staticmethod
    def get_params(img: Any, scale: Range, ratio: Range, value: Range | None = None) -> tuple[int, int, int, int, Any]:
        """Draw (top, left, height, width, values) for `functional.erase`. With no `value`, they are noise."""
        _, channels, height, width = shape_of(unpack("RandomErasing", img)[0])
        erasing = RandomErasing(1, scale, ratio)
        drawn, seeds = erasing.draw(uniform_for(None, erasing.columns), (height, width))
        top, left, rows, columns = drawn[0].tolist()
        if value is None:
            values = _noise(seeds[0], (channels, rows, columns), np.dtype(np.float32))
        else:
            values = np.array(value, np.float32).reshape(-1, 1, 1)
        return top, left, rows, columns, like(values, img)

    def draw(self, uniform: Rows, size: tuple[int, int]) -> tuple[Rows, Rows]:
        widths = 1 / self.ratio[1], 1 / self.ratio[0]
        drawn = [
            (row[0] < self.p and boxes.draw_box(row[2:], size, self.scale, widths, margin=1)) or _NO_BOX
            for row in uniform.tolist()
        ]
        return np.array(drawn), uniform[:, 1]

    def apply(self, pixels: Pixels, drawn: tuple[Rows, Rows]) -> Pixels:
        areas, seeds = drawn
        colour = None if isinstance(self.value, str) else colour_for("RandomErasing", self.value, pixels)
        if not np.count_nonzero(areas):
            return pixels
        if is_picture(pixels):
            return through_planes(pixels, lambda planes: self.apply(planes, drawn))
        xp = namespace(pixels)
        if colour is not None:
            paint = xp.asarray(colour, pixels.dtype).reshape(1, -1, 1, 1)
            return boxes.paste_boxes(pixels, areas, paint, np.zeros(len(areas), np.intp))
        out = pixels.copy(order="K")
        for row, (top, left, height, width) in enumerate(areas.tolist()):
            if height:
                box = out[row, :, top : top + height, left : left + width]
                box[...] = xp.asarray(_noise(seeds[row], box.shape, box.dtype))
        return out


def _noise(seed: float, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    """Return standard normal floats, or evenly spread bytes."""
    if dtype.kind == "f":
        return generator_of(seed).standard_normal(shape, np.float32)
    return generator_of(seed).integers(0, 256, shape, np.uint8)
