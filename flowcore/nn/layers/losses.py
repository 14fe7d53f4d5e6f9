"""Losses. Half-precision inputs give a float32 loss, and a label out of range fails the run that holds it."""

from collections.abc import Sequence

from flowcore import dtypes
from flowcore.nn.layers.activations import logsigmoid
from flowcore.nn.layers.arguments import fraction
from flowcore.nn.module import Module
from flowcore.tensors import indexing
from flowcore.tensors.creation import as_tensor
from flowcore.tensors.fusion import fused
from flowcore.tensors.reductions import widened
from flowcore.tensors.tensor import Tensor

__all__ = [
    "BCELoss", "BCEWithLogitsLoss", "CrossEntropyLoss", "KLDivLoss", "L1Loss", "MSELoss", "NLLLoss", "SmoothL1Loss",
    "binary_cross_entropy", "binary_cross_entropy_with_logits", "cross_entropy", "kl_div", "l1_loss", "mse_loss",
    "nll_loss", "one_hot", "smooth_l1_loss",
]  # fmt: skip


def one_hot(tensor: Tensor, num_classes: int = -1) -> Tensor:
    """In a graph `num_classes` must be given."""
    return indexing.one_hot(as_tensor(tensor), num_classes)


@fused
def nll_loss(
    input: Tensor, target: Tensor, weight: Tensor | None = None, *, ignore_index: int = -100, reduction: str = "mean"
) -> Tensor:
    """`input` holds log-probabilities (N, C, ...), and `target` class numbers (N, ...)."""
    return _label_loss("nll_loss", widened("nll_loss", input), target, weight, ignore_index, reduction, 0)


@fused
def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """`input` holds logits (N, C, ...), and `target` class numbers (N, ...) or probabilities (N, C, ...)."""
    if target.is_floating_point() and not input.is_floating_point():
        raise TypeError(f"cross_entropy: expected the logits and then the labels, got {input.dtype} first. Swap them")
    dim, smoothing = _class_dimension(input), fraction("label_smoothing", label_smoothing)
    logs = widened("cross_entropy", input).log_softmax(dim)
    if target.shape != input.shape or not target.is_floating_point():
        return _label_loss("cross_entropy", logs, target, weight, ignore_index, reduction, smoothing)
    if ignore_index >= 0:
        raise ValueError("cross_entropy: ignore_index applies to class numbers, and the target holds probabilities")
    shares = target.to(logs.dtype) * (1 - smoothing) + smoothing / input.shape[dim]
    return _reduce(-_weighted(logs * shares, _class_weights(weight, logs)).sum(dim), reduction)


def _label_loss(
    name: str, logs: Tensor, target: Tensor, weight: Tensor | None, ignore_index: int, reduction: str, smoothing: float
) -> Tensor:
    """A comparison with every class, where a gather would do, fuses with the softmax before it and needs no scatter."""
    dim = _class_dimension(logs)
    if target.dtype.kind not in "iu":
        raise TypeError(f"{name}: expected integer class numbers as the target, got {target.dtype}. Use .long()")
    if target.shape != (expected := logs.shape[:dim] + logs.shape[dim + 1 :]):
        raise RuntimeError(
            f"{name}: an input of shape {logs.shape} needs a target of shape {expected}, got {target.shape}. "
            "Reshape it, or give cross_entropy one-hot rows as floats"
        )
    classes, labels, weights = logs.shape[dim], target.long(), _class_weights(weight, logs)
    counted = labels != int(ignore_index)
    indexing.check_range(labels.where(counted, 0), 0, classes, f"label {{}} is not one of the {classes} classes")
    chosen = (logs._places_along([dim]) == labels.unsqueeze(dim)) & counted.unsqueeze(dim)
    terms = _weighted(logs, weights)
    losses = -terms.where(chosen, 0).sum(dim)
    if smoothing:
        losses = losses * (1 - smoothing) - terms.sum(dim).where(counted, 0) * (smoothing / classes)
    return _reduce(losses, reduction, (counted if weights is None else weights.where(chosen, 0)).sum())


def _class_dimension(input: Tensor) -> int:
    if not input.ndim:
        raise RuntimeError("expected a score for each class, in an input of shape (N, C, ...), got a 0-d tensor")
    return min(1, input.ndim - 1)


def _class_weights(weight: Tensor | None, logs: Tensor) -> Tensor | None:
    classes = logs.shape[_class_dimension(logs)]
    if weight is not None and weight.shape != (classes,):
        raise RuntimeError(f"expected one weight for each of {classes} classes, got shape {weight.shape}")
    return None if weight is None else weight.to(logs.dtype).reshape(classes, *[1] * (logs.ndim - 2))


@fused
def mse_loss(input: Tensor, target: Tensor, *, reduction: str = "mean") -> Tensor:
    x, y = _alike("mse_loss", input, target)
    return _reduce((x - y) ** 2, reduction)


@fused
def l1_loss(input: Tensor, target: Tensor, *, reduction: str = "mean") -> Tensor:
    x, y = _alike("l1_loss", input, target)
    return _reduce((x - y).abs(), reduction)


@fused
def smooth_l1_loss(input: Tensor, target: Tensor, *, reduction: str = "mean", beta: float = 1.0) -> Tensor:
    """A parabola for errors below `beta`, and L1 from there on."""
    if (beta := float(beta)) < 0:
        raise ValueError(f"smooth_l1_loss: beta must be 0 or more, got {beta}")
    x, y = _alike("smooth_l1_loss", input, target)
    error = (x - y).abs()
    near = error.clamp(max=beta)
    return _reduce(near**2 / (2 * beta) + (error - near) if beta else error, reduction)


@fused
def binary_cross_entropy(
    input: Tensor, target: Tensor, weight: Tensor | None = None, *, reduction: str = "mean"
) -> Tensor:
    """`input` holds probabilities. As in PyTorch, a logarithm stops at -100 and the gradient stays finite."""
    p, truth = _alike("binary_cross_entropy", input, target)
    message = "binary_cross_entropy: {} inputs are not from 0 to 1. For logits, use binary_cross_entropy_with_logits"
    indexing.check_range(((p < 0) | (p > 1)).sum(), 0, 1, message)
    log_yes, log_no = p.detach().log().clamp(min=-100), (-p.detach()).log1p().clamp(min=-100)

    def pull_back(wanted: Sequence[bool], g: Tensor, _: Tensor, p: Tensor, truth: Tensor) -> list[Tensor]:
        return [g * (p - truth) / (p * (1 - p)).clamp(min=1e-12), g * (log_no - log_yes)]

    losses = (truth.detach() - 1) * log_no - truth.detach() * log_yes
    return _reduce(_weighted(losses._record("binary_cross_entropy", pull_back, [p, truth]), weight), reduction)


@fused
def binary_cross_entropy_with_logits(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    reduction: str = "mean",
    pos_weight: Tensor | None = None,
) -> Tensor:
    logits, truth = _alike("binary_cross_entropy_with_logits", input, target)
    losses = (truth - 1) * logsigmoid(-logits) - _weighted(truth, pos_weight) * logsigmoid(logits)
    return _reduce(_weighted(losses, weight), reduction)


@fused
def kl_div(input: Tensor, target: Tensor, *, reduction: str = "mean", log_target: bool = False) -> Tensor:
    """`input` holds log-probabilities. The divergence itself is `reduction="batchmean"`."""
    logs, truth = _alike("kl_div", input, target)
    losses = truth.exp() * (truth - logs) if log_target else truth * (truth.masked_fill(truth == 0, 1).log() - logs)
    return losses.sum() / len(input) if reduction == "batchmean" else _reduce(losses, reduction)


def _alike(name: str, input: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    if input.shape != target.shape:
        raise RuntimeError(f"{name}: expected equal shapes, got {input.shape} and {target.shape}. Reshape one")
    dtype = dtypes.promote(input.dtype, target.dtype)
    return widened(name, input.to(dtype)), widened(name, target.to(dtype))


def _weighted(terms: Tensor, weight: Tensor | None) -> Tensor:
    return terms if weight is None else terms * weight.to(terms.dtype).expand(terms.shape)


def _reduce(losses: Tensor, reduction: str, count: Tensor | None = None) -> Tensor:
    if reduction not in ("none", "sum", "mean"):
        raise ValueError(f"reduction must be 'mean', 'sum' or 'none', got {reduction!r}")
    if reduction == "mean":
        return losses.mean() if count is None else losses.sum() / count
    return losses.sum() if reduction == "sum" else losses


class _Loss(Module):
    def __init__(self, *, reduction: str = "mean") -> None:
        super().__init__()
        self.reduction = reduction


class _WeightedLoss(_Loss):
    weight: Tensor | None

    def __init__(self, weight: Tensor | None = None, *, reduction: str = "mean") -> None:
        super().__init__(reduction=reduction)
        self.register_buffer("weight", weight)


class NLLLoss(_WeightedLoss):
    def __init__(self, weight: Tensor | None = None, *, ignore_index: int = -100, reduction: str = "mean") -> None:
        super().__init__(weight, reduction=reduction)
        self.ignore_index = ignore_index

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return nll_loss(input, target, self.weight, ignore_index=self.ignore_index, reduction=self.reduction)


class CrossEntropyLoss(_WeightedLoss):
    def __init__(
        self,
        weight: Tensor | None = None,
        *,
        ignore_index: int = -100,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
    ) -> None:
        super().__init__(weight, reduction=reduction)
        self.ignore_index, self.label_smoothing = ignore_index, label_smoothing

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return cross_entropy(
            input,
            target,
            self.weight,
            ignore_index=self.ignore_index,
            reduction=self.reduction,
            label_smoothing=self.label_smoothing,
        )


class MSELoss(_Loss):
    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return mse_loss(input, target, reduction=self.reduction)


class L1Loss(_Loss):
    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return l1_loss(input, target, reduction=self.reduction)


class SmoothL1Loss(_Loss):
    def __init__(self, *, reduction: str = "mean", beta: float = 1.0) -> None:
        super().__init__(reduction=reduction)
        self.beta = beta

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return smooth_l1_loss(input, target, reduction=self.reduction, beta=self.beta)


class BCELoss(_WeightedLoss):
    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return binary_cross_entropy(input, target, self.weight, reduction=self.reduction)


class BCEWithLogitsLoss(_WeightedLoss):
    pos_weight: Tensor | None

    def __init__(
        self, weight: Tensor | None = None, *, reduction: str = "mean", pos_weight: Tensor | None = None
    ) -> None:
        super().__init__(weight, reduction=reduction)
        self.register_buffer("pos_weight", pos_weight)

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return binary_cross_entropy_with_logits(
            input, target, self.weight, reduction=self.reduction, pos_weight=self.pos_weight
        )


class KLDivLoss(_Loss):
    def __init__(self, *, reduction: str = "mean", log_target: bool = False) -> None:
        super().__init__(reduction=reduction)
        self.log_target = log_target

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return kl_div(input, target, reduction=self.reduction, log_target=self.log_target)
