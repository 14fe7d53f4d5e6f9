"""Resizing feature maps. It is done one dimension at a time, by gathering from computed places."""

import math
from collections.abc import Sequence
from typing import Any

from flowcore.nn.layers.arguments import Pair, pair
from flowcore.nn.module import Module
from flowcore.ops import indexed
from flowcore.symbolic.index import with_item
from flowcore.tensors.fusion import fused
from flowcore.tensors.reductions import widened
from flowcore.tensors.tensor import Tensor

__all__ = ["Upsample", "interpolate"]

type Factors = float | Sequence[float] | None


@fused
def interpolate(
    input: Tensor,
    size: Pair | None = None,
    scale_factor: Factors = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
) -> Tensor:
    """Resize images (N, C, H, W), with no antialiasing."""
    if input.ndim != 4 or 0 in input.shape[2:]:
        raise RuntimeError(f"interpolate: expected images of shape (N, C, H, W), got {input.shape}")
    if mode != "bilinear" and (mode != "nearest" or align_corners is not None):
        raise ValueError(f"interpolate: mode must be 'bilinear', or 'nearest' with no align_corners, got {mode!r}")
    output = input if mode == "nearest" else widened("interpolate", input)
    for dim, (count, step) in enumerate(_grid(input.shape[2:], size, scale_factor), 2):
        if mode == "nearest":
            output = _nearest(output, dim, count, step)
        elif count != input.shape[dim]:
            output = _linear(output, dim, count, step, bool(align_corners))
    return output.to(input.dtype).clone()


def _grid(lengths: Sequence[int], size: Pair | None, scale_factor: Any) -> list[tuple[int, float]]:
    """For rows and for columns, how many there will be, and how far apart they lie in the input."""
    if (size is None) == (scale_factor is None):
        raise ValueError("interpolate: expected either size or scale_factor, got both or neither")
    if size is not None:
        return [(count, length / count) for length, count in zip(lengths, pair("size", size), strict=True)]
    factors = scale_factor if isinstance(scale_factor, Sequence) else [scale_factor] * 2
    counts = [math.floor(length * factor) for length, factor in zip(lengths, factors, strict=False)]
    if len(factors) != 2 or min(counts) < 1:
        raise ValueError(f"interpolate: expected one or two factors that leave a pixel of {lengths}, got {factors}")
    return [(count, 1 / factor) for count, factor in zip(counts, factors, strict=True)]


def _nearest(input: Tensor, dim: int, count: int, step: float) -> Tensor:
    times = count // input.shape[dim]
    if times and step == 1 / times:  # Repeating has a sum for its gradient, where a gather has a scatter.
        return input.repeat_interleave(times, dim)
    return _pick(input, dim, (input._places(_along(dim, count), input.device).float() * step).long())


def _linear(input: Tensor, dim: int, count: int, step: float, align_corners: bool) -> Tensor:
    numbers = input._places(_along(dim, count), input.device).to(input.dtype)
    if align_corners:
        places = numbers * ((input.shape[dim] - 1) / max(count - 1, 1))
    else:
        places = ((numbers + 0.5) * step - 0.5).relu()
    before = places.long()
    return _pick(input, dim, before) * (1 - (places - before)) + _pick(input, dim, before + 1) * (places - before)


def _along(dim: int, count: int) -> tuple[int, ...]:
    return with_item((1, 1, 1, 1), dim, count)


def _pick(input: Tensor, dim: int, places: Tensor) -> Tensor:
    """A place past the end gives the last element."""
    return input.apply(indexed.gather, places, dim=dim)


class Upsample(Module):
    def __init__(
        self,
        size: Pair | None = None,
        scale_factor: Factors = None,
        mode: str = "nearest",
        align_corners: bool | None = None,
    ) -> None:
        super().__init__()
        self.size, self.mode, self.align_corners = size, mode, align_corners
        self.scale_factor = float(scale_factor) if isinstance(scale_factor, int) else scale_factor

    def forward(self, input: Tensor) -> Tensor:
        return interpolate(input, self.size, self.scale_factor, self.mode, self.align_corners)

    def extra_repr(self) -> str:
        return f"{self._settings('size' if self.scale_factor is None else 'scale_factor')}, mode={self.mode!r}"
