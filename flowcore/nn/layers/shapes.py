"""Layers that only rearrange or extend their input."""

import operator
from collections.abc import Sequence
from typing import Any

from flowcore.nn.module import Module
from flowcore.tensors import joining
from flowcore.tensors.creation import as_tensor
from flowcore.tensors.fusion import fused
from flowcore.tensors.tensor import Tensor

__all__ = ["Flatten", "Identity", "ReflectionPad2d", "Unflatten", "ZeroPad2d", "pad"]

PADDING_MODES = ("reflect", "replicate", "circular")


@fused
def pad(input: Tensor, pad: Sequence[int], mode: str = "constant", value: float | None = None) -> Tensor:
    """`pad` is (before, after) for the last dimension, then for the one before it, and so on. Below 0 it cuts."""
    if mode != "constant" and (mode not in PADDING_MODES or value):
        raise ValueError(f"pad: mode must be 'constant', or one of {PADDING_MODES} with no value, got {mode!r}")
    if len(pad) % 2 or len(pad) > 2 * input.ndim:
        raise ValueError(f"pad: expected two amounts for each of up to {input.ndim} dimensions, got {tuple(pad)}")
    amounts, output = list(map(operator.index, pad)), input.clone()
    for number, (before, after) in enumerate(zip(amounts[::2], amounts[1::2], strict=True)):
        dim = input.ndim - 1 - number
        if mode != "constant":
            output = _extend(output, dim, max(before, 0), max(after, 0), mode)
            before, after = min(before, 0), min(after, 0)
        if before or after:
            output = joining.pad(output, dim, before, after, value or 0)
    return output


def _extend(input: Tensor, dim: int, before: int, after: int, mode: str) -> Tensor:
    size = input.shape[dim]
    if max(before, after) > {"reflect": size - 1, "circular": size}.get(mode, max(before, after)) or not size:
        raise RuntimeError(f"pad: dimension {dim} of {input.shape} is too short to {mode}-pad by {(before, after)}")
    if mode == "reflect":
        ends = input.narrow(dim, 1, before).flip(dim), input.narrow(dim, size - 1 - after, after).flip(dim)
    elif mode == "circular":
        ends = input.narrow(dim, size - before, before), input.narrow(dim, 0, after)
    else:
        first, last = input.narrow(dim, 0, 1), input.narrow(dim, size - 1, 1)
        ends = first.repeat_interleave(before, dim), last.repeat_interleave(after, dim)
    return joining.cat([ends[0], input, ends[1]], dim)


class Identity(Module):
    """Takes any arguments and ignores them, so it can stand in for any layer."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__()

    def forward(self, input: Any) -> Any:
        return input


class Flatten(Module):
    def __init__(self, start_dim: int = 1, end_dim: int = -1) -> None:
        super().__init__()
        self.start_dim, self.end_dim = start_dim, end_dim

    def forward(self, input: Tensor) -> Tensor:
        return as_tensor(input).flatten(self.start_dim, self.end_dim)

    def extra_repr(self) -> str:
        return f"start_dim={self.start_dim}, end_dim={self.end_dim}"


class Unflatten(Module):
    def __init__(self, dim: int, unflattened_size: Sequence[int]) -> None:
        super().__init__()
        self.dim, self.unflattened_size = dim, unflattened_size

    def forward(self, input: Tensor) -> Tensor:
        return as_tensor(input).unflatten(self.dim, self.unflattened_size)

    def extra_repr(self) -> str:
        return f"dim={self.dim}, unflattened_size={self.unflattened_size}"


class _Pad2d(Module):
    """By one amount, or by (left, right, top, bottom)."""

    def __init__(self, padding: int | Sequence[int]) -> None:
        super().__init__()
        self.padding = tuple(padding) if isinstance(padding, Sequence) else (padding,) * 4

    def extra_repr(self) -> str:
        return str(self.padding)


class ZeroPad2d(_Pad2d):
    def forward(self, input: Tensor) -> Tensor:
        return pad(input, self.padding)


class ReflectionPad2d(_Pad2d):
    def forward(self, input: Tensor) -> Tensor:
        return pad(input, self.padding, "reflect")
