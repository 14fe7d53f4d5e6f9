"""The arguments that several transforms share, checked and put into one form."""

import math
from enum import Enum
from numbers import Real
from typing import Any

import numpy as np

from flowvision.transforms.planes import Pixels, is_picture, shape_of

type Size = int | tuple[int, ...] | list[int]
type Range = tuple[float, ...] | list[float]
type Colour = float | Range | None
type Fill = Colour | dict[str, Colour]
"""One value, one for each channel, or `{"image": ..., "mask": ...}`. Unless it is named, a mask's fill is 0."""


class InterpolationMode(Enum):
    NEAREST = "nearest"
    NEAREST_EXACT = "nearest-exact"
    BILINEAR = "bilinear"
    BICUBIC = "bicubic"
    BOX = "box"
    HAMMING = "hamming"
    LANCZOS = "lanczos"

    __hash__ = object.__hash__  # Enum's own runs in Python, several times for each image.


type Interpolation = Enum | int | str
"""Our mode, torchvision's, Pillow's constant or the name."""

PILLOW_FILTERS = {
    InterpolationMode.NEAREST: 0,
    InterpolationMode.NEAREST_EXACT: 0,
    InterpolationMode.LANCZOS: 1,
    InterpolationMode.BILINEAR: 2,
    InterpolationMode.BICUBIC: 3,
    InterpolationMode.BOX: 4,
    InterpolationMode.HAMMING: 5,
}


def interpolation_of(name: str, given: Interpolation) -> InterpolationMode:
    value = given.value if isinstance(given, Enum) else given
    for mode, number in PILLOW_FILTERS.items():
        if value in (mode.value, number):
            return mode
    raise ValueError(f"{name}: expected an InterpolationMode, such as InterpolationMode.BILINEAR, got {given!r}")


def numbers_of(name: str, argument: str, given: Any, lengths: tuple[int, ...]) -> tuple[Any, ...]:
    """Return a number or a sequence as a tuple of finite Python numbers, of one of these lengths."""
    values = np.asarray(given, object).tolist() if not isinstance(given, int | float) else given
    values = tuple(values) if isinstance(values, list) else (values,)
    if len(values) not in lengths or not all(isinstance(value, Real) and math.isfinite(value) for value in values):
        raise ValueError(f"{name}: {argument} takes {' or '.join(map(str, lengths))} finite numbers, got {given!r}")
    return values


def integers_of(name: str, argument: str, given: Any, lengths: tuple[int, ...]) -> tuple[int, ...]:
    values = numbers_of(name, argument, given, lengths)
    if any(value % 1 for value in values):
        raise ValueError(f"{name}: {argument} takes whole numbers, got {given!r}")
    return tuple(map(int, values))


def pair_of(name: str, size: Size, argument: str = "size") -> tuple[int, int]:
    """Return two positive integers. One stands for both."""
    values = integers_of(name, argument, size, (1, 2))
    if min(values) < 1:
        raise ValueError(f"{name}: {argument} must be positive, got {size!r}")
    return values[0], values[-1]


def range_of(name: str, argument: str, given: Any, least: float = -np.inf, most: float = np.inf) -> tuple[float, float]:
    low, high = numbers_of(name, argument, given, (2,))
    if not least <= low <= high <= most:
        raise ValueError(f"{name}: {argument} must be (min, max), in order and within [{least}, {most}], got {given!r}")
    return float(low), float(high)


def positive_range_of(name: str, argument: str, given: Any) -> tuple[float, float]:
    low, high = range_of(name, argument, given, 0)
    if low == 0:
        raise ValueError(f"{name}: {argument} must be above zero, got {given!r}")
    return low, high


def probability_of(name: str, p: float) -> float:
    if not (isinstance(p, Real) and 0 <= float(p) <= 1):
        raise ValueError(f"{name}: p is a probability, from 0 to 1, got {p!r}")
    return p


def checked_fill(name: str, fill: Fill) -> Fill:
    if isinstance(fill, dict) and not fill.keys() <= {"image", "mask"}:
        raise ValueError(f"{name}: the keys of fill are 'image' and 'mask', got {list(fill)}")
    for colour in (image_fill(fill), mask_fill(fill)):
        if colour is not None and np.asarray(colour).dtype.kind not in "biuf":
            raise TypeError(f"{name}: fill takes a number, or one for each channel, got {colour!r}")
    return fill


def image_fill(fill: Fill) -> Colour:
    return fill.get("image", 0) if isinstance(fill, dict) else fill


def mask_fill(fill: Fill) -> Colour:
    return fill.get("mask", 0) if isinstance(fill, dict) else 0


def colour_for(name: str, colour: Colour, pixels: Pixels) -> tuple[Any, ...]:
    """Return one value for each channel, which these pixels can hold."""
    channels = shape_of(pixels)[1]
    values = [colour or 0] if colour is None or isinstance(colour, int | float) else np.ravel(colour).tolist()
    if len(values) not in (1, channels):
        raise ValueError(f"{name}: expected one value to fill with, or one for each of {channels} channels: {colour!r}")
    values *= channels // len(values)
    if is_picture(pixels):
        is_float, is_bytes = pixels.mode == "F", not pixels.mode.startswith("I")
    else:
        is_float, is_bytes = pixels.dtype.kind == "f", pixels.dtype == np.uint8
    if is_float:
        return tuple(values)
    if is_bytes and not 0 <= min(values) <= max(values) <= 255:
        raise ValueError(f"{name}: 8-bit pixels are filled with values from 0 to 255, got {colour!r}")
    return tuple(map(int, values))


def pillow_colour(values: tuple[Any, ...]) -> Any:
    return values if len(values) > 1 else values[0]
