"""The transforms as functions of given parameters, with torchvision's names. A batch gets the same ones throughout."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from flowvision.transforms import adjustments, blur, colour, crops, pixels, resizing, warps
from flowvision.transforms.arguments import (
    Colour,
    Interpolation,
    InterpolationMode,
    Range,
    Size,
    integers_of,
    numbers_of,
    pair_of,
)
from flowvision.transforms.forms import array_of, is_array, unpack
from flowvision.transforms.planes import (
    Array,
    Pixels,
    is_picture,
    namespace,
    shape_of,
    size_of,
    through_planes,
)

__all__ = [
    "InterpolationMode",
    "adjust_brightness",
    "adjust_contrast",
    "adjust_hue",
    "adjust_saturation",
    "adjust_sharpness",
    "affine",
    "autocontrast",
    "center_crop",
    "crop",
    "equalize",
    "erase",
    "gaussian_blur",
    "get_dimensions",
    "get_image_num_channels",
    "get_image_size",
    "hflip",
    "invert",
    "normalize",
    "pad",
    "posterize",
    "resize",
    "resized_crop",
    "rgb_to_grayscale",
    "rotate",
    "solarize",
    "to_grayscale",
    "to_pil_image",
    "to_tensor",
    "vflip",
]


def get_dimensions(img: Any) -> list[int]:
    """Return [channels, height, width]."""
    return list(shape_of(unpack("get_dimensions", img)[0])[1:])


def get_image_size(img: Any) -> list[int]:
    """Return [width, height]."""
    return get_dimensions(img)[:0:-1]


def get_image_num_channels(img: Any) -> int:
    return get_dimensions(img)[0]


def to_tensor(pic: Any) -> Any:
    return pixels.ToTensor()(pic)


def to_pil_image(pic: Any, mode: str | None = None) -> Any:
    return pixels.ToPILImage(mode)(pic)


def normalize(tensor: Any, mean: Sequence[float], std: Sequence[float], inplace: bool = False) -> Any:
    return pixels.Normalize(mean, std, inplace)(tensor)


def resize(
    img: Any,
    size: Size | None,
    interpolation: Interpolation = InterpolationMode.BILINEAR,
    max_size: int | None = None,
    antialias: bool | None = True,
) -> Any:
    return resizing.Resize(size, interpolation, max_size, antialias)(img)


def pad(img: Any, padding: Size, fill: Colour = 0, padding_mode: str = "constant") -> Any:
    return crops.Pad(padding, fill, padding_mode)(img)


def crop(img: Any, top: int, left: int, height: int, width: int) -> Any:
    """What lies outside the image is zero."""
    corner, size = integers_of("crop", "(top, left)", (top, left), (2,)), pair_of("crop", (height, width))
    return _change("crop", img, lambda images: crops.crop(images, corner[0], corner[1], *size))


def center_crop(img: Any, output_size: Size) -> Any:
    return crops.CenterCrop(output_size)(img)


def resized_crop(
    img: Any,
    top: int,
    left: int,
    height: int,
    width: int,
    size: Size,
    interpolation: Interpolation = InterpolationMode.BILINEAR,
    antialias: bool | None = True,
) -> Any:
    return resize(crop(img, top, left, height, width), size, interpolation, antialias=antialias)


def hflip(img: Any) -> Any:
    return _change("hflip", img, lambda images: crops.flip(images, horizontal=True))


def vflip(img: Any) -> Any:
    return _change("vflip", img, lambda images: crops.flip(images, horizontal=False))


def rotate(
    img: Any,
    angle: float,
    interpolation: Interpolation = InterpolationMode.NEAREST,
    expand: bool = False,
    center: Range | None = None,
    fill: Colour = None,
) -> Any:
    """Turn anticlockwise by `angle` degrees."""
    mode, (angle,) = warps.warp_mode_of("rotate", interpolation), numbers_of("rotate", "angle", angle, (1,))

    def turn(images: Pixels) -> Pixels:
        return warps.warp(images, *warps.rotation(_each(images, angle), size_of(images), center, expand), mode, fill)

    return _change("rotate", img, turn)


def affine(
    img: Any,
    angle: float,
    translate: Range,
    scale: float,
    shear: float | Range,
    interpolation: Interpolation = InterpolationMode.NEAREST,
    fill: Colour = None,
    center: Range | None = None,
) -> Any:
    """Turn clockwise by `angle` degrees, shift by (right, down) pixels, scale, and shear by (x, y) degrees."""
    mode, shears = warps.warp_mode_of("affine", interpolation), numbers_of("affine", "shear", shear, (1, 2))
    if not scale > 0:
        raise ValueError(f"affine: scale must be above zero, got {scale}")
    motion = (
        *numbers_of("affine", "angle", angle, (1,)),
        *numbers_of("affine", "translate", translate, (2,)),
        scale,
        shears[0],
        shears[-1] if np.ndim(shear) else 0,
    )

    def move(images: Pixels) -> Pixels:
        size = size_of(images)
        return warps.warp(images, warps.affine_maps([motion] * shape_of(images)[0], size, center), size, mode, fill)

    return _change("affine", img, move)


def adjust_brightness(img: Any, brightness_factor: float) -> Any:
    return _adjust(adjustments.adjust_brightness, img, brightness_factor)


def adjust_contrast(img: Any, contrast_factor: float) -> Any:
    return _adjust(adjustments.adjust_contrast, img, contrast_factor)


def adjust_saturation(img: Any, saturation_factor: float) -> Any:
    return _adjust(adjustments.adjust_saturation, img, saturation_factor)


def adjust_sharpness(img: Any, sharpness_factor: float) -> Any:
    return _adjust(adjustments.adjust_sharpness, img, sharpness_factor)


def adjust_hue(img: Any, hue_factor: float) -> Any:
    return _adjust(adjustments.adjust_hue, img, hue_factor, -0.5, 0.5)


def posterize(img: Any, bits: int) -> Any:
    return _adjust(adjustments.posterize, img, bits, 0, 8)


def solarize(img: Any, threshold: float) -> Any:
    return _adjust(adjustments.solarize, img, threshold, -np.inf)


def invert(img: Any) -> Any:
    return solarize(img, -np.inf)


def autocontrast(img: Any) -> Any:
    return _adjust(adjustments.autocontrast, img, 0)


def equalize(img: Any) -> Any:
    return _adjust(adjustments.equalize, img, 0)


def rgb_to_grayscale(img: Any, num_output_channels: int = 1) -> Any:
    return colour.Grayscale(num_output_channels)(img)


to_grayscale = rgb_to_grayscale


def gaussian_blur(img: Any, kernel_size: Size, sigma: float | Range | None = None) -> Any:
    """`kernel_size` and `sigma` are (x, y). By default sigma follows from the size."""
    size = blur.kernel_size_of("gaussian_blur", kernel_size)
    given = [0.15 * side + 0.35 for side in size] if sigma is None else sigma
    sigmas = numbers_of("gaussian_blur", "sigma", given, (1, 2))
    if min(sigmas) <= 0:
        raise ValueError(f"gaussian_blur: sigma must be above zero, got {sigma}")
    return _change("gaussian_blur", img, lambda images: blur.blur(images, size, _each(images, (sigmas[0], sigmas[-1]))))


def erase(img: Any, i: int, j: int, h: int, w: int, v: Any, inplace: bool = False) -> Any:
    """Return a copy with the box at row `i` and column `j` set to `v`, which broadcasts to (C, h, w)."""

    def paint(planes: Array) -> Array:
        out = planes.copy()
        out[..., i : i + h, j : j + w] = namespace(out).asarray(array_of("erase", v) if is_array(v) else v)
        return out

    return _change("erase", img, lambda images: through_planes(images, paint) if is_picture(images) else paint(images))


def _change(name: str, img: Any, change: Callable[[Pixels], Pixels]) -> Any:
    images, form = unpack(name, img)
    return form.pack(change(images))


def _each(images: Pixels, parameters: Any) -> Any:
    return np.array([parameters] * shape_of(images)[0], np.float64)


def _adjust(adjust: adjustments.Adjustment, img: Any, amount: float, least: float = 0, most: float = np.inf) -> Any:
    if not least <= amount <= most:
        raise ValueError(f"{adjust.__name__}: expected an amount within [{least}, {most}], got {amount}")
    return _change(adjust.__name__, img, lambda images: adjust(images, _each(images, float(amount))))
