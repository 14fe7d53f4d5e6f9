"""An image file becomes upright 8-bit RGB, whatever its name says and however it was saved.

simplejpeg reads ordinary JPEGs and Pillow the rest. Both wrap libjpeg-turbo, give the same pixels, and release
the GIL.
"""

import io
import math
import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from flowvision.datasets.jpeg import MAGIC, Jpeg

if TYPE_CHECKING:
    from PIL.Image import Image as Picture

Pixels = NDArray[np.uint8]
RowsRead = Callable[[tuple[int, int]], range]
"""Says which rows will be read of an image of this height and width."""

_FIRST_READ = 1 << 18  # Most photographs in one system call, and little of a huge file that is no JPEG.
_READ_BYTES = os.O_RDONLY | getattr(os, "O_BINARY", 0)
_ORIENTATION = 0x0112


def default_loader(path: str | os.PathLike[str]) -> "Picture":
    """Return the image at `path` as an upright RGB PIL image. A broken file raises an OSError that names it."""
    from PIL import Image

    return Image.fromarray(decode(path))


def decode(path: str | os.PathLike[str], rows_read: RowsRead | None = None) -> Pixels:
    """Return the pixels of `default_loader(path)` as (H, W, 3), maybe read-only. Rows not read may be left unset."""
    import PIL.Image

    file = os.open(path, _READ_BYTES)  # `open` makes one more system call, and so gives up the GIL once more.
    try:
        return _decode(file, rows_read)
    except PIL.UnidentifiedImageError:
        found = "no known image format" if os.path.getsize(path) else "an empty file"
        raise PIL.UnidentifiedImageError(_complaint(path, f"expected an image, found {found}")) from None
    except PIL.Image.DecompressionBombError:
        raise OSError(
            f"cannot decode {os.fspath(path)}: it has more than the limit of {_pixel_limit():,} pixels. Shrink "
            "it, or raise PIL.Image.MAX_IMAGE_PIXELS, which is half the limit."
        ) from None
    except MemoryError:
        raise
    except Exception as error:  # Pillow's plugins answer damage with errors of many types.
        raise OSError(_complaint(path, error)) from error
    finally:
        os.close(file)


def _complaint(path: str | os.PathLike[str], cause: object) -> str:
    return f"cannot decode {os.fspath(path)}: {cause}. Replace the file, or give the DataLoader skip_errors=OSError."


def _pixel_limit() -> float:
    """The size at which Pillow refuses an image, so that one setting governs both decoders."""
    import PIL.Image

    return np.inf if PIL.Image.MAX_IMAGE_PIXELS is None else 2 * PIL.Image.MAX_IMAGE_PIXELS


def _decode(file: int, rows_read: RowsRead | None) -> Pixels:
    import PIL.Image

    data = os.read(file, _FIRST_READ)
    if data.startswith(MAGIC):
        try:
            jpeg = Jpeg(data + io.FileIO(file, closefd=False).readall() if len(data) == _FIRST_READ else data)
            if math.prod(jpeg.size) <= _pixel_limit():
                orientation = _orientation(_holding(metadata)) if (metadata := jpeg.metadata()) else None
                rows = rows_read(jpeg.size) if rows_read and orientation in (None, 1) else range(jpeg.size[0])
                return _upright(jpeg.decode(rows), orientation)
        except ValueError:
            pass  # Then it is Pillow's to read or refuse.
    with open(file, "rb", closefd=False) as buffered, PIL.Image.open(buffered) as image:
        image.load()  # First, as Pillow turns a TIFF itself while loading, and then drops the tag.
        return _upright(_rgb(image), _orientation(image))


def _holding(metadata: dict[str, bytes]) -> "Picture":
    from PIL import Image

    empty = Image.Image()
    empty.info.update(metadata)
    return empty


def _orientation(image: "Picture") -> object:
    try:
        return image.getexif().get(_ORIENTATION)
    except Exception:  # Damaged metadata does not spoil the pixels.
        return None


def _upright(pixels: Pixels, orientation: object) -> Pixels:
    if orientation is None:
        return pixels
    from PIL import Image

    turns: dict[object, Image.Transpose] = {
        2: Image.Transpose.FLIP_LEFT_RIGHT,
        3: Image.Transpose.ROTATE_180,
        4: Image.Transpose.FLIP_TOP_BOTTOM,
        5: Image.Transpose.TRANSPOSE,
        6: Image.Transpose.ROTATE_270,
        7: Image.Transpose.TRANSVERSE,
        8: Image.Transpose.ROTATE_90,
    }
    # Pillow moves whole pixels in blocks, where NumPy would copy a turned view byte by byte.
    return np.asarray(Image.fromarray(pixels).transpose(turns[orientation])) if orientation in turns else pixels


def _rgb(image: "Picture") -> Pixels:
    if image.mode == "F" or image.mode.startswith("I"):
        # Pillow widens some formats' 16 bits to mode I. A TIFF in that mode does not say what white is.
        white = 1 if image.mode == "F" else 255 if (image.mode, image.format) == ("I", "TIFF") else 65535
        return np.repeat(_eight_bits(np.asarray(image), white)[..., None], 3, axis=2)
    image.info.pop("transparency", None)  # It is dropped anyway, and a palette's would draw a warning.
    return np.asarray(image if image.mode == "RGB" else image.convert("RGB"))


def _eight_bits(grey: NDArray[Any], white: int) -> Pixels:
    """Scale deep grey values, which Pillow would clip. Of 16-bit colour it keeps the high byte, as this does."""
    low, high = grey.min().item(), grey.max().item()
    if not 0 <= low <= high <= white:
        raise ValueError(f"expected values from 0 to {white}, found {low} to {high}, which need a loader of your own")
    return np.asarray(np.right_shift(grey, 8) if white == 65535 else np.rint(np.multiply(grey, 255 // white)), np.uint8)
