"""Transforms of colour. They leave masks alone."""

from typing import Any

import numpy as np

from flowvision.transforms import adjustments
from flowvision.transforms.arguments import Range, numbers_of, probability_of, range_of
from flowvision.transforms.base import Transform, between, branch, uniform_for
from flowvision.transforms.planes import Pixels, Rows, is_picture, shape_of

__all__ = ["ColorJitter", "Grayscale", "RandomGrayscale"]

_JITTERS = (
    adjustments.adjust_brightness,
    adjustments.adjust_contrast,
    adjustments.adjust_saturation,
    adjustments.adjust_hue,
)


class ColorJitter(Transform):
    """Changes brightness, contrast, saturation and hue by random amounts, in a random order."""

    columns = 8

    def __init__(
        self,
        brightness: float | Range | None = 0,
        contrast: float | Range | None = 0,
        saturation: float | Range | None = 0,
        hue: float | Range | None = 0,
    ) -> None:
        self.brightness = _amounts_of("brightness", brightness)
        self.contrast = _amounts_of("contrast", contrast)
        self.saturation = _amounts_of("saturation", saturation)
        self.hue = _amounts_of("hue", hue)

    @staticmethod
    def get_params(
        brightness: Range | None, contrast: Range | None, saturation: Range | None, hue: Range | None
    ) -> tuple[Any, ...]:
        """Draw the order, as a permutation of 0 to 3, and the four amounts. None stays None."""
        uniform = uniform_for(None, 8)[0]
        ranges = enumerate((brightness, contrast, saturation, hue))
        return uniform[4:].argsort(), *(float(between(uniform[at], span)) if span else None for at, span in ranges)

    def draw(self, uniform: Rows, size: tuple[int, int]) -> tuple[Rows, dict[int, Rows]]:
        ranges = enumerate((self.brightness, self.contrast, self.saturation, self.hue))
        amounts = {at: between(uniform[:, at], span) for at, span in ranges if span}
        used = np.array(list(amounts), np.intp)
        return used[uniform[:, 4 + used].argsort(1)], amounts

    def apply(self, pixels: Pixels, drawn: tuple[Rows, dict[int, Rows]]) -> Pixels:
        orders, amounts = drawn

        def adjust(choice: int, group: Pixels, rows: Any) -> Pixels:
            return _JITTERS[choice](group, amounts[choice][rows])

        for choices in orders.T:
            pixels = branch("ColorJitter", pixels, choices, adjust)
        return pixels


class Grayscale(Transform):
    """To one grey channel, or three equal ones."""

    keeps_shape = False

    def __init__(self, num_output_channels: int = 1) -> None:
        if num_output_channels not in (1, 3):
            raise ValueError(f"Grayscale: num_output_channels is 1 or 3, got {num_output_channels!r}")
        self.num_output_channels = num_output_channels

    def apply(self, pixels: Pixels, drawn: None) -> Pixels:
        return adjustments.grayscale(pixels, self.num_output_channels)


class RandomGrayscale(Transform):
    """Takes the colour out with probability `p`, and keeps the number of channels."""

    columns = 1

    def __init__(self, p: float = 0.1) -> None:
        self.p = probability_of("RandomGrayscale", p)

    def draw(self, uniform: Rows, size: tuple[int, int]) -> Rows:
        return uniform[:, 0] < self.p

    def apply(self, pixels: Pixels, drawn: Rows) -> Pixels:
        def drain(chosen: int, group: Pixels, rows: Any) -> Pixels:
            if not chosen:
                return group
            if is_picture(pixels) and pixels.mode != "RGB":  # This keeps transparency, and refuses palettes.
                return adjustments.adjust_saturation(pixels, np.zeros(1))
            return adjustments.grayscale(group, shape_of(pixels)[1])

        return branch("RandomGrayscale", pixels, drawn, drain)


def _amounts_of(argument: str, given: float | Range | None) -> tuple[float, float] | None:
    """Return the range to draw from, or None if it changes nothing."""
    neutral, least, most = (0, -0.5, 0.5) if argument == "hue" else (1, 0, np.inf)
    values = numbers_of("ColorJitter", argument, 0 if given is None else given, (1, 2))
    if len(values) == 1:
        if values[0] < 0:
            raise ValueError(f"ColorJitter: one number for {argument} means that much either way, got {given}")
        values = max(neutral - values[0], least), neutral + values[0]
    span = range_of("ColorJitter", argument, values, least, most)
    return None if span == (neutral, neutral) else span
