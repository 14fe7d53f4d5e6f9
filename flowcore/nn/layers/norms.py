"""Normalisation. A variance is taken about the mean, in a second pass, so a large mean does not cancel it."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from flowcore import dtypes
from flowcore.dtypes import Shape
from flowcore.nn import init
from flowcore.nn.module import Module, Parameter
from flowcore.tensors.creation import as_tensor, ones, zeros
from flowcore.tensors.fusion import fused
from flowcore.tensors.reductions import Dims, widened
from flowcore.tensors.shapes import sizes
from flowcore.tensors.tensor import Tensor

__all__ = [
    "BatchNorm1d", "BatchNorm2d", "GroupNorm", "LayerNorm", "batch_norm", "group_norm", "layer_norm", "normalize",
]  # fmt: skip


def batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float | Tensor = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """The statistics are calls of their own, so that eager mode's backward plan is given them and not their formula."""
    given = [x for x in (weight, bias, running_mean, running_var) if x is not None]
    input = next((x._operand(input) for x in given if isinstance(x, Tensor)), as_tensor(input))
    _check_shapes("batch_norm", input, input.shape[1:2] if input.ndim > 1 else None, given)
    if (running_mean is None) != (running_var is None) or (running_mean is None and not training):
        raise ValueError("batch_norm: expected both running_mean and running_var, or neither and training=True")
    if not training:
        return _batch_norm(input, running_mean, running_var, weight, bias, float(eps), False)
    count = _per_channel(input)
    if count == 1:
        raise ValueError(
            f"batch_norm: training needs more than one value for each channel, got an input of shape {input.shape}. "
            "Call eval(), or give the loader drop_last=True"
        )
    mean = _batch_mean(input.detach())
    variance = _batch_variance(input.detach(), mean)
    if running_mean is not None and running_var is not None and count:
        share = momentum if isinstance(momentum, Tensor) else float(momentum)
        _track(running_mean, running_var, mean, variance, share, count)
    return _batch_norm(input, mean, variance, weight, bias, float(eps), True)


def _other_dims(input: Tensor) -> Shape:
    return (0, *range(2, input.ndim))


def _per_channel(input: Tensor) -> int:
    return math.prod(input.shape[dim] for dim in _other_dims(input))


def _spread(channels: Tensor, input: Tensor) -> Tensor:
    """One number for each channel, shaped to broadcast with `input`."""
    return channels.reshape(*channels.shape, *[1] * (input.ndim - 2))


@fused
def _batch_mean(input: Tensor) -> Tensor:
    return widened("batch_norm", input).sum(_other_dims(input)) / max(1, _per_channel(input))


@fused
def _batch_variance(input: Tensor, mean: Tensor) -> Tensor:
    return _batch_mean((widened("batch_norm", input) - _spread(mean, input)) ** 2)


@fused
def _track(running_mean: Tensor, running_var: Tensor, mean: Tensor, variance: Tensor, share: Any, count: int) -> None:
    for running, new in [(running_mean, mean), (running_var, variance * (count / (count - 1)))]:
        running.copy_(running.to(new.dtype) * (1 - share) + new * share)


@fused
def _batch_norm(
    input: Tensor, mean: Any, variance: Any, weight: Tensor | None, bias: Tensor | None, eps: float, of_batch: bool
) -> Tensor:
    """`of_batch` says that the statistics are those of `input`, and so move with it.

    All that can be is worked out for each channel, and no two passes over the activations share a subexpression:
    the compiler would store it.
    """
    x, dims = widened("batch_norm", input.detach()), _other_dims(input)
    gain = x.new_ones(mean.shape) if weight is None else weight
    offset = x.new_zeros(mean.shape) if bias is None else bias
    center, inverse = mean.detach().to(x.dtype).clone(), (variance.detach().to(x.dtype) + eps).rsqrt()
    scale = inverse * gain.detach().to(x.dtype)

    def pull_back(wanted: Sequence[bool], g: Tensor, y: Tensor, saved: Tensor, *_: Tensor) -> list[Tensor]:
        g, x = g.to(scale.dtype), saved.to(scale.dtype)
        of_bias, of_weight = g.sum(dims), (g * (_spread(center, x) - x)).sum(dims) * -inverse
        of_input = g * _spread(scale, x)
        if of_batch:
            share = scale / max(1, _per_channel(x))
            slope = share * of_weight * inverse
            of_input = of_input - (x * _spread(slope, x) + _spread(share * of_bias - slope * center, x))
        return [of_input, of_weight, of_bias]

    output = x * _spread(scale, x) + _spread(offset.detach().to(x.dtype) - center * scale, x)
    return output.to(input.dtype)._record("batch_norm", pull_back, [input, gain, offset])


@fused
def layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    shape = sizes([normalized_shape])
    if not shape or input.shape[-len(shape) :] != shape:
        raise RuntimeError(f"layer_norm: expected an input whose shape ends in {shape}, got {input.shape}")
    _check_shapes("layer_norm", input, shape, [weight, bias])
    output = _standardized("layer_norm", input, lambda x: x.mean(range(-len(shape), 0), keepdim=True), eps)
    return _affine(output, weight, bias).to(input.dtype)


@fused
def group_norm(
    input: Tensor, num_groups: int, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5
) -> Tensor:
    _check_shapes("group_norm", input, input.shape[1:2] if input.ndim > 1 else None, [weight, bias])
    _check_groups(num_groups, input.shape[1])
    members = input.shape[1] // num_groups

    def average(x: Tensor) -> Tensor:
        """By way of each channel's, so that the activations keep their shape and layout."""
        channels = x.mean(range(2, x.ndim), keepdim=True) if x.ndim > 2 else x
        return channels.unflatten(1, (num_groups, members)).mean(2).repeat_interleave(members, 1)

    output = _standardized("group_norm", input, average, eps)
    return _affine(output, *[None if x is None else _spread(x, input) for x in (weight, bias)]).to(input.dtype)


@fused
def normalize(input: Tensor, p: float = 2.0, dim: Dims = 1, eps: float = 1e-12) -> Tensor:
    """Divide by the p-norm along `dim`."""
    wide = widened("normalize", input)
    return (wide / wide.norm(p, dim, keepdim=True).clamp(min=float(eps))).to(input.dtype)


def _standardized(name: str, input: Tensor, average: Callable[[Tensor], Tensor], eps: float) -> Tensor:
    """The gradient is stated, since autograd's would store one more value of the input's size."""
    wide = widened(name, input)
    centered = wide.detach() - average(wide.detach())
    inverse = (average(centered * centered) + float(eps)).rsqrt()

    def pull_back(wanted: Sequence[bool], g: Tensor, *_: Tensor) -> list[Tensor]:
        return [(g - average(g) - centered * (average(g * centered) * inverse * inverse)) * inverse]

    return (centered * inverse)._record(name, pull_back, [wide])


def _affine(input: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    scaled = input if weight is None else input * weight
    return scaled if bias is None else scaled + bias


def _check_shapes(name: str, input: Tensor, expected: Shape | None, tensors: Sequence[Tensor | None]) -> None:
    if expected is None:
        raise RuntimeError(f"{name}: expected an input of shape (N, C, ...), got {input.shape}")
    for tensor in tensors:
        if tensor is not None and tuple(tensor.shape) != expected:
            raise RuntimeError(
                f"{name}: an input of shape {input.shape} needs parameters of shape {expected}, got {tensor.shape}. "
                "Make the layer for that many features"
            )


def _check_groups(groups: int, channels: int) -> None:
    if groups < 1 or channels % groups:
        raise ValueError(f"group_norm: {channels} channels do not divide into {groups} groups")


class _Norm(Module):
    """Perhaps a weight of ones, and then perhaps a bias of zeros."""

    def __init__(self, shape: Shape, eps: float, affine: bool, bias: bool, **placement: Any) -> None:
        super().__init__()
        self.eps = eps
        self.weight = Parameter(ones(shape, **placement)) if affine else None
        self.bias = Parameter(zeros(shape, **placement)) if affine and bias else None

    def reset_parameters(self) -> None:
        for parameter, value in [(self.weight, 1), (self.bias, 0)]:
            if parameter is not None:
                init.constant_(parameter, value)


class _BatchNorm(_Norm):
    """With `momentum=None` the running statistics are the plain average over all batches."""

    _layouts: tuple[str, ...]
    _optional_state = ("num_batches_tracked",)  # Older checkpoints, torchvision's among them, lack it.

    running_mean: Tensor | None
    running_var: Tensor | None
    num_batches_tracked: Tensor | None

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        device: Any = None,
        dtype: Any = None,
        *,
        bias: bool = True,
    ) -> None:
        super().__init__((num_features,), eps, affine, bias, device=device, dtype=dtype)
        self.num_features, self.momentum = num_features, momentum
        self.affine, self.track_running_stats = affine, track_running_stats
        buffers = {
            "running_mean": zeros(num_features, device=device, dtype=dtype),
            "running_var": ones(num_features, device=device, dtype=dtype),
            "num_batches_tracked": zeros((), device=device, dtype=dtypes.int64),
        }
        for name, tensor in buffers.items():
            self.register_buffer(name, tensor if track_running_stats else None)

    def reset_running_stats(self) -> None:
        for tensor, value in [(self.running_mean, 0), (self.running_var, 1), (self.num_batches_tracked, 0)]:
            if tensor is not None:
                tensor.fill_(value)

    def reset_parameters(self) -> None:
        self.reset_running_stats()
        super().reset_parameters()

    def forward(self, input: Tensor) -> Tensor:
        if input.ndim not in map(len, self._layouts):
            expected = " or ".join(f"({', '.join(layout)})" for layout in self._layouts)
            raise ValueError(f"{type(self).__name__}: expected an input of shape {expected}, got {input.shape}")
        batches = self.num_batches_tracked if self.training and self.track_running_stats else None
        running = (None, None) if self.training and batches is None else (self.running_mean, self.running_var)
        share = 1 / (batches.double() + 1) if self.momentum is None and batches is not None else self.momentum or 0.0
        of_batch = self.training or self.running_mean is None
        output = batch_norm(input, *running, self.weight, self.bias, of_batch, share, self.eps)
        if batches is not None:
            batches.add_(1)
        return output

    def extra_repr(self) -> str:
        settings = self._settings("eps", "momentum", "affine")
        return f"{self.num_features}, {settings}, bias={self.bias is not None}, {self._settings('track_running_stats')}"


class BatchNorm1d(_BatchNorm):
    _layouts = ("NC", "NCL")


class BatchNorm2d(_BatchNorm):
    _layouts = ("NCHW",)


class LayerNorm(_Norm):
    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        shape = sizes([normalized_shape])
        super().__init__(shape, eps, elementwise_affine, bias, device=device, dtype=dtype)
        self.normalized_shape, self.elementwise_affine = shape, elementwise_affine

    def forward(self, input: Tensor) -> Tensor:
        return layer_norm(input, self.normalized_shape, self.weight, self.bias, self.eps)

    def extra_repr(self) -> str:
        return f"{self.normalized_shape}, {self._settings('eps', 'elementwise_affine')}, bias={self.bias is not None}"


class GroupNorm(_Norm):
    def __init__(
        self,
        num_groups: int,
        num_channels: int,
        eps: float = 1e-5,
        affine: bool = True,
        device: Any = None,
        dtype: Any = None,
        *,
        bias: bool = True,
    ) -> None:
        _check_groups(num_groups, num_channels)
        super().__init__((num_channels,), eps, affine, bias, device=device, dtype=dtype)
        self.num_groups, self.num_channels, self.affine = num_groups, num_channels, affine

    def forward(self, input: Tensor) -> Tensor:
        return group_norm(input, self.num_groups, self.weight, self.bias, self.eps)

    def extra_repr(self) -> str:
        settings = self._settings("eps", "affine")
        return f"{self.num_groups}, {self.num_channels}, {settings}, bias={self.bias is not None}"
