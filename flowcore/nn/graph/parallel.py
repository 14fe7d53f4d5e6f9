"""Data parallelism: ranks start from one state, and average their gradients, so they stay in one state."""

from collections.abc import Iterable, Sequence
from typing import cast

from flowcore import distributed
from flowcore.nn.graph.step import Leaves
from flowcore.nn.layers.norms import _BatchNorm
from flowcore.nn.module import Module
from flowcore.runtime import exchange
from flowcore.runtime.trace import Lazy, Trace
from flowcore.tensors.autograd import no_grad
from flowcore.tensors.tensor import Tensor


def adopt_first_ranks_state(modules: Iterable[Module], trained: Sequence[Tensor]) -> None:
    saved = [tensor for module in modules for tensor in module.state_dict(keep_vars=True).values()]
    with no_grad():
        for tensor in dict.fromkeys([*saved, *trained]):
            tensor.copy_(distributed.broadcast_object(tensor.detach().numpy()))


def average(
    trace: Trace, modules: Iterable[Module], trained: Sequence[Tensor], inputs: Leaves, outputs: Leaves
) -> exchange.Cut:
    """Average the gradients and batch norms' running statistics, each rank by the length of its first input."""
    learners = [(parameter, parameter.grad) for parameter in trained if parameter.grad is not None]
    norms = [m for module in modules for m in module.modules() if isinstance(m, _BatchNorm) and m.training]
    statistics = [x for norm in dict.fromkeys(norms) for x in (norm.running_mean, norm.running_var) if x is not None]
    samples = next((len(x) for x in inputs if x is not None and x.ndim), 1)
    averaged = [*[gradient for _, gradient in learners], *statistics]
    cut = exchange.cut(trace, _values(averaged), _values(outputs), samples)

    parts = Tensor(cut.flat).split([tensor.numel() for tensor in averaged])
    means = [part.reshape(tensor.shape).to(tensor.dtype) for part, tensor in zip(parts, averaged, strict=True)]
    trace.gradients = {parameter: mean.clone() for (parameter, _), mean in zip(learners, means, strict=False)}
    for statistic, mean in zip(statistics, means[len(learners) :], strict=True):
        statistic.copy_(mean)
    return cut


def _values(tensors: Iterable[Tensor | None]) -> list[Lazy]:
    return [cast(Lazy, tensor._read()) for tensor in tensors if tensor is not None]
