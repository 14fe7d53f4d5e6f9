"""Layers that multiply by a weight: the linear layer and the convolutions."""

import math
from typing import Any

from flowcore.dtypes import Shape
from flowcore.nn import init
from flowcore.nn.layers.arguments import Pair, pair
from flowcore.nn.layers.shapes import PADDING_MODES, pad
from flowcore.nn.module import Module, Parameter
from flowcore.ops import products
from flowcore.tensors.arithmetic import same_floats
from flowcore.tensors.creation import zeros
from flowcore.tensors.fusion import fused
from flowcore.tensors.tensor import Tensor

__all__ = ["Conv2d", "ConvTranspose2d", "Linear", "conv2d", "conv_transpose2d", "linear"]


@fused
def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if weight.ndim != 2 or input.shape[-1:] != weight.shape[1:]:
        raise RuntimeError(
            f"linear: a weight of shape {weight.shape} takes {weight.shape[-1]} features in the last dimension, "
            f"got an input of shape {input.shape}. Flatten the input, or change in_features"
        )
    input, weight = same_floats("linear", input, weight)
    rows = (input if input.ndim > 1 else input.unsqueeze(0)).apply(products.inner, weight)
    return (rows if bias is None else rows + bias.to(rows.dtype)).reshape(*input.shape[:-1], weight.shape[0])


@fused
def conv2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Pair = 1,
    padding: Pair | str = 0,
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
    steps, gaps = pair("stride", stride), pair("dilation", dilation)
    left, right, top, bottom = _margins(padding, weight.shape[2:], steps, gaps)
    images = input if input.ndim == 4 else input.unsqueeze(0)
    if (left, top) != (right, bottom):
        images = pad(images, (0, right - left, 0, bottom - top))
    conv = products.Conv(images.shape, weight.shape, steps, (top, left), gaps, groups)
    if min(conv.output[2:]) < 1:
        raise RuntimeError(f"conv2d: a {weight.shape[2:]} kernel does not fit in images of size {input.shape[-2:]}")
    output = _plus_bias(images.apply(products.conv2d, weight, conv=conv), bias)
    return output if input.ndim == 4 else output.squeeze(0)


@fused
def conv_transpose2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Pair = 1,
    padding: Pair = 0,
    output_padding: Pair = 0,
    groups: int = 1,
    dilation: Pair = 1,
) -> Tensor:
    """What `conv2d` with these settings gives its input as a gradient."""
    if (input.ndim, weight.ndim) != (4, 4) or input.shape[1] != len(weight) or groups < 1 or len(weight) % groups:
        raise RuntimeError(
            f"conv_transpose2d: expected images (N, C, H, W) and a weight (C, O, H, W) with C a multiple of {groups}, "
            f"got {input.shape} and {weight.shape}"
        )
    input, weight = same_floats("conv_transpose2d", input, weight)
    steps, margins, gaps = pair("stride", stride), pair("padding", padding, 0), pair("dilation", dilation)
    extras = pair("output_padding", output_padding, 0)
    spans = [(input.shape[2 + d] - 1) * steps[d] + (weight.shape[2 + d] - 1) * gaps[d] + 1 for d in (0, 1)]
    shape = (len(input), weight.shape[1] * groups, *[spans[d] - 2 * margins[d] + extras[d] for d in (0, 1)])
    conv = products.Conv(shape, weight.shape, steps, margins, gaps, groups)
    if min(shape[2:]) < 1 or conv.output != input.shape:
        raise RuntimeError(
            f"conv_transpose2d: padding {margins} must leave a pixel of {tuple(spans)}, and output_padding {extras} "
            f"must be below the stride {steps}"
        )
    return _plus_bias(input.apply(products.conv2d_input_grad, weight, conv=conv), bias)


def _plus_bias(images: Tensor, bias: Tensor | None) -> Tensor:
    return images if bias is None else images + bias.to(images.dtype).reshape(images.shape[1], 1, 1)


def _margins(padding: Pair | str, kernel_size: Shape, stride: Shape, dilation: Shape) -> Shape:
    """Left, right, top and bottom. To keep the size, an even kernel needs one more after than before."""
    if padding == "same" and stride == (1, 1):
        height, width = (gap * (size - 1) for size, gap in zip(kernel_size, dilation, strict=True))
        return width // 2, width - width // 2, height // 2, height - height // 2
    if isinstance(padding, str) and padding != "valid":
        raise ValueError(f"padding must be numbers, 'valid', or 'same' at stride 1, got {padding!r} at stride {stride}")
    top, left = (0, 0) if isinstance(padding, str) else pair("padding", padding, 0)
    return left, left, top, top


class _Weighted(Module):
    """A weight and perhaps a bias, both uniform in +-1/sqrt(fan_in)."""

    def __init__(self, shape: Shape, outputs: int, bias: bool, **placement: Any) -> None:
        super().__init__()
        self.weight = Parameter(zeros(shape, **placement))
        self.bias = Parameter(zeros(outputs, **placement)) if bias else None

    def reset_parameters(self) -> None:
        bound = max(1, math.prod(self.weight.shape[1:])) ** -0.5
        init.uniform_(self.weight, -bound, bound)
        if self.bias is not None:
            init.uniform_(self.bias, -bound, bound)


class Linear(_Weighted):
    def __init__(
        self, in_features: int, out_features: int, bias: bool = True, device: Any = None, dtype: Any = None
    ) -> None:
        super().__init__((out_features, in_features), out_features, bias, device=device, dtype=dtype)
        self.in_features, self.out_features = in_features, out_features
        self.reset_parameters()

    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias)

    def extra_repr(self) -> str:
        return f"in_features={self.in_features}, out_features={self.out_features}, bias={self.bias is not None}"


class _Convolution(_Weighted):
    transposed = False
    padding: Shape | str

    def __init__(
        self,
        channels: Shape,
        kernel_size: Pair,
        stride: Pair,
        dilation: Pair,
        groups: int,
        bias: bool,
        **placement: Any,
    ) -> None:
        """`channels` are the input's and the output's."""
        if groups < 1 or channels[0] % groups or channels[1] % groups:
            name = type(self).__name__
            raise ValueError(f"{name}: {channels[0]} and {channels[1]} channels do not divide into {groups} groups")
        rows, columns = channels if self.transposed else channels[::-1]
        size = pair("kernel_size", kernel_size)
        super().__init__((rows, columns // groups, *size), channels[1], bias, **placement)
        (self.in_channels, self.out_channels), self.kernel_size, self.groups = channels, size, groups
        self.stride, self.dilation = pair("stride", stride), pair("dilation", dilation)
        self.output_padding: Shape = (0, 0)
        self.padding_mode = "zeros"

    def extra_repr(self) -> str:
        usual: dict[str, Any] = {"padding": (0, 0), "dilation": (1, 1), "output_padding": (0, 0)}
        usual |= {"groups": 1, "bias": True, "padding_mode": "zeros"}
        own = {**vars(self), "bias": self.bias is not None}
        rest = "".join(f", {name}={own[name]}" for name in usual if own[name] != usual[name])
        return f"{self.in_channels}, {self.out_channels}, kernel_size={self.kernel_size}, stride={self.stride}{rest}"


class Conv2d(_Convolution):
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Pair,
        stride: Pair = 1,
        padding: Pair | str = 0,
        dilation: Pair = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: str = "zeros",
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        if padding_mode not in (modes := ("zeros", *PADDING_MODES)):
            raise ValueError(f"Conv2d: padding_mode must be one of {modes}, got {padding_mode!r}")
        super().__init__(
            (in_channels, out_channels), kernel_size, stride, dilation, groups, bias, device=device, dtype=dtype
        )
        self.padding_mode = padding_mode
        self.padding = padding if isinstance(padding, str) else pair("padding", padding, 0)
        _margins(padding, self.kernel_size, self.stride, self.dilation)  # Refuses a bad name before the first call.
        self.reset_parameters()

    def forward(self, input: Tensor) -> Tensor:
        padding = self.padding
        if self.padding_mode != "zeros":
            margins = _margins(padding, self.kernel_size, self.stride, self.dilation)
            input, padding = pad(self.weight._operand(input), margins, self.padding_mode), (0, 0)
        return conv2d(input, self.weight, self.bias, self.stride, padding, self.dilation, self.groups)


class ConvTranspose2d(_Convolution):
    transposed = True
    padding: Shape

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Pair,
        stride: Pair = 1,
        padding: Pair = 0,
        output_padding: Pair = 0,
        groups: int = 1,
        bias: bool = True,
        dilation: Pair = 1,
        *,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__(
            (in_channels, out_channels), kernel_size, stride, dilation, groups, bias, device=device, dtype=dtype
        )
        self.padding, self.output_padding = pair("padding", padding, 0), pair("output_padding", output_padding, 0)
        self.reset_parameters()

    def forward(self, input: Tensor) -> Tensor:
        geometry = self.stride, self.padding, self.output_padding, self.groups, self.dilation
        return conv_transpose2d(input, self.weight, self.bias, *geometry)
