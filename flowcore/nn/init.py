"""Fills parameters in place."""

from flowcore.tensors.random import rand, randn
from flowcore.tensors.tensor import Tensor


def constant_(tensor: Tensor, val: float) -> Tensor:
    tensor.detach().fill_(val)
    return tensor


def zeros_(tensor: Tensor) -> Tensor:
    return constant_(tensor, 0)


def uniform_(tensor: Tensor, a: float = 0.0, b: float = 1.0) -> Tensor:
    tensor.detach().copy_(rand(tensor.shape, dtype=tensor.dtype) * (b - a) + a)
    return tensor


def normal_(tensor: Tensor, mean: float = 0.0, std: float = 1.0) -> Tensor:
    tensor.detach().copy_(randn(tensor.shape, dtype=tensor.dtype) * std + mean)
    return tensor
