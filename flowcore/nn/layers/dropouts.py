"""A dropout mask is a pure function of one key, so eager mode need not store it, and a graph draws the same."""

from flowcore.nn.layers.arguments import fraction, overwrites
from flowcore.nn.module import Module
from flowcore.tensors.creation import as_tensor
from flowcore.tensors.fusion import fused
from flowcore.tensors.random import next_key, uniform_from
from flowcore.tensors.reductions import widened
from flowcore.tensors.tensor import Tensor

__all__ = ["Dropout", "Dropout2d", "dropout", "dropout2d"]


def dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    input = as_tensor(input)
    return _drop(input, p, training, inplace, input.ndim)


def dropout2d(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """Drops whole channels of (N, C, ...)."""
    return _drop(as_tensor(input), p, training, inplace, 2)


def _drop(input: Tensor, p: float, training: bool, inplace: bool, drawn_dims: int) -> Tensor:
    p = fraction("dropout's p", p)
    if not (training and p):
        return input
    mask = next_key(), p, drawn_dims
    # The gradient is the same mask on the cotangent, so the input is free to change.
    output = _dropout(input.detach(), *mask)._record("dropout", lambda _, g, y, x: [_dropout(g, *mask)], [input])
    return input.copy_(output) if inplace else output


@fused
def _dropout(input: Tensor, key: Tensor, p: float, drawn_dims: int) -> Tensor:
    shape = tuple(size if dim < drawn_dims else 1 for dim, size in enumerate(input.shape))
    kept = uniform_from(key, shape, input.device) >= p
    return (widened("dropout", input) * (1 / (1 - p) if p < 1 else 0)).where(kept, 0).to(input.dtype)


class _Dropout(Module):
    def __init__(self, p: float = 0.5, inplace: bool = False) -> None:
        super().__init__()
        fraction("dropout's p", p)
        self.p, self.inplace = p, inplace

    def extra_repr(self) -> str:
        return self._settings("p", "inplace")


class Dropout(_Dropout):
    def forward(self, input: Tensor) -> Tensor:
        return dropout(input, self.p, self.training, overwrites(self.inplace, input))


class Dropout2d(_Dropout):
    def forward(self, input: Tensor) -> Tensor:
        return dropout2d(input, self.p, self.training, overwrites(self.inplace, input))
