"""Layers and losses as functions, composed from the primitives."""

import math
import operator
from collections.abc import Sequence

from flowcore import dtypes
from flowcore.dtypes import Shape
from flowcore.ops import products, views
from flowcore.runtime.trace import Lazy
from flowcore.tensors.arithmetic import same_floats
from flowcore.tensors.creation import arange, as_tensor
from flowcore.tensors.fusion import fused
from flowcore.tensors.ranking import first_max
from flowcore.tensors.tensor import Tensor

Pair = int | Sequence[int]


def pair(name: str, value: Pair, least: int = 1) -> Shape:
    """One size, or one each for height and width."""
    both = tuple(value) if isinstance(value, Sequence) else (value, value)
    if len(both) != 2 or not all(hasattr(size, "__index__") and size >= least for size in both):
        raise ValueError(f"{name} must be one or two integers of at least {least}, got {value!r}")
    return tuple(map(operator.index, both))


def relu(input: Tensor, inplace: bool = False) -> Tensor:
    return as_tensor(input).relu_() if inplace else _relu(input)


@fused
def _relu(input: Tensor) -> Tensor:
    return input.relu()


@fused
def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if weight.ndim != 2 or input.shape[-1:] != weight.shape[1:]:
        raise RuntimeError(
            f"linear: a weight of shape {weight.shape} takes {weight.shape[-1]} features in the last dimension, "
            f"got an input of shape {input.shape}. Flatten the input, or change in_features"
        )
    input, weight = same_floats("linear", input, weight)
    rows = input.reshape(math.prod(input.shape[:-1]), input.shape[-1]).apply(products.inner, weight)
    return (rows if bias is None else rows + bias).reshape(*input.shape[:-1], weight.shape[0])


@fused
def conv2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Pair = 1,
    padding: Pair = 0,
    dilation: Pair = 1,
    groups: int = 1,
) -> Tensor:
    if weight.ndim != 4 or groups < 1 or weight.shape[0] % groups:
        raise RuntimeError(f"conv2d: expected a weight (O, C, H, W) with O a multiple of {groups}, got {weight.shape}")
    channels = weight.shape[1] * groups
    if input.ndim not in (3, 4) or input.shape[-3] != channels:
        raise RuntimeError(
            f"conv2d: expected images of shape (N, {channels}, H, W), got {input.shape}. Channels come first, "
            "as transforms.ToTensor() leaves them"
        )
    input, weight = same_floats("conv2d", input, weight)
    images = input if input.ndim == 4 else input.unsqueeze(0)
    geometry = pair("stride", stride), pair("padding", padding, 0), pair("dilation", dilation)
    conv = products.Conv(images.shape, weight.shape, *geometry, groups)
    if min(conv.output[2:]) < 1:
        raise RuntimeError(f"conv2d: a {weight.shape[2:]} kernel does not fit in images of size {input.shape[-2:]}")
    output = images.apply(products.conv2d, weight, conv=conv)
    if bias is not None:
        output = output + bias.reshape(weight.shape[0], 1, 1)
    return output if input.ndim == 4 else output.squeeze(0)


@fused
def max_pool2d(
    input: Tensor, kernel_size: Pair, stride: Pair | None = None, padding: Pair = 0, dilation: Pair = 1
) -> Tensor:
    if input.ndim not in (3, 4):
        raise RuntimeError(f"max_pool2d: expected images of shape (N, C, H, W), got {input.shape}")
    sizes, gaps = pair("kernel_size", kernel_size), pair("dilation", dilation)
    steps = sizes if stride is None else pair("stride", stride)
    windows = input
    for d, margin in enumerate(pair("padding", padding, 0)):
        dim, span = input.ndim - 2 + d, gaps[d] * (sizes[d] - 1) + 1
        length = input.shape[dim] + 2 * margin
        if margin > sizes[d] // 2 or span > length:
            raise RuntimeError(
                f"max_pool2d: a {sizes} window with padding {padding} does not fit images of size {input.shape[-2:]}"
            )
        if margin:
            windows = windows.apply(
                views.pad, dim=dim, start=margin, step=1, size=length, value=dtypes.lowest(input.dtype)
            )
        windows = windows.unfold(dim, span, steps[d])[..., :: gaps[d]]
    return first_max(windows, (input.ndim, input.ndim + 1))


@fused
def log_softmax(input: Tensor, dim: int) -> Tensor:
    shifted = input - input.detach().amax(dim, keepdim=True)
    return shifted - shifted.exp().sum(dim, keepdim=True).log()


@fused
def softmax(input: Tensor, dim: int) -> Tensor:
    weights = (input - input.detach().amax(dim, keepdim=True)).exp()
    return weights / weights.sum(dim, keepdim=True)


@fused
def nll_loss(input: Tensor, target: Tensor, *, ignore_index: int = -100, reduction: str = "mean") -> Tensor:
    """`input` holds log-probabilities (N, C, ...), and `target` class numbers (N, ...)."""
    dim = _class_dimension(input, target)
    classes, labels = input.shape[dim], target.long()
    counted = labels != ignore_index
    _check_labels(labels.where(counted, 0), classes)
    numbers = arange(classes, device=input.device).reshape(classes, *[1] * (input.ndim - dim - 1))
    chosen = (numbers == labels.unsqueeze(dim)) & counted.unsqueeze(dim)
    losses = -input.where(chosen, 0).sum(dim)
    return _reduce(losses, reduction, counted.sum())


@fused
def cross_entropy(input: Tensor, target: Tensor, *, ignore_index: int = -100, reduction: str = "mean") -> Tensor:
    """`input` holds logits (N, C, ...), and `target` class numbers (N, ...)."""
    log_probabilities = log_softmax(input, _class_dimension(input, target))
    return nll_loss(log_probabilities, target, ignore_index=ignore_index, reduction=reduction)


@fused
def mse_loss(input: Tensor, target: Tensor, *, reduction: str = "mean") -> Tensor:
    if input.shape != target.shape:
        raise RuntimeError(f"mse_loss: expected equal shapes, got {input.shape} and {target.shape}. Reshape one")
    return _reduce((input - target) ** 2, reduction, input.numel())


def _class_dimension(input: Tensor, target: Tensor) -> int:
    dim = min(1, input.ndim - 1)
    if target.dtype.kind not in "iu":
        raise TypeError(f"expected integer class numbers as the target, got {target.dtype}. Convert with .long()")
    expected = input.shape[:dim] + input.shape[dim + 1 :]
    if dim < 0 or target.shape != expected:
        raise RuntimeError(f"an input of shape {input.shape} needs a target of shape {expected}, got {target.shape}")
    return dim


def _reduce(losses: Tensor, reduction: str, count: Tensor | int) -> Tensor:
    if reduction not in ("none", "sum", "mean"):
        raise ValueError(f"reduction must be 'mean', 'sum' or 'none', got {reduction!r}")
    if reduction == "none":
        return losses
    return losses.sum() / count if reduction == "mean" else losses.sum()


def _check_labels(labels: Tensor, classes: int) -> None:
    """Make the plan being traced fail if a label is out of range."""
    if labels.numel():
        highest = labels.amax()
        culprit = highest.where(highest >= classes, labels.amin().minimum(0))._read()
        assert isinstance(culprit, Lazy)
        culprit.trace.check(culprit, f"label {{}} is not one of the {classes} classes")
