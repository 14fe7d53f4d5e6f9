"""Antialiased resizing on the host, by cykooz.resizer, which releases the GIL."""

import threading
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from flowvision.transforms.arguments import InterpolationMode
from flowvision.transforms.boxes import Box
from flowvision.transforms.planes import Picture, interleave


class Resizer(threading.local):
    """One filter. Each thread keeps its own resizer, with the buffer between the two axes and the latest result's."""

    _tools: tuple[Any, Any, Any, Any] | None = None

    def __init__(self, name: str, overshoots: bool) -> None:
        self._name, self._overshoots = name, overshoots

    def _load(self) -> tuple[Any, Any, Any, Any]:
        from cykooz_resizer import FilterType, ImageData, PixelType, ResizeAlg, ResizeOptions, Resizer

        def new_image(width: int, height: int, kind: str, pixels: bytes | None = None) -> Any:
            return ImageData(width, height, kinds[kind], pixels)

        kinds, options = dict(PixelType.__members__), ResizeOptions(ResizeAlg.convolution(FilterType[self._name]))
        self._tools = Resizer(), options, new_image, lru_cache(1)(new_image)
        return self._tools

    def picture(self, picture: Picture, size: tuple[int, int]) -> Picture:
        """Resize a grey or RGB PIL image."""
        from PIL import Image

        (resizer, options, _, _), info = self._tools or self._load(), picture.info
        for stage in self._stages(picture.height, picture.width, size):
            source, picture = picture, Image.new(picture.mode, stage, None)
            resizer.resize_pil(source, picture, options)
        picture.info = info.copy()
        return picture

    def planes(self, planes: NDArray[Any], areas: list[Box], size: tuple[int, int]) -> NDArray[Any]:
        """Resize one box of each image in a batch of bytes or float32."""
        count, channels, _, _ = planes.shape
        kind = "F32" if planes.itemsize > 1 else "U8x3" if channels == 3 else "U8"
        results = []
        for row, (top, left, height, width) in enumerate(areas):
            box = planes[row, :, top : top + height, left : left + width]
            if kind == "U8x3":
                pixels = box.transpose(1, 2, 0) if box.strides[::2] == (1, 3) else interleave(box[None])
                results.append(self._resize(pixels.tobytes(), kind, height, width, size))
            else:
                results += [self._resize(plane.tobytes(), kind, height, width, size) for plane in box]
        strides = (3 * size[0] * size[1], 1, 3 * size[1], 3) if kind == "U8x3" else None
        return np.ndarray((count, channels, *size), planes.dtype, b"".join(results), 0, strides)

    def _resize(self, pixels: bytes, kind: str, height: int, width: int, size: tuple[int, int]) -> Any:
        resizer, options, new_image, kept_image = self._tools or self._load()
        image = new_image(width, height, kind, pixels)
        for stage in self._stages(height, width, size):
            source, image = image, kept_image(*stage, kind)
            resizer.resize(source, image, options)
        return image.get_buffer()  # A copy.

    def _stages(self, height: int, width: int, size: tuple[int, int]) -> list[tuple[int, int]]:
        """Return the (width, height) after each call of the library.

        A filter that overshoots is clipped between the two axes, so they must be taken in Pillow's order. One call
        takes the height of bytes first.
        """
        if not self._overshoots or height - size[0] > max(2 * (width - size[1]), 0):
            return [size[::-1]]
        return [size[::-1]] if height == size[0] or width == size[1] else [(size[1], height), size[::-1]]


RESIZERS = {
    InterpolationMode.BILINEAR: Resizer("bilinear", overshoots=False),
    InterpolationMode.BICUBIC: Resizer("catmull_rom", overshoots=True),
    InterpolationMode.LANCZOS: Resizer("lanczos3", overshoots=True),
}
