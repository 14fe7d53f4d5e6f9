"""Boxes of random area and shape, as rows of (top, left, height, width)."""

import math

import numpy as np

from flowvision.transforms.arguments import Range
from flowvision.transforms.planes import Array, Rows, namespace

_ATTEMPTS = 10
COLUMNS = 2 + 2 * _ATTEMPTS

Box = tuple[int, int, int, int]


def draw_box(uniform: list[float], size: tuple[int, int], scale: Range, ratio: Range, margin: int = 0) -> Box | None:
    """Return the first of ten attempts that is at least `margin` smaller than the image both ways, if one is.

    `scale` bounds its share of the area and `ratio` its width over its height. The first attempt usually fits, so
    plain Python is many times faster than arrays for one image, and costs little beside the work on a box.
    """
    height, width = size
    for attempt in range(2, COLUMNS, 2):
        area = height * width * (scale[0] + uniform[attempt] * (scale[1] - scale[0]))
        aspect = ratio[0] * (ratio[1] / ratio[0]) ** uniform[attempt + 1]
        rows, columns = round(math.sqrt(area / aspect)), round(math.sqrt(area * aspect))
        if 0 < rows <= height - margin and 0 < columns <= width - margin:
            return int(uniform[0] * (height - rows + 1)), int(uniform[1] * (width - columns + 1)), rows, columns
    return None


def paste_boxes(planes: Array, boxes: Rows, source: Array, donors: Rows) -> Array:
    """Return a copy of `planes` with each image's box taken from its donor, a row of `source`, which broadcasts."""
    xp = namespace(planes)
    if xp is np:
        out, source = planes.copy(order="K"), np.broadcast_to(source, planes.shape)
        for row, ((top, left, height, width), donor) in enumerate(zip(boxes.tolist(), donors.tolist(), strict=True)):
            if height:
                down, across = slice(top, top + height), slice(left, left + width)
                out[row, :, down, across] = source[donor, :, down, across]
        return out
    # On a GPU, one pass over everything is cheaper than a launch for each image.
    down, across = map(xp.asarray, spans_of(boxes, planes.shape[2:]))
    return xp.where(down[:, None, :, None] & across[:, None, None], source[xp.asarray(donors)], planes)


def spans_of(boxes: Rows, size: tuple[int, int]) -> tuple[Rows, Rows]:
    """Return which rows, (N, H), and which columns, (N, W), each box covers."""
    top, left, height, width = boxes.T.astype(np.uint32)[..., None]
    # What lies before a box wraps round to a large number.
    return np.arange(size[0], dtype=np.uint32) - top < height, np.arange(size[1], dtype=np.uint32) - left < width
