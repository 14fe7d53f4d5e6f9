"""Looking at batches: `make_grid` lays images out as one, and `save_image` writes that to a file."""

import os
from typing import IO, Any

import numpy as np

from flowvision.transforms.forms import unpack
from flowvision.transforms.planes import Array, floats_of, is_picture, namespace, on_host, picture_of, planes_of

__all__ = ["make_grid", "save_image"]


def make_grid(
    tensor: Any,
    nrow: int = 8,
    padding: int = 2,
    normalize: bool = False,
    value_range: tuple[float, float] | None = None,
    scale_each: bool = False,
    pad_value: float = 0.0,
) -> Any:
    """Return a batch, or a list of images of one size, as one image with `nrow` in each row. Grey becomes RGB.

    `normalize` stretches `value_range`, or else the range of the batch (of each image with `scale_each`), to [0, 1].
    The result is float CHW, except that uint8 which is not normalised keeps its type and layout.
    """
    if nrow < 1 or padding < 0:
        raise ValueError(f"make_grid: expected nrow of 1 or more and padding of 0 or more, got {nrow} and {padding}")
    parts = [
        unpack("make_grid", part, "allowed") for part in (tensor if isinstance(tensor, list | tuple) else [tensor])
    ]
    batches = [planes_of(pixels.convert("RGB") if is_picture(pixels) else pixels) for pixels, _ in parts]
    if len(kinds := {f"{batch.dtype} {batch.shape[1:]}" for batch in batches}) != 1:
        raise ValueError(f"make_grid: expected images of one type and size, got {sorted(kinds)}")
    xp, form = namespace(batches[0]), parts[0][1]._replace(batched=False, flat=False)
    planes = xp.concatenate(batches)
    if planes.shape[1] == 1:
        planes = xp.concatenate([planes] * 3, 1)
    if normalize:
        planes = _stretched(floats_of(planes), value_range, scale_each)
    count, channels, height, width = planes.shape
    if count == 1:
        return form.pack(planes)
    columns, down, across = min(nrow, count), height + padding, width + padding
    grid = xp.full(
        (1, channels, -(-count // columns) * down + padding, columns * across + padding), pad_value, planes.dtype
    )
    for number, image in enumerate(planes):
        top, left = number // columns * down + padding, number % columns * across + padding
        grid[0, :, top : top + height, left : left + width] = image
    return form.pack(grid)


def save_image(
    tensor: Any, fp: str | os.PathLike[str] | IO[bytes], format: str | None = None, **grid_options: Any
) -> None:
    """Write `make_grid(tensor, **grid_options)` as an image file. Floats run from 0 to 1."""
    grid = on_host(unpack("save_image", make_grid(tensor, **grid_options))[0][0])
    if len(grid) > 4:
        raise ValueError(f"save_image: expected images of 1 to 4 channels, got {len(grid)}")
    if grid.dtype != np.uint8:
        grid = (floats_of(grid) * 255 + 0.5).clip(0, 255).astype(np.uint8)
    picture_of(grid, {2: "LA", 3: "RGB", 4: "RGBA"}[len(grid)]).save(fp, format)


def _stretched(floats: Array, value_range: tuple[float, float] | None, each: bool) -> Array:
    xp, axes = namespace(floats), (1, 2, 3) if each else None
    if value_range is None:
        low, high = floats.min(axes, keepdims=True), floats.max(axes, keepdims=True)
    else:
        low, high = xp.asarray(value_range, floats.dtype)
    return (floats.clip(low, high) - low) / xp.maximum(high - low, 1e-5)
