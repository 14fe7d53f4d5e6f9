"""Augmentation policies: each image gets operations picked at random from one list of fourteen."""

from typing import Any, NamedTuple

import numpy as np

from flowvision.transforms import adjustments, warps
from flowvision.transforms.arguments import (
    Fill,
    Interpolation,
    InterpolationMode,
    checked_fill,
    image_fill,
    integers_of,
    mask_fill,
)
from flowvision.transforms.base import Staged, below, branch
from flowvision.transforms.planes import Pixels, Rows, size_of

__all__ = ["RandAugment", "TrivialAugmentWide"]

_ENHANCEMENTS = {
    "Brightness": adjustments.adjust_brightness,
    "Color": adjustments.adjust_saturation,
    "Contrast": adjustments.adjust_contrast,
    "Sharpness": adjustments.adjust_sharpness,
}
_HISTOGRAMS = {"AutoContrast": adjustments.autocontrast, "Equalize": adjustments.equalize}
_MOTIONS = "ShearX", "ShearY", "TranslateX", "TranslateY", "Rotate"
OPERATIONS = "Identity", *_MOTIONS, *_ENHANCEMENTS, "Posterize", "Solarize", *_HISTOGRAMS


class _Limits(NamedTuple):
    """What each kind of operation does at full strength."""

    shear: float
    shift_x: float
    shift_y: float
    angle: float
    enhancement: float
    bits_lost: int


class _Policy(Staged):
    def __init__(self, num_magnitude_bins: int, interpolation: Interpolation, fill: Fill) -> None:
        name = type(self).__name__
        (self.num_magnitude_bins,) = integers_of(name, "num_magnitude_bins", num_magnitude_bins, (1,))
        if num_magnitude_bins < 2:
            raise ValueError(f"{name}: num_magnitude_bins must be at least 2, got {num_magnitude_bins}")
        self.interpolation, self.fill = warps.warp_mode_of(name, interpolation), checked_fill(name, fill)

    def _augment(self, pixels: Pixels, uniform: Rows, bins: Rows, limits: _Limits, is_mask: bool) -> Pixels:
        """Apply one operation to each image. The two columns of `uniform` pick it and its direction."""
        strengths = bins / (self.num_magnitude_bins - 1)
        signed = np.where(uniform[:, 1] < 0.5, -strengths, strengths)

        def operate(choice: int, group: Pixels, rows: Any) -> Pixels:
            if (operation := OPERATIONS[choice]) not in _MOTIONS:
                return group if is_mask else _recoloured(operation, group, signed[rows], limits)
            warp = _motion(operation, signed[rows], limits, size_of(group))
            if is_mask:
                return warps.warp(group, *warp, InterpolationMode.NEAREST, mask_fill(self.fill))
            return warps.warp(group, *warp, self.interpolation, image_fill(self.fill))

        return branch(type(self).__name__, pixels, below(uniform[:, 0], len(OPERATIONS)), operate)


class RandAugment(_Policy):
    """Applies `num_ops` operations, each at the strength `magnitude` of `num_magnitude_bins`."""

    def __init__(
        self,
        num_ops: int = 2,
        magnitude: int = 9,
        num_magnitude_bins: int = 31,
        interpolation: Interpolation = InterpolationMode.NEAREST,
        fill: Fill = None,
    ) -> None:
        super().__init__(num_magnitude_bins, interpolation, fill)
        (self.num_ops,), self.magnitude = integers_of("RandAugment", "num_ops", num_ops, (1,)), magnitude
        if num_ops < 0 or magnitude not in range(self.num_magnitude_bins):
            raise ValueError(
                f"RandAugment: expected num_ops of 0 or more, and a whole magnitude from 0 to "
                f"{num_magnitude_bins - 1}, got {num_ops} and {magnitude}"
            )

    @property
    def columns(self) -> int:
        return 2 * self.num_ops

    def run(self, pixels: Pixels, uniform: Rows, is_mask: bool) -> Pixels:
        (height, width), bins = size_of(pixels), np.full(len(uniform), self.magnitude)
        limits = _Limits(0.3, 150 / 331 * width, 150 / 331 * height, 30, 0.9, 4)
        for start in range(0, self.columns, 2):
            pixels = self._augment(pixels, uniform[:, start : start + 2], bins, limits, is_mask)
        return pixels


class TrivialAugmentWide(_Policy):
    """Applies one operation, at a random strength."""

    columns = 3

    def __init__(
        self, num_magnitude_bins: int = 31, interpolation: Interpolation = InterpolationMode.NEAREST, fill: Fill = None
    ) -> None:
        super().__init__(num_magnitude_bins, interpolation, fill)

    def run(self, pixels: Pixels, uniform: Rows, is_mask: bool) -> Pixels:
        bins = below(uniform[:, 2], self.num_magnitude_bins)
        return self._augment(pixels, uniform, bins, _Limits(0.99, 32, 32, 135, 0.99, 6), is_mask)


def _recoloured(operation: str, pixels: Pixels, strengths: Rows, limits: _Limits) -> Pixels:
    if operation in _ENHANCEMENTS:
        return _ENHANCEMENTS[operation](pixels, 1 + strengths * limits.enhancement)
    if operation in _HISTOGRAMS:
        return _HISTOGRAMS[operation](pixels, strengths)
    if operation == "Posterize":
        return adjustments.posterize(pixels, 8 - np.rint(abs(strengths) * limits.bits_lost))
    if operation == "Solarize":
        return adjustments.solarize(pixels, ((1 - abs(strengths)) * adjustments.white_of(pixels)).astype(np.float32))
    return pixels


def _motion(operation: str, strengths: Rows, limits: _Limits, size: tuple[int, int]) -> warps.Warp:
    if operation == "Rotate":
        return warps.rotation(strengths * limits.angle, size)
    maps = np.tile([1.0, 0, 0, 0, 1, 0], (len(strengths), 1))
    if operation == "ShearX":
        maps[:, 1] = strengths * limits.shear
    elif operation == "ShearY":
        maps[:, 3] = strengths * limits.shear
    elif operation == "TranslateX":
        maps[:, 2] = -np.trunc(strengths * limits.shift_x)
    else:
        maps[:, 5] = -np.trunc(strengths * limits.shift_y)
    return maps, size
