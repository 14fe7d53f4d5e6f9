"""Inside a transform, pixels are one PIL image, or a NumPy or CuPy array indexed (N, C, H, W).

The array may be a view in any memory order, so a crop or a flip of one image costs nothing until it is read. A PIL
image stays one, because converting it costs more than most of Pillow's routines do.
"""

import math
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray

type Array = Any
"""NumPy's or CuPy's."""
type Picture = Any
"""A PIL image."""
type Pixels = Any
"""A `Picture`, or an `Array` indexed (N, C, H, W)."""
type Rows = NDArray[Any]
"""Parameters, on the host, with one row for each image."""

_SMALL = 100 * 100


def is_picture(value: object) -> bool:
    return hasattr(value, "getbands")  # Asking for its class would import Pillow.


def namespace(array: Array) -> Any:
    """Return the module, `numpy` or `cupy`, that computes on `array`."""
    return np if isinstance(array, np.ndarray) else sys.modules["cupy"]


def on_host(array: Array) -> NDArray[Any]:
    values: NDArray[Any] = array if isinstance(array, np.ndarray) else array.get()
    return values


def shape_of(pixels: Pixels) -> tuple[int, int, int, int]:
    """Return (count, channels, height, width)."""
    if is_picture(pixels):
        return 1, len(pixels.getbands()), pixels.height, pixels.width
    shape: tuple[int, int, int, int] = pixels.shape
    return shape


def size_of(pixels: Pixels) -> tuple[int, int]:
    """Return (height, width)."""
    return pixels.size[::-1] if is_picture(pixels) else pixels.shape[2:]  # type: ignore[no-any-return]


def is_large(pixels: Pixels) -> bool:
    """Say whether the work on one image outweighs the cost of a few more calls."""
    return math.prod(size_of(pixels)) > _SMALL


def planes_of(pixels: Pixels) -> Array:
    """Return the array form, which may be read-only."""
    if not is_picture(pixels):
        return pixels
    if pixels.mode == "RGB":
        width, height = pixels.size
        if width * height <= _SMALL:
            return np.ndarray((1, 3, height, width), np.uint8, pixels.tobytes(), 0, (0, 1, 3 * width, 3))
        # Pillow takes out three bands faster than it packs them side by side.
        bands = b"".join([pixels.tobytes("raw", band) for band in "RGB"])
        return np.frombuffer(bands, np.uint8).reshape(1, 3, height, width)
    # NumPy would see the true pixels of mode "1" as booleans that hold 255.
    values = np.asarray(pixels.convert("L")) > 0 if pixels.mode == "1" else np.asarray(pixels)
    return np.atleast_3d(values).transpose(2, 0, 1)[None]


def picture_of(image: NDArray[Any], mode: str) -> Picture:
    """Return one (C, H, W) image as a PIL image."""
    from PIL import Image

    size = image.shape[2], image.shape[1]
    if mode == "1":
        return Image.fromarray(image[0])
    if len(image) > 1 and is_large(image[None]) and not is_interleaved(image[None]):
        return Image.merge(mode, [Image.frombuffer("L", size, band.tobytes(), "raw", "L", 0, 1) for band in image])
    picture = Image.new(mode, size, None)  # `Image.frombytes` would clear it first.
    picture.frombytes(interleave(image[None]))
    return picture


def through_planes(picture: Picture, change: Callable[[Array], Array]) -> Picture:
    """Change a PIL image by a function of arrays. It keeps its mode and palette."""
    changed = picture_of(change(planes_of(picture))[0], picture.mode)
    if picture.palette is not None:
        changed.putpalette(picture.getpalette(None), picture.palette.mode)
    changed.info = picture.info.copy()
    return changed


def through_pictures(planes: NDArray[np.uint8], change: Callable[[Picture, int], Picture]) -> Array:
    """Change each row of a uint8 batch by `change(picture, row)`, which must treat all bands alike."""
    if planes.shape[1] not in (1, 3):  # Pillow would take the last of two or four bands for transparency.
        return np.concatenate([through_pictures(band, change) for band in np.split(planes, planes.shape[1], 1)], 1)
    mode = "L" if planes.shape[1] == 1 else "RGB"
    return join([planes_of(change(picture_of(image, mode), row)) for row, image in enumerate(planes)])


def join(batches: list[Array]) -> Array:
    return batches[0] if len(batches) == 1 else namespace(batches[0]).concatenate(batches)


def is_interleaved(planes: Array) -> bool:
    """Say whether each row of pixels is one run of memory, with a pixel's channels side by side."""
    channels, size = planes.shape[1], planes.itemsize
    return bool(planes.strides[3] == channels * size and (channels == 1 or planes.strides[1] == size))


def interleave(planes: Array) -> Array:
    """Return a contiguous (N, H, W, C) array."""
    xp, pixels = namespace(planes), planes.transpose(0, 2, 3, 1)
    if xp is not np or is_interleaved(planes):
        return xp.ascontiguousarray(pixels)
    out = np.empty(pixels.shape, pixels.dtype)
    for channel in range(planes.shape[1]):  # In one copy, NumPy's inner loop would be only as long as a pixel.
        out[..., channel] = planes[:, channel]
    return out


@contextmanager
def unbuffered() -> Iterator[None]:
    """Keep NumPy from copying small images into longer runs when an operand is broadcast, at half the speed."""
    with np.errstate():  # This restores the buffer's size, which belongs to the thread.
        np.setbufsize(512)
        yield


def is_host_bytes(planes: Array) -> bool:
    return isinstance(planes, np.ndarray) and planes.dtype == np.uint8


def floats_of(planes: Array) -> Array:
    """Return a contiguous copy to compute in: float32, unless the pixels need more."""
    return planes.astype(np.result_type(planes.dtype, np.float32), order="C")


def rounded_like(floats: Array, like: Array) -> Array:
    """Return computed values, which this may overwrite, in the type of `like`."""
    if like.dtype.kind != "f":
        limits = np.iinfo(like.dtype)
        namespace(floats).rint(floats, out=floats).clip(limits.min, limits.max, out=floats)
    return floats.astype(like.dtype, copy=False)


def per_image(values: Rows, like: Array) -> Array:
    """Return one value for each image, with the type and device of `like`, shaped to broadcast against it."""
    return namespace(like).asarray(values, like.dtype).reshape(-1, 1, 1, 1)
