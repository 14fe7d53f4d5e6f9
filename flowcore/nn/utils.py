"""Gradient clipping. It reads no value on the host, so it also works in a graph."""

import math
from collections.abc import Iterable
from functools import reduce

from flowcore.tensors.autograd import no_grad
from flowcore.tensors.creation import zeros
from flowcore.tensors.fusion import fused
from flowcore.tensors.joining import stack
from flowcore.tensors.reductions import widened
from flowcore.tensors.tensor import Tensor


@no_grad()
def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor], max_norm: float, norm_type: float = 2.0, error_if_nonfinite: bool = False
) -> Tensor:
    """Scale the gradients so that their joint norm is at most `max_norm`. Returns the norm that they had."""
    gradients, order = _gradients(parameters), float(norm_type)
    if not (order > 0 and max_norm >= 0):
        raise ValueError(f"clip_grad_norm_: expected max_norm >= 0 and norm_type > 0, got {max_norm} and {norm_type}")
    if not gradients:
        return zeros(())
    parts = [_part_of_norm(gradient, order).to(gradients[0].device) for gradient in gradients]
    norm = stack(parts).amax() if math.isinf(order) else reduce(Tensor.add, parts) ** (1 / order)
    if error_if_nonfinite and not norm.isfinite():
        raise RuntimeError(f"clip_grad_norm_: the norm of the gradients is {norm.item()}, so they cannot be clipped")
    factor = (float(max_norm) / (norm + 1e-6)).clamp(max=1)
    for gradient in gradients:
        _scale(gradient, factor.to(gradient.device))
    return norm


@no_grad()
def clip_grad_value_(parameters: Tensor | Iterable[Tensor], clip_value: float) -> None:
    if not clip_value >= 0:
        raise ValueError(f"clip_grad_value_: clip_value must be 0 or more, got {clip_value}")
    for gradient in _gradients(parameters):
        gradient.clamp_(-float(clip_value), float(clip_value))


def _gradients(parameters: Tensor | Iterable[Tensor]) -> list[Tensor]:
    distinct = [parameters] if isinstance(parameters, Tensor) else dict.fromkeys(parameters)
    return [parameter.grad for parameter in distinct if parameter.grad is not None and parameter.numel()]


@fused
def _part_of_norm(gradient: Tensor, order: float) -> Tensor:
    wide = widened("clip_grad_norm_", gradient)
    return wide.abs().amax() if math.isinf(order) else ((wide if order == 2 else wide.abs()) ** order).sum()


@fused
def _scale(gradient: Tensor, factor: Tensor) -> None:
    gradient.mul_(factor)
