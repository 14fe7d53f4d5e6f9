"""Gradients as results, where `backward` would add them to `.grad`: `flow.autograd`."""

from collections.abc import Iterable
from typing import Any

from flowcore.tensors import autograd
from flowcore.tensors.tensor import Tensor


def grad(
    outputs: Tensor,
    inputs: Tensor | Iterable[Tensor],
    grad_outputs: Any = None,
    retain_graph: bool = False,
    *,
    allow_unused: bool = False,
) -> tuple[Tensor | None, ...]:
    """The gradient of one tensor with respect to each of `inputs`, which need not be leaves."""
    if not isinstance(outputs, Tensor):
        raise TypeError(f"grad: expected one tensor as outputs, got a {type(outputs).__name__}. Add several up")
    wanted = [inputs] if isinstance(inputs, Tensor) else list(inputs)
    cotangent = autograd.first_cotangent("grad", outputs, grad_outputs)
    found = autograd.gradients(outputs, cotangent, retain_graph, {tensor.grad_fn for tensor in wanted})
    results = [found.get(tensor.grad_fn or tensor) for tensor in wanted]
    if (unused := [place for place, result in enumerate(results) if result is None]) and not allow_unused:
        raise RuntimeError(f"grad: no gradient reaches inputs {unused}. Set requires_grad, or pass allow_unused=True")
    return tuple(None if result is None else result.detach().clone() for result in results)
