"""Transforms of the pixels' type and scale. By itself, each gives torchvision's result bit for bit."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from flowvision.transforms.base import Transform
from flowvision.transforms.planes import Array, Picture, Pixels, namespace, on_host, picture_of, planes_of

__all__ = ["Normalize", "ToPILImage", "ToTensor"]

_CACHED_VALUES = 1 << 17  # So many floats stay in a core's cache from one operation to the next.
_WHITES = {np.dtype(f"{order}u{size}"): 256**size - 1 for order in "<>" for size in (1, 2, 4, 8)}
_MODES = {1: ("L", "F"), 2: ("LA",), 3: ("RGB", "YCbCr", "HSV"), 4: ("RGBA", "CMYK", "RGBX")}


class ToTensor(Transform):
    """To float32 with channels first. 8-bit and 16-bit pixels are scaled to [0, 1]; others keep their values."""

    keeps_shape = False
    float_pixels = "preferred"

    def apply(self, pixels: Pixels, drawn: None) -> Array:
        planes = planes_of(pixels)
        out = namespace(planes).empty(planes.shape, np.float32)
        self.write(planes, out)
        return out

    def apply_to_mask(self, mask: Pixels, drawn: None) -> Array:
        return planes_of(mask)

    def write(self, planes: Array, out: Array) -> None:
        """Put the result into `out`, which is contiguous."""
        if len(out) > 1 and out.size > _CACHED_VALUES and isinstance(out, np.ndarray):
            step = max(1, _CACHED_VALUES * len(out) // out.size)
            for start in range(0, len(out), step):
                self.write(planes[start : start + step], out[start : start + step])
            return
        out[...] = planes
        self._scale(out, _WHITES.get(planes.dtype, 1))

    def _scale(self, values: Array, white: int) -> None:
        if white != 1:
            values /= white


class Normalize(Transform):
    """(x - mean) / std, with one value for each channel or one for all. The input is never changed."""

    def __init__(self, mean: float | Sequence[float], std: float | Sequence[float], inplace: bool = False) -> None:
        if not np.all(np.asarray(std).astype(np.float32)):
            raise ValueError(f"Normalize: std cannot be zero, got {std}")
        self.mean, self.std, self.inplace = mean, std, inplace

    def apply(self, pixels: Pixels, drawn: None) -> Array:
        if not hasattr(pixels, "dtype") or pixels.dtype == np.uint8:
            raise TypeError("Normalize: expected floats, got uint8 pixels or a PIL image. Put ToTensor() before it")
        mean, std = self.statistics_for(pixels)
        centred = pixels - mean
        centred /= std
        return centred

    def statistics_for(self, planes: Array) -> tuple[Array, Array]:
        mean, std = (np.asarray(values).astype(planes.dtype).reshape(-1, 1, 1) for values in (self.mean, self.std))
        if not {len(mean), len(std)} <= {1, planes.shape[1]}:
            raise ValueError(
                f"Normalize: images (C, H, W) of shape {planes.shape[1:]} need a mean and a std for each channel, or "
                f"one for all, got {len(mean)} and {len(std)}"
            )
        return namespace(planes).asarray(mean), namespace(planes).asarray(std)


class ToNormalized(ToTensor):
    """What Compose makes of ToTensor and then Normalize: one trip through memory, and no division."""

    def __init__(self, normalize: Normalize) -> None:
        self._normalize = normalize
        self._terms: dict[tuple[int, int], tuple[Array, Array]] = {}  # This object lives for one batch.

    def _scale(self, values: Array, white: int) -> None:
        if (key := (values.shape[1], white)) not in self._terms:
            mean, std = self._normalize.statistics_for(values)
            self._terms[key] = mean * white, 1 / (std * white)
        centre, factor = self._terms[key]
        values -= centre
        values *= factor


class ToPILImage(Transform):
    """One array or tensor to a PIL image. Floats from 0 to 1 become bytes, unless `mode` is "F"."""

    keeps_shape = False
    takes_batches = False
    float_pixels = "allowed"

    def __init__(self, mode: str | None = None) -> None:
        self.mode = mode

    def apply(self, pixels: Pixels, drawn: Any) -> Picture:
        if not hasattr(pixels, "dtype"):
            return pixels
        count, channels = pixels.shape[:2]
        if count != 1 or channels not in _MODES:
            raise ValueError(f"ToPILImage: expected one image of 1 to 4 channels, got {count} of {channels}")
        mode = self.mode or _MODES[channels][0]
        if mode not in _MODES[channels]:
            raise ValueError(f"ToPILImage: {channels} channels make one of the modes {_MODES[channels]}, not {mode!r}")
        image = on_host(pixels[0])
        if mode == "F":
            image = image.astype(np.float32)
        elif image.dtype != np.uint8:
            image = image * 255
            image = image.clip(0, 255, out=image).astype(np.uint8)
        return picture_of(image, mode)
