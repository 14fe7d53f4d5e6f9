"""What a graph traces around `build`: accumulation, mixed precision, clipping and the optimizers' update."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

from flowcore import distributed, dtypes
from flowcore.dtypes import DType, Shape
from flowcore.nn.graph.amp import GradScaler
from flowcore.nn.utils import clip_grad_norm_
from flowcore.ops import pointwise
from flowcore.optim.optimizer import Optimizer
from flowcore.runtime.trace import Trace, tracing
from flowcore.tensors import joining
from flowcore.tensors.autograd import no_grad
from flowcore.tensors.tensor import Tensor

Leaves = list[Tensor | None]


@dataclass(slots=True)
class Config:
    """`graph.config`. A change acts on the next call."""

    amp_dtype: DType | None = None
    accumulation_steps: int = 1
    data_parallel: bool = False

    def enable_amp(self, mode: bool = True, *, dtype: DType = dtypes.float16) -> None:
        """Compute convolutions and matrix products in `dtype`. Weights and their updates stay float32."""
        if not dtypes.is_half(dtype := dtypes.checked(dtype)):
            raise ValueError(f"enable_amp: expected float16 or bfloat16, got {dtype}")
        self.amp_dtype = dtype if mode else None

    def enable_data_parallel(self, mode: bool = True) -> None:
        """Under `mpiexec`, each rank calls the graph with its part of a batch, and all update as for the whole."""
        self.data_parallel = mode and distributed.get_world_size() > 1

    def set_gradient_accumulation_steps(self, value: int) -> None:
        """A call then splits its batch `value` ways, runs `build` on each part, and updates once."""
        if not isinstance(value, int) or value < 1:
            raise ValueError(f"set_gradient_accumulation_steps: expected a positive integer, got {value!r}")
        self.accumulation_steps = value


def accumulate(trace: Trace, build: Callable[[Leaves], Leaves], inputs: Leaves, steps: int) -> Leaves:
    """Build each part of the batch. Gradients and 0-d floats are averaged over the samples, as for a mean loss."""
    sizes = {len(x) for x in inputs if x is not None and x.ndim}
    if steps == 1 or max(sizes, default=0) < 2:
        return build(inputs)
    if len(sizes) > 1:
        raise RuntimeError(
            f"gradient accumulation splits each input along its first dimension, but those have sizes {sorted(sizes)}. "
            "Keep what is not part of the batch in a buffer"
        )
    (size,) = sizes
    steps, totals = min(steps, size), dict[Tensor, Tensor]()
    parts, shares = [], []
    for step in range(steps):
        start, stop = size * step // steps, size * (step + 1) // steps
        trace.gradients = {}
        parts.append(build([x[start:stop] if x is not None and x.ndim else x for x in inputs]))
        shares.append((stop - start) / size)
        for leaf, gradient in trace.gradients.items():
            if gradient is not None:
                total = gradient * shares[-1] + totals[leaf] if leaf in totals else gradient * shares[-1]
                totals[leaf] = total.apply(pointwise.stored)
    trace.gradients = totals
    with no_grad():
        return [_joined(outputs, shares) for outputs in zip(*parts, strict=True)]


def _joined(outputs: Sequence[Any], shares: Sequence[float]) -> Tensor | None:
    if outputs[0] is None:
        return None
    if outputs[0].ndim:
        return joining.cat(outputs)
    if outputs[0].is_floating_point():
        outputs = [output * share for output, share in zip(outputs, shares, strict=True)]
    total: Tensor = reduce(Tensor.add, outputs)
    return total


def clipping(optimizer: Optimizer) -> list[tuple[Any, Any]]:
    """The limit and kind of norm of each group's gradients, under OneFlow's keys."""
    return [
        (group.get("clip_grad_max_norm"), group.get("clip_grad_norm_type", 2.0)) for group in optimizer.param_groups
    ]


def update(trace: Trace, optimizers: Sequence[Optimizer], scaler: GradScaler | None) -> None:
    if scaler is not None:
        finite = _all_finite(
            [p.grad for optimizer in optimizers for p in optimizer._parameters() if p.grad is not None]
        )
        scaler.forward(finite)
        trace.only_if(finite._read())
    for optimizer in optimizers:
        for group, (limit, kind) in zip(optimizer.param_groups, clipping(optimizer), strict=True):
            if limit is not None:
                clip_grad_norm_(group["params"], limit, kind)
        optimizer._update_all()


def _all_finite(gradients: Sequence[Tensor]) -> Tensor:
    """Only an infinity or a NaN times 0 is not 0. Gradients of one shape are added first, and so share a kernel."""
    zeros: dict[Shape, list[Tensor]] = {}
    for gradient in gradients:
        zeros.setdefault(gradient.shape, []).append(gradient.float() * 0)
    finite: Tensor = reduce(Tensor.add, [reduce(Tensor.add, alike).sum() for alike in zeros.values()]) == 0
    return finite


def start_scaling(trace: Trace, scaler: GradScaler, trained: Tensor) -> None:
    with tracing(None):
        if scaler.scale.device is not trained.device:
            scaler.to(trained.device)
    trace.loss_scale = scaler.scale.clone()
