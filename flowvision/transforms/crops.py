"""Transforms that only copy pixels along the axes: padding, cropping and flipping."""

import math
from typing import Any

from flowvision.transforms.arguments import (
    Colour,
    Fill,
    Size,
    checked_fill,
    colour_for,
    image_fill,
    integers_of,
    mask_fill,
    pair_of,
    pillow_colour,
    probability_of,
)
from flowvision.transforms.base import Transform, below, uniform_for
from flowvision.transforms.forms import unpack
from flowvision.transforms.planes import (
    Array,
    Pixels,
    Rows,
    is_host_bytes,
    is_picture,
    namespace,
    size_of,
    through_planes,
)

__all__ = ["CenterCrop", "Pad", "RandomCrop", "RandomHorizontalFlip", "RandomVerticalFlip"]

Margins = tuple[int, ...]
"""Left, top, right, bottom."""

_PADDING_MODES = ("constant", "edge", "reflect", "symmetric")


class Pad(Transform):
    """Adds `padding` on all sides, or (left and right, top and bottom), or (left, top, right, bottom)."""

    keeps_shape = False

    def __init__(self, padding: Size, fill: Fill = 0, padding_mode: str = "constant") -> None:
        self.padding, self.fill = _checked_padding("Pad", padding, padding_mode), checked_fill("Pad", fill)
        self.padding_mode = padding_mode

    def apply(self, pixels: Pixels, drawn: None) -> Pixels:
        return pad(pixels, _margins(self.padding), image_fill(self.fill), self.padding_mode)

    def apply_to_mask(self, mask: Pixels, drawn: None) -> Pixels:
        return pad(mask, _margins(self.padding), mask_fill(self.fill), self.padding_mode)


class CenterCrop(Transform):
    """Keeps the middle. An image smaller than `size` is padded with zeros."""

    keeps_shape = False

    def __init__(self, size: Size) -> None:
        self.size = pair_of("CenterCrop", size)

    def apply(self, pixels: Pixels, drawn: None) -> Pixels:
        spare = (have - want for have, want in zip(size_of(pixels), self.size, strict=True))
        top, left = (round(extra / 2) if extra >= 0 else -(-extra // 2) for extra in spare)
        return crop(pixels, top, left, *self.size)

    apply_to_mask = apply  # type: ignore[assignment]


class RandomCrop(Transform):
    """Pads, then keeps a window of `size` at a random place."""

    keeps_shape = False
    columns = 2

    def __init__(
        self,
        size: Size,
        padding: Size | None = None,
        pad_if_needed: bool = False,
        fill: Fill = 0,
        padding_mode: str = "constant",
    ) -> None:
        self.size = pair_of("RandomCrop", size)
        self.padding = _checked_padding("RandomCrop", 0 if padding is None else padding, padding_mode)
        self.pad_if_needed, self.fill, self.padding_mode = pad_if_needed, checked_fill("RandomCrop", fill), padding_mode

    @staticmethod
    def get_params(img: Any, output_size: Size) -> tuple[int, int, int, int]:
        """Draw (top, left, height, width) for `functional.crop`."""
        size = pair_of("RandomCrop", output_size)
        top, left = _corners(uniform_for(None, 2), size_of(unpack("RandomCrop", img)[0]), size)[0].tolist()
        return top, left, *size

    def draw(self, uniform: Rows, size: tuple[int, int]) -> tuple[list[Margins], Rows]:
        left, top, right, bottom = margins = _margins(self.padding)
        height, width, paddings = size[0] + top + bottom, size[1] + left + right, [margins]
        if self.pad_if_needed:  # What is lacking goes on both sides, so that the place is still random.
            rows, columns = max(self.size[0] - height, 0), max(self.size[1] - width, 0)
            height, width, paddings = height + 2 * rows, width + 2 * columns, [margins, (columns, rows) * 2]
        return paddings, _corners(uniform, (height, width), self.size)

    def apply(self, pixels: Pixels, drawn: tuple[list[Margins], Rows]) -> Pixels:
        return self._cut(pixels, *drawn, image_fill(self.fill))

    def apply_to_mask(self, mask: Pixels, drawn: tuple[list[Margins], Rows]) -> Pixels:
        return self._cut(mask, *drawn, mask_fill(self.fill))

    def _cut(self, pixels: Pixels, paddings: list[Margins], corners: Rows, fill: Colour) -> Pixels:
        if is_picture(pixels) and pixels.mode in ("L", "RGB") and self._pads_with_black(paddings, fill):
            top, left = corners[0].tolist()  # What a crop finds outside is black already.
            return crop(pixels, top - paddings[0][1], left - paddings[0][0], *self.size)
        for margins in paddings:
            pixels = pad(pixels, margins, fill, self.padding_mode)
        if len(corners) == 1:
            top, left = corners[0].tolist()
            return crop(pixels, top, left, *self.size)
        xp, (count, channels, height, width) = namespace(pixels), pixels.shape
        places = count, height - self.size[0] + 1, width - self.size[1] + 1
        strides = pixels.strides[0], *pixels.strides[2:], *pixels.strides[1:]
        windows = xp.lib.stride_tricks.as_strided(pixels, (*places, channels, *self.size), strides)
        return windows[xp.arange(count), xp.asarray(corners[:, 0]), xp.asarray(corners[:, 1])]

    def _pads_with_black(self, paddings: list[Margins], fill: Colour) -> bool:
        is_black = self.padding_mode == "constant" and type(fill) is int and not fill
        return is_black and len(paddings) == 1 and min(paddings[0]) >= 0


class _Flip(Transform):
    columns = 1
    horizontal: bool

    def __init__(self, p: float = 0.5) -> None:
        self.p = probability_of(type(self).__name__, p)

    def draw(self, uniform: Rows, size: tuple[int, int]) -> Rows | range:
        """Return the rows to flip."""
        return range(uniform.item() < self.p) if len(uniform) == 1 else (uniform[:, 0] < self.p).nonzero()[0]

    def apply(self, pixels: Pixels, drawn: Rows | range) -> Pixels:
        if not len(drawn):
            return pixels
        if is_picture(pixels) or len(drawn) == len(pixels):
            return flip(pixels, self.horizontal)
        xp = namespace(pixels)
        out, rows = pixels.copy(order="C" if self.horizontal else "K"), xp.asarray(drawn)
        if self.horizontal and is_host_bytes(out):
            # NumPy reverses bytes one at a time, but the words that hold them, and each word's bytes, far faster.
            size = math.gcd(out.shape[3], 8)
            out.view(f"<u{size}")[rows] = out.view(f">u{size}")[rows][..., ::-1]
        else:
            out[rows] = flip(out[rows], self.horizontal)
        return out

    apply_to_mask = apply  # type: ignore[assignment]


class RandomHorizontalFlip(_Flip):
    """Mirrors left and right with probability `p`."""

    horizontal = True


class RandomVerticalFlip(_Flip):
    """Mirrors top and bottom with probability `p`."""

    horizontal = False


def flip(pixels: Pixels, horizontal: bool) -> Pixels:
    if is_picture(pixels):
        from PIL.Image import Transpose

        return pixels.transpose(Transpose.FLIP_LEFT_RIGHT if horizontal else Transpose.FLIP_TOP_BOTTOM)
    return pixels[..., ::-1] if horizontal else pixels[..., ::-1, :]


def crop(pixels: Pixels, top: int, left: int, height: int, width: int) -> Pixels:
    """Return the same window of every image. What lies outside is zero."""
    if is_picture(pixels):
        return pixels.crop((left, top, left + width, top + height))
    inside = pixels[..., max(top, 0) : max(top + height, 0), max(left, 0) : max(left + width, 0)]
    if inside.shape[2:] == (height, width):
        return inside
    above, before = min(max(-top, 0), height), min(max(-left, 0), width)
    return pad(inside, (before, above, width - before - inside.shape[3], height - above - inside.shape[2]), 0)


def pad(pixels: Pixels, margins: Margins, fill: Colour, mode: str = "constant") -> Pixels:
    """Add margins. A negative one cuts."""
    if min(margins) < 0:
        left, top, right, bottom = (max(-margin, 0) for margin in margins)
        height, width = size_of(pixels)
        if top + bottom >= height or left + right >= width:
            raise ValueError(f"pad: the padding {margins} leaves nothing of an image of {height}x{width}")
        pixels = crop(pixels, top, left, height - top - bottom, width - left - right)
        margins = tuple(max(margin, 0) for margin in margins)
    if not any(margins):
        return pixels
    left, top, right, bottom = margins
    if mode != "constant":

        def extend(planes: Array) -> Array:
            return namespace(planes).pad(planes, ((0, 0), (0, 0), (top, bottom), (left, right)), mode)

        return through_planes(pixels, extend) if is_picture(pixels) else extend(pixels)
    colour, (height, width) = colour_for("pad", fill, pixels), size_of(pixels)
    if is_picture(pixels):
        from PIL import ImageOps

        return ImageOps.expand(pixels, (left, top, right, bottom), pillow_colour(colour))
    shape = *pixels.shape[:2], top + height + bottom, left + width + right
    out = namespace(pixels).full_like(pixels, colour[0], shape=shape)
    for channel, value in enumerate(colour):
        if value != colour[0]:
            out[:, channel] = value
    out[..., top : top + height, left : left + width] = pixels
    return out


def _checked_padding(name: str, padding: Size, mode: str) -> Size:
    if mode not in _PADDING_MODES:
        raise ValueError(f"{name}: padding_mode is one of {_PADDING_MODES}, got {mode!r}")
    values = integers_of(name, "padding", padding, (1, 2, 4))
    return values[0] if len(values) == 1 else values


def _margins(padding: Size) -> Margins:
    return (padding,) * 4 if isinstance(padding, int) else tuple(padding) * (4 // len(padding))


def _corners(uniform: Rows, size: tuple[int, int], window: tuple[int, int]) -> Rows:
    if window[0] > size[0] or window[1] > size[1]:
        raise ValueError(f"RandomCrop: a window of {window} does not fit an image of {size}. Pass pad_if_needed=True")
    return below(uniform, (size[0] - window[0] + 1, size[1] - window[1] + 1))
