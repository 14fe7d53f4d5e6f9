"""Transforms of the pixels' type and scale. The results are torchvision's, bit for bit."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from flowvision.transforms.base import Transform

_MAX_CHANNELS = 4


class ToTensor(Transform):
    """To float32 with channels first. uint8 is scaled to [0, 1]; floats keep their values."""

    takes_float_pixels = True

    def apply(self, batch: NDArray[Any]) -> NDArray[Any]:
        channels_first = batch.shape[1] <= _MAX_CHANNELS < batch.shape[3]
        if batch.dtype != np.uint8:
            return np.array(batch if channels_first else batch.transpose(0, 3, 1, 2), np.float32, order="C")
        if channels_first:
            raise ValueError(f"ToTensor: a uint8 image is (H, W, C), and {batch.shape[1:]} has its channels first")
        floats = np.array(batch.transpose(0, 3, 1, 2), np.float32, order="C")
        floats /= 255
        return floats


class Normalize(Transform):
    """(x - mean) / std, with one value for each channel or one for all. The input is never changed."""

    def __init__(self, mean: float | Sequence[float], std: float | Sequence[float], inplace: bool = False) -> None:
        if not np.all(np.asarray(std, np.float32)):
            raise ValueError(f"Normalize: std cannot be zero, got {std}")
        self.mean, self.std = mean, std

    def apply(self, batch: NDArray[Any]) -> NDArray[Any]:
        if batch.dtype == np.uint8:
            raise TypeError("Normalize: expected floats, got uint8 pixels. Put ToTensor() before it")
        mean, std = (np.asarray(values, batch.dtype).reshape(-1, 1, 1) for values in (self.mean, self.std))
        if not {len(mean), len(std)} <= {1, batch.shape[1]}:
            raise ValueError(
                f"Normalize: images (C, H, W) of shape {batch.shape[1:]} need 1 or {batch.shape[1]} values of "
                f"mean and std, got {len(mean)} and {len(std)}"
            )
        centred: NDArray[Any] = batch - mean
        centred /= std
        return centred
