"""Antialiased resizing on the host, by cykooz.resizer, which releases the GIL."""

import threading
from typing import Any

import numpy as np
from numpy.typing import NDArray

from flowvision.transforms.arguments import InterpolationMode
from flowvision.transforms.boxes import Box
from flowvision.transforms.planes import Picture, interleave, is_interleaved


class Resizer(threading.local):
    """One filter. Each thread keeps its own resizer, and with it the buffer between the two axes."""

    _tools: tuple[Any, Any, Any, dict[str, Any]] | None = None

    def __init__(self, name: str, overshoots: bool) -> None:
        self._name, self._overshoots = name, overshoots

    def _load(self) -> tuple[Any, Any, Any, dict[str, Any]]:
        from cykooz_resizer import FilterType, ImageData, PixelType, ResizeAlg, ResizeOptions, Resizer

        options = ResizeOptions(ResizeAlg.convolution(FilterType[self._name]))
        self._tools = Resizer(), options, ImageData, dict(PixelType.__members__)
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
            box = planes[row : row + 1, :, top : top + height, left : left + width]
            if kind == "U8x3":
                pixels = box.transpose(0, 2, 3, 1) if is_interleaved(box) else interleave(box)
                results.append(self._resize(pixels.tobytes(), kind, height, width, size))
            else:
                results += [self._resize(plane.tobytes(), kind, height, width, size) for plane in box[0]]
        if kind == "U8x3":
            return np.ndarray((count, *size, 3), np.uint8, b"".join(results)).transpose(0, 3, 1, 2)
        return np.ndarray((count, channels, *size), planes.dtype, b"".join(results))

    def _resize(self, pixels: bytes, kind: str, height: int, width: int, size: tuple[int, int]) -> Any:
        resizer, options, new_image, kinds = self._tools or self._load()
        image = new_image(width, height, kinds[kind], pixels)
        for stage in self._stages(height, width, size):
            source, image = image, new_image(*stage, kinds[kind])
            resizer.resize(source, image, options)
        return image.get_buffer()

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
