"""Gaussian blur, one axis after the other, with the image reflected at its edges."""

import math

import numpy as np

from flowvision.transforms.arguments import Range, Size, numbers_of, pair_of, positive_range_of
from flowvision.transforms.base import Transform, between, uniform_for
from flowvision.transforms.crops import pad
from flowvision.transforms.planes import (
    Array,
    Pixels,
    Rows,
    floats_of,
    is_picture,
    namespace,
    rounded_like,
    through_planes,
)

__all__ = ["GaussianBlur"]


class GaussianBlur(Transform):
    """Blurs with a kernel of `kernel_size`, (width, height), and a random `sigma`."""

    columns = 1

    def __init__(self, kernel_size: Size, sigma: float | Range = (0.1, 2.0)) -> None:
        self.kernel_size = kernel_size_of("GaussianBlur", kernel_size)
        sigmas = numbers_of("GaussianBlur", "sigma", sigma, (1, 2))
        self.sigma = positive_range_of("GaussianBlur", "sigma", (sigmas[0], sigmas[-1]))

    @staticmethod
    def get_params(sigma_min: float, sigma_max: float) -> float:
        """Draw a sigma for `functional.gaussian_blur`."""
        return float(between(uniform_for(None, 1), (sigma_min, sigma_max))[0, 0])

    def draw(self, uniform: Rows, size: tuple[int, int]) -> Rows:
        return between(uniform, self.sigma).repeat(2, 1)

    def apply(self, pixels: Pixels, drawn: Rows) -> Pixels:
        return blur(pixels, self.kernel_size, drawn)


def kernel_size_of(name: str, given: Size) -> tuple[int, int]:
    size = pair_of(name, given, "kernel_size")
    if math.prod(size) % 2 == 0:
        raise ValueError(f"{name}: kernel_size must be odd, got {given!r}")
    return size


def blur(pixels: Pixels, kernel_size: tuple[int, int], sigmas: Rows) -> Pixels:
    """Blur each image by its row of `sigmas`, (x, y)."""
    if is_picture(pixels):
        if pixels.mode in ("1", "P", "PA"):
            raise ValueError(f'gaussian_blur: mode {pixels.mode} has no shades between. Use image.convert("RGB") first')
        return through_planes(pixels, lambda planes: blur(planes, kernel_size, sigmas))
    (count, _, height, width), x, y = pixels.shape, kernel_size[0] // 2, kernel_size[1] // 2
    if x >= width or y >= height:
        raise ValueError(
            f"gaussian_blur: half of the kernel {kernel_size} must be less than the image, {width, height}"
        )
    padded = floats_of(pad(pixels, (x, y, x, y), None, "reflect"))
    # With each image as one long line, every operation is one long loop. What spills over an edge lands in the padding.
    lines = _blur_lines(padded.reshape(count, -1), padded.shape[3], y, sigmas[:, 1])
    lines = _blur_lines(lines, 1, x, sigmas[:, 0])
    return rounded_like(lines, pixels).reshape(padded.shape)[..., y : y + height, x : x + width]


def _blur_lines(lines: Array, stride: int, radius: int, sigmas: Rows) -> Array:
    xp, length = namespace(lines), lines.shape[1]
    bell = np.exp(-0.5 * (np.arange(radius + 1) / sigmas[:, None]) ** 2)
    bell[bell < 1e-20] = 0  # Products with these would be subnormal, and very slow.
    weights = xp.asarray(bell / (2 * bell.sum(1, keepdims=True) - 1), lines.dtype)

    def shifted(array: Array, steps: int) -> Array:
        return array[:, (radius + steps) * stride : length - (radius - steps) * stride]

    out = lines * weights[:, :1]
    inner, pair = shifted(out, 0), xp.empty_like(shifted(out, 0))
    for distance in range(1, radius + 1):
        xp.add(shifted(lines, -distance), shifted(lines, distance), out=pair)
        pair *= weights[:, distance : distance + 1]
        inner += pair
    return out
