"""Changes of colour and tone, with one amount for each image.

For bytes, the arithmetic on arrays is Pillow's, rounding included, so that a PIL image can go to Pillow itself.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from flowvision.transforms.planes import (
    Array,
    Picture,
    Pixels,
    Rows,
    floats_of,
    is_host_bytes,
    is_large,
    is_picture,
    namespace,
    per_image,
    planes_of,
    through_pictures,
    through_planes,
)

Adjustment = Callable[[Pixels, Rows], Pixels]

_BYTE_LUMA = 19595 / 65536, 38470 / 65536, 7471 / 65536  # Their sums with bytes are exact in float32.
_FLOAT_LUMA = 0.2989, 0.587, 0.114


def _adjustment(in_pillow: Callable[[Any, Picture, Any], Picture] | None) -> Callable[[Adjustment], Adjustment]:
    """Let a function of grey or RGB arrays take PIL images too, by `in_pillow(PIL, picture, amount)` if given."""

    def decorate(on_planes: Adjustment) -> Adjustment:
        @functools.wraps(on_planes)
        def adjust(pixels: Pixels, amounts: Rows) -> Pixels:
            if not is_picture(pixels):
                _check_channels(on_planes.__name__, pixels)
                return on_planes(pixels, amounts)
            if pixels.mode in ("LA", "RGBA"):
                adjusted = adjust(pixels.convert(pixels.mode[:-1]), amounts).convert(pixels.mode)
                adjusted.putalpha(pixels.getchannel("A"))
                return adjusted
            if pixels.mode not in ("L", "RGB"):
                raise _wrong_mode(on_planes.__name__, pixels)
            if in_pillow is None:
                return through_planes(pixels, lambda planes: on_planes(planes, amounts))
            import PIL.ImageEnhance
            import PIL.ImageOps

            return in_pillow(PIL, pixels, amounts[0].item())

        return adjust

    return decorate


def grayscale(pixels: Pixels, channels: int) -> Pixels:
    if is_picture(pixels):
        if pixels.mode.startswith(("I", "F")):
            raise _wrong_mode("grayscale", pixels)
        return pixels.convert("L") if channels == 1 else pixels.convert("L").convert("RGB")
    _check_channels("grayscale", pixels)
    if is_host_bytes(pixels) and is_large(pixels):
        return through_pictures(pixels, lambda picture, row: grayscale(picture, channels))
    grey = pixels if pixels.shape[1] == 1 else _luma(floats_of(pixels), pixels).astype(pixels.dtype, copy=False)
    return grey if channels == 1 else namespace(grey).concatenate([grey] * channels, 1)


@_adjustment(lambda pil, picture, factor: pil.ImageEnhance.Brightness(picture).enhance(factor))
def adjust_brightness(planes: Array, factors: Rows) -> Array:
    floats = floats_of(planes)
    floats *= per_image(factors, floats)
    return _blended_like(floats, planes)


@_adjustment(lambda pil, picture, factor: pil.ImageEnhance.Contrast(picture).enhance(factor))
def adjust_contrast(planes: Array, factors: Rows) -> Array:
    xp, floats = namespace(planes), floats_of(planes)
    mean = _luma(floats, planes).reshape(len(planes), -1).mean(1, np.float64)
    mean = xp.floor(mean + 0.5) if planes.dtype == np.uint8 else mean
    return _blend(floats, mean.astype(floats.dtype).reshape(-1, 1, 1, 1), factors, planes)


@_adjustment(lambda pil, picture, factor: pil.ImageEnhance.Color(picture).enhance(factor))
def adjust_saturation(planes: Array, factors: Rows) -> Array:
    if planes.shape[1] == 1:
        return planes
    floats = floats_of(planes)
    return _blend(floats, _luma(floats, planes), factors, planes)


@_adjustment(lambda pil, picture, factor: pil.ImageEnhance.Sharpness(picture).enhance(factor))
def adjust_sharpness(planes: Array, factors: Rows) -> Array:
    floats = floats_of(planes)
    rows = floats[..., :-2, :] + floats[..., 1:-1, :] + floats[..., 2:, :]
    inner = (rows[..., :-2] + rows[..., 1:-1] + rows[..., 2:] + 4 * floats[..., 1:-1, 1:-1]) / 13
    smooth = floats.copy()
    smooth[..., 1:-1, 1:-1] = namespace(planes).rint(inner) if planes.dtype == np.uint8 else inner
    return _blend(floats, smooth, factors, planes)


@_adjustment(None)  # Pillow's own conversions to HSV and back take several times as long.
def adjust_hue(planes: Array, turns: Rows) -> Array:
    if planes.shape[1] == 1:
        return planes
    xp = namespace(planes)
    planes = xp.ascontiguousarray(planes)
    red, green, blue = planes[:, :1], planes[:, 1:2], planes[:, 2:]
    most, least = xp.maximum(xp.maximum(red, green), blue), xp.minimum(xp.minimum(red, green), blue)
    if planes.dtype != np.uint8:
        chroma = floats_of(most) - least
        sixths = xp.where(most == green, blue - red + 2 * chroma, red - green + 4 * chroma)
        sixths = xp.where(most == red, green - blue, sixths) / (chroma + (chroma == 0)) + per_image(6 * turns, chroma)
        sixths -= 6 * xp.floor(sixths / 6)
        return (most - chroma * _darkening(sixths, 1)).astype(planes.dtype, copy=False)
    # As in Pillow, hue and saturation are bytes.
    hues, saturations = map(xp.asarray, _hsv_tables())
    hue = hues.take(red.astype(np.int32) * 511 - green.astype(np.int32) * 510 - blue + 255 * 512)
    hue += per_image((turns * 255).astype(np.int64) % 256, hue)
    chroma = floats_of(saturations.take(most.astype(np.uint16) * 256 + least))
    value = floats_of(most)
    chroma *= value
    chroma *= -1 / 255**2
    out = floats_of(_darkening(hue.astype(np.int16) * 6, 255))
    out *= chroma
    out += value + 0.5
    return out.astype(np.uint8)


@_adjustment(lambda pil, picture, bits: pil.ImageOps.posterize(picture, int(bits)))
def posterize(planes: Array, bits: Rows) -> Array:
    if planes.dtype == np.uint8:
        return planes & per_image(256 - 2 ** (8 - bits.astype(np.int64)), planes)
    xp, levels = namespace(planes), per_image(2.0**bits, planes)
    return xp.minimum(xp.floor(planes * levels).clip(0, None), levels - 1) / levels


@_adjustment(lambda pil, picture, threshold: pil.ImageOps.solarize(picture, threshold))
def solarize(planes: Array, thresholds: Rows) -> Array:
    if planes.dtype != np.uint8:
        return namespace(planes).where(planes < per_image(thresholds, planes), planes, 1 - planes)
    # A byte is inverted by flipping its bits. No byte reaches a threshold above 255.
    flips = per_image(np.where(thresholds > 255, 0, 255), planes)
    return planes ^ (planes >= per_image(np.ceil(thresholds).clip(0, 255), planes)) * flips


@_adjustment(lambda pil, picture, _: pil.ImageOps.autocontrast(picture))
def autocontrast(planes: Array, unused: Rows) -> Array:
    planes = namespace(planes).ascontiguousarray(planes)
    values, white = floats_of(planes), white_of(planes)
    least, most = (bound((2, 3), keepdims=True).astype(values.dtype) for bound in (planes.min, planes.max))
    flat = least == most
    values -= least * ~flat
    values *= white
    values /= most - least + flat * values.dtype.type(white)
    return _clipped_like(values, planes)


@_adjustment(lambda pil, picture, _: pil.ImageOps.equalize(picture))
def equalize(planes: Array, unused: Rows) -> Array:
    xp, (count, channels, height, width) = namespace(planes), planes.shape
    if planes.dtype != np.uint8:
        return equalize((floats_of(planes).clip(0, 1) * 255.999).astype(np.uint8), unused).astype(planes.dtype) / 255
    if is_host_bytes(planes) and is_large(planes):
        return through_pictures(planes, lambda picture, row: equalize(picture, unused))
    values = planes.reshape(count * channels, -1)
    entries = values + xp.arange(len(values))[:, None] * 256
    counts = xp.bincount(entries.ravel(), minlength=len(values) * 256).reshape(-1, 256)
    steps = (height * width - counts.take(entries.max(1, keepdims=True))) // 255
    tables = (counts.cumsum(1) - counts + steps // 2) // xp.maximum(steps, 1)
    tables = xp.where(steps > 0, xp.minimum(tables, 255), xp.arange(256)).astype(np.uint8)
    return tables.take(entries).reshape(planes.shape)


def white_of(pixels: Pixels) -> int:
    return 255 if is_picture(pixels) or pixels.dtype == np.uint8 else 1


def _luma(floats: Array, like: Array) -> Array:
    if floats.shape[1] == 1:
        return floats
    weights = _BYTE_LUMA if like.dtype == np.uint8 else _FLOAT_LUMA
    luma = floats[:, :1] * weights[0]
    luma += floats[:, 1:2] * weights[1]
    luma += floats[:, 2:] * weights[2]
    if like.dtype == np.uint8:
        luma += 0.5
        namespace(luma).floor(luma, out=luma)
    return luma


def _blend(floats: Array, base: Array, factors: Rows, like: Array) -> Array:
    """Move `floats`, in place, to `factors` times their distance from `base`."""
    floats -= base
    floats *= per_image(factors, floats)
    floats += base
    return _blended_like(floats, like)


def _blended_like(floats: Array, like: Array) -> Array:
    if like.dtype == np.uint8:
        floats += 0.5  # Pillow rounds a blend.
    return _clipped_like(floats, like)


def _clipped_like(floats: Array, like: Array) -> Array:
    return floats.clip(0, white_of(like), out=floats).astype(like.dtype, copy=False)


def _darkening(hue: Array, sixth: int) -> Array:
    """Return how far red, green and blue lie below the brightest, from 0 to `sixth`, which is 60 degrees of hue."""
    xp = namespace(hue)
    red = 2 * sixth - abs(hue - 3 * sixth)
    out = xp.concatenate([red, abs(hue - 2 * sixth) - sixth, abs(hue - 4 * sixth) - sixth], 1)
    return out.clip(out.dtype.type(0), out.dtype.type(sixth), out=out)


@functools.cache
def _hsv_tables() -> tuple[NDArray[np.uint8], NDArray[np.uint8]]:
    """Return Pillow's hue by (red - green, green - blue), and its saturation by (largest, smallest)."""
    from PIL import Image

    def hsv(*channels: NDArray[Any]) -> Any:
        return planes_of(Image.fromarray(np.dstack(channels).astype(np.uint8)).convert("HSV"))[0]

    above, below = np.mgrid[-255:256, -255:256]
    green = np.maximum(np.maximum(-above, below), 0)
    most, least = np.mgrid[:256, :256]
    return hsv(green + above, green, green - below)[0].ravel(), hsv(most, least, least)[1].ravel()


def _check_channels(name: str, planes: Array) -> None:
    if planes.shape[1] not in (1, 3):
        raise ValueError(f"{name}: expected grey or RGB images, of 1 or 3 channels, got {planes.shape[1]} channels")


def _wrong_mode(name: str, picture: Picture) -> ValueError:
    remedy = "Put ToTensor() first" if picture.mode.startswith(("I", "F")) else 'Use image.convert("RGB") first'
    return ValueError(f"{name}: expected a PIL image of mode L, LA, RGB or RGBA, got {picture.mode}. {remedy}")
