"""Fills parameters in place, from PyTorch's distributions. The numbers are the same on every device."""

import math
import sys
from statistics import NormalDist
from typing import Any

import numpy as np

from flowcore import dtypes
from flowcore.runtime.generator import Generator
from flowcore.tensors.random import rand, randn
from flowcore.tensors.tensor import Tensor

_GAINS = {"sigmoid": 1.0, "tanh": 5 / 3, "relu": math.sqrt(2), "selu": 0.75, "linear": 1.0}


def calculate_gain(nonlinearity: str, param: float | None = None) -> float:
    """The factor on the weights that makes up for what `nonlinearity` takes from the variance."""
    if nonlinearity == "leaky_relu":
        return math.sqrt(2 / (1 + (0.01 if param is None else param) ** 2))
    if nonlinearity not in _GAINS and not nonlinearity.startswith("conv"):
        raise ValueError(f"unknown nonlinearity {nonlinearity!r}: expected leaky_relu, conv2d, {', '.join(_GAINS)}")
    return _GAINS.get(nonlinearity, 1.0)


def constant_(tensor: Tensor, val: float) -> Tensor:
    return _fill(tensor, val)


def zeros_(tensor: Tensor) -> Tensor:
    return _fill(tensor, 0)


def ones_(tensor: Tensor) -> Tensor:
    return _fill(tensor, 1)


def eye_(tensor: Tensor) -> Tensor:
    if tensor.ndim != 2:
        raise ValueError(f"eye_: expected a matrix, got shape {tensor.shape}")
    return _fill(tensor, np.eye(tensor.shape[0], tensor.shape[1]))


def dirac_(tensor: Tensor, groups: int = 1) -> Tensor:
    """Make a convolution pass on its input, for as many channels of each group as it can."""
    if tensor.ndim < 3 or tensor.shape[0] % groups:
        raise ValueError(f"dirac_: expected the weight of a convolution in {groups} groups, got shape {tensor.shape}")
    filters, channels, *kernel = tensor.shape
    values = np.zeros(tensor.shape, np.float32)
    center: list[Any] = [..., *[size // 2 for size in kernel]]
    values[tuple(center)] = np.tile(np.eye(filters // groups, channels), (groups, 1))
    return _fill(tensor, values)


def uniform_(tensor: Tensor, a: float = 0.0, b: float = 1.0, generator: Generator | None = None) -> Tensor:
    return _fill(tensor, rand(tensor.shape, generator=generator, dtype=dtypes.widened(tensor.dtype)) * (b - a) + a)


def normal_(tensor: Tensor, mean: float = 0.0, std: float = 1.0, generator: Generator | None = None) -> Tensor:
    return _fill(tensor, randn(tensor.shape, generator=generator, dtype=dtypes.widened(tensor.dtype)) * std + mean)


def trunc_normal_(
    tensor: Tensor,
    mean: float = 0.0,
    std: float = 1.0,
    a: float = -2.0,
    b: float = 2.0,
    generator: Generator | None = None,
) -> Tensor:
    """Normal within [a, b]. The bounds are values, and not multiples of `std`."""
    if not (a < b and std > 0):
        raise ValueError(f"trunc_normal_: expected a < b and std > 0, got a={a}, b={b} and std={std}")
    values = (randn(tensor.shape, generator=generator, dtype=dtypes.widened(tensor.dtype)) * std + mean).numpy()
    # Draws that miss are made again by the inverse of the distribution function, which is slow but never misses.
    missed = (values < a) | (values > b)
    signed = -std if a > mean else std  # Only in the lower tail do probabilities keep their precision.
    low, high = (math.erfc((mean - bound) / signed / math.sqrt(2)) / 2 for bound in (a, b))
    shares = rand(int(missed.sum()), generator=generator, dtype=dtypes.float64).numpy() * (high - low) + low
    quantiles = map(NormalDist().inv_cdf, shares.clip(sys.float_info.min, math.nextafter(1, 0)).tolist())
    values[missed] = (np.fromiter(quantiles, float) * signed + mean).clip(a, b)
    return _fill(tensor, values)


def xavier_uniform_(tensor: Tensor, gain: float = 1.0, generator: Generator | None = None) -> Tensor:
    bound = gain * math.sqrt(6 / sum(_calculate_fan_in_and_fan_out(tensor)))
    return uniform_(tensor, -bound, bound, generator)


def xavier_normal_(tensor: Tensor, gain: float = 1.0, generator: Generator | None = None) -> Tensor:
    return normal_(tensor, 0, gain * math.sqrt(2 / sum(_calculate_fan_in_and_fan_out(tensor))), generator)


def kaiming_uniform_(
    tensor: Tensor,
    a: float = 0,
    mode: str = "fan_in",
    nonlinearity: str = "leaky_relu",
    generator: Generator | None = None,
) -> Tensor:
    bound = math.sqrt(3) * _kaiming_std(tensor, a, mode, nonlinearity)
    return uniform_(tensor, -bound, bound, generator)


def kaiming_normal_(
    tensor: Tensor,
    a: float = 0,
    mode: str = "fan_in",
    nonlinearity: str = "leaky_relu",
    generator: Generator | None = None,
) -> Tensor:
    return normal_(tensor, 0, _kaiming_std(tensor, a, mode, nonlinearity), generator)


def orthogonal_(tensor: Tensor, gain: float = 1, generator: Generator | None = None) -> Tensor:
    """As a matrix of `len(tensor)` rows, it gets orthonormal rows or columns, whichever are fewer."""
    rows, columns = len(tensor), _calculate_fan_in_and_fan_out(tensor)[0]
    q, r = np.linalg.qr(randn(max(rows, columns), min(rows, columns), generator=generator).double().numpy())
    q *= np.sign(r.diagonal()) * gain  # QR alone would favour some signs.
    return _fill(tensor, (q if rows >= columns else q.T).reshape(tensor.shape))


def _calculate_fan_in_and_fan_out(tensor: Tensor) -> tuple[int, int]:
    """It has PyTorch's private name, because custom layers call it."""
    if tensor.ndim < 2:
        raise ValueError(f"expected a weight of two or more dimensions, got shape {tensor.shape}. Skip the biases")
    taps = math.prod(tensor.shape[2:])
    return tensor.shape[1] * taps, tensor.shape[0] * taps


def _kaiming_std(tensor: Tensor, slope: float, mode: str, nonlinearity: str) -> float:
    if mode not in ("fan_in", "fan_out"):
        raise ValueError(f"mode must be 'fan_in' or 'fan_out', got {mode!r}")
    fan = _calculate_fan_in_and_fan_out(tensor)[mode == "fan_out"]
    return calculate_gain(nonlinearity, slope) / math.sqrt(max(1, fan))


def _fill(tensor: Tensor, values: Any) -> Tensor:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"expected a tensor to fill, got {type(tensor).__name__}. A layer's bias may be None")
    tensor.detach().copy_(values)
    return tensor
