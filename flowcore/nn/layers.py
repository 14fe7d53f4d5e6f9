"""Modules around the functions of `nn.functional`, with PyTorch's arguments and initial weights."""

import math
from typing import Any

from flowcore.dtypes import Shape
from flowcore.nn import functional, init
from flowcore.nn.functional import Pair, pair
from flowcore.nn.module import Module, Parameter
from flowcore.tensors.creation import as_tensor, zeros
from flowcore.tensors.tensor import Tensor


class _Weighted(Module):
    """A weight and perhaps a bias, both uniform in +-1/sqrt(fan_in)."""

    def __init__(self, shape: Shape, bias: bool, **placement: Any) -> None:
        super().__init__()
        self.weight = Parameter(zeros(shape, **placement))
        self.bias = Parameter(zeros(shape[0], **placement)) if bias else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        bound = max(1, math.prod(self.weight.shape[1:])) ** -0.5
        for parameter in self.parameters():
            init.uniform_(parameter, -bound, bound)


class Linear(_Weighted):
    def __init__(
        self, in_features: int, out_features: int, bias: bool = True, device: Any = None, dtype: Any = None
    ) -> None:
        super().__init__((out_features, in_features), bias, device=device, dtype=dtype)
        self.in_features, self.out_features = in_features, out_features

    def forward(self, input: Tensor) -> Tensor:
        return functional.linear(input, self.weight, self.bias)

    def extra_repr(self) -> str:
        return f"in_features={self.in_features}, out_features={self.out_features}, bias={self.bias is not None}"


class Conv2d(_Weighted):
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Pair,
        stride: Pair = 1,
        padding: Pair = 0,
        dilation: Pair = 1,
        groups: int = 1,
        bias: bool = True,
        *,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        if groups < 1 or in_channels % groups or out_channels % groups:
            raise ValueError(f"Conv2d: {in_channels} and {out_channels} channels do not divide into {groups} groups")
        size = pair("kernel_size", kernel_size)
        super().__init__((out_channels, in_channels // groups, *size), bias, device=device, dtype=dtype)
        self.in_channels, self.out_channels, self.kernel_size, self.groups = (in_channels, out_channels, size, groups)
        self.stride, self.padding = pair("stride", stride), pair("padding", padding, 0)
        self.dilation = pair("dilation", dilation)

    def forward(self, input: Tensor) -> Tensor:
        return functional.conv2d(input, self.weight, self.bias, self.stride, self.padding, self.dilation, self.groups)

    def extra_repr(self) -> str:
        geometry = f"kernel_size={self.kernel_size}, stride={self.stride}, padding={self.padding}"
        return f"{self.in_channels}, {self.out_channels}, {geometry}"


class MaxPool2d(Module):
    def __init__(self, kernel_size: Pair, stride: Pair | None = None, padding: Pair = 0, dilation: Pair = 1) -> None:
        super().__init__()
        self.kernel_size, self.padding, self.dilation = kernel_size, padding, dilation
        self.stride = kernel_size if stride is None else stride

    def forward(self, input: Tensor) -> Tensor:
        return functional.max_pool2d(input, self.kernel_size, self.stride, self.padding, self.dilation)

    def extra_repr(self) -> str:
        return f"kernel_size={self.kernel_size}, stride={self.stride}, padding={self.padding}"


class ReLU(Module):
    def __init__(self, inplace: bool = False) -> None:
        super().__init__()
        self.inplace = inplace

    def forward(self, input: Tensor) -> Tensor:
        return functional.relu(input, self.inplace)


class Flatten(Module):
    def __init__(self, start_dim: int = 1, end_dim: int = -1) -> None:
        super().__init__()
        self.start_dim, self.end_dim = start_dim, end_dim

    def forward(self, input: Tensor) -> Tensor:
        return as_tensor(input).flatten(self.start_dim, self.end_dim)


class CrossEntropyLoss(Module):
    def __init__(self, *, ignore_index: int = -100, reduction: str = "mean") -> None:
        super().__init__()
        self.ignore_index, self.reduction = ignore_index, reduction

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return functional.cross_entropy(input, target, ignore_index=self.ignore_index, reduction=self.reduction)


class MSELoss(Module):
    def __init__(self, *, reduction: str = "mean") -> None:
        super().__init__()
        self.reduction = reduction

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return functional.mse_loss(input, target, reduction=self.reduction)
