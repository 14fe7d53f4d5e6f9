"""Activations. In eager mode each is one kernel, and so are the ReLUs in place."""

import math
from collections.abc import Callable

from flowcore.dtypes import DType
from flowcore.nn.layers.arguments import overwrites
from flowcore.nn.module import Module
from flowcore.runtime import trace
from flowcore.tensors import arithmetic, autograd
from flowcore.tensors.creation import as_tensor
from flowcore.tensors.fusion import fused
from flowcore.tensors.reductions import widened
from flowcore.tensors.tensor import Tensor

__all__ = [
    "ELU", "GELU", "Hardsigmoid", "Hardswish", "LeakyReLU", "LogSoftmax", "ReLU", "ReLU6", "SiLU", "Sigmoid", "Softmax",
    "Softplus", "Tanh", "elu", "gelu", "hardsigmoid", "hardswish", "hardtanh", "leaky_relu", "log_softmax",
    "logsigmoid", "relu", "relu6", "sigmoid", "silu", "softmax", "softplus", "tanh",
]  # fmt: skip

Formula = Callable[..., Tensor]


def relu(input: Tensor, inplace: bool = False) -> Tensor:
    return _activate(_relu, input, inplace, slope_in_output=True)


def leaky_relu(input: Tensor, negative_slope: float = 0.01, inplace: bool = False) -> Tensor:
    return _activate(_leaky_relu, input, inplace, float(negative_slope), slope_in_output=negative_slope >= 0)


def hardtanh(input: Tensor, min_val: float = -1.0, max_val: float = 1.0, inplace: bool = False) -> Tensor:
    if min_val > max_val:
        raise ValueError(f"hardtanh: min_val {min_val} is above max_val {max_val}")
    return _activate(_hardtanh, input, inplace, float(min_val), float(max_val), slope_in_output=True)


def relu6(input: Tensor, inplace: bool = False) -> Tensor:
    return hardtanh(input, 0, 6, inplace)


def elu(input: Tensor, alpha: float = 1.0, inplace: bool = False) -> Tensor:
    return _activate(_elu, input, inplace, float(alpha))


def silu(input: Tensor, inplace: bool = False) -> Tensor:
    return _activate(_silu, input, inplace)


def hardsigmoid(input: Tensor, inplace: bool = False) -> Tensor:
    return _activate(_hardsigmoid, input, inplace)


def hardswish(input: Tensor, inplace: bool = False) -> Tensor:
    return _activate(_hardswish, input, inplace)


@fused
def _relu(input: Tensor) -> Tensor:
    return input.relu()


@fused
def _leaky_relu(input: Tensor, slope: float) -> Tensor:
    return input.where(input > 0, input * slope)


@fused
def _hardtanh(input: Tensor, low: float, high: float) -> Tensor:
    return input.clamp(low, high).to(input.dtype)


@fused
def _elu(input: Tensor, alpha: float) -> Tensor:
    x = widened("elu", input)
    return x.where(x > 0, alpha * (x.masked_fill(x > 0, 0).exp() - 1)).to(input.dtype)


@fused
def _silu(input: Tensor) -> Tensor:
    x = widened("silu", input)
    return (x * x.sigmoid()).to(input.dtype)


@fused
def _hardsigmoid(input: Tensor) -> Tensor:
    return (_hardtanh(widened("hardsigmoid", input) + 3, 0, 6) / 6).to(input.dtype)


@fused
def _hardswish(input: Tensor) -> Tensor:
    x = widened("hardswish", input)
    return (x * _hardsigmoid(x)).to(input.dtype)


@fused
def gelu(input: Tensor, approximate: str = "none") -> Tensor:
    if approximate not in ("none", "tanh"):
        raise ValueError(f"gelu: approximate must be 'none' or 'tanh', got {approximate!r}")
    x = widened("gelu", input)
    step = (math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)).tanh() if approximate == "tanh" else (x * 0.5**0.5).erf()
    return ((1 + step) * (0.5 * x)).to(input.dtype)  # In this order the compiler repeats `step`, and does not store it.


@fused
def sigmoid(input: Tensor) -> Tensor:
    return input.sigmoid()


@fused
def tanh(input: Tensor) -> Tensor:
    return input.tanh()


@fused
def logsigmoid(input: Tensor) -> Tensor:
    x = widened("logsigmoid", input)
    return (x.minimum(0) - (-x.abs()).exp().log1p()).to(input.dtype)


@fused
def softplus(input: Tensor, beta: float = 1.0, threshold: float = 20.0) -> Tensor:
    scaled = widened("softplus", input) * float(beta)
    return input.where(scaled > float(threshold), (logsigmoid(-scaled) / -float(beta)).to(input.dtype))


@fused
def softmax(input: Tensor, dim: int | None = None, *, dtype: DType | None = None) -> Tensor:
    return input.to(dtype=dtype).softmax(_only_choice("softmax", input, dim))


@fused
def log_softmax(input: Tensor, dim: int | None = None, *, dtype: DType | None = None) -> Tensor:
    return input.to(dtype=dtype).log_softmax(_only_choice("log_softmax", input, dim))


def _only_choice(name: str, input: Tensor, dim: int | None) -> int:
    if dim is None and input.ndim > 2:
        raise ValueError(f"{name}: say which dimension of {input.shape} holds the classes, as in dim=1")
    return -1 if dim is None else dim


def _activate(formula: Formula, input: Tensor, inplace: bool, *options: float, slope_in_output: bool = False) -> Tensor:
    """`slope_in_output` says that the formula has the same slope at its result as at its input."""
    if not inplace:
        return formula(input, *options)
    input = as_tensor(input)
    recorded = autograd.mode.recording and input.requires_grad
    is_plain = trace.state.trace is None and input._viewed_at is None
    if not is_plain or (recorded and not (slope_in_output and input.grad_fn)):
        return arithmetic.in_place(formula)(input, *options)
    # Nothing needs the old elements, so one kernel replaces them and no copy is made.
    _overwrite(formula, input, options)
    input._read().storage.recorded_writes += recorded
    name = formula.__name__.lstrip("_")
    return input._record(name, lambda wanted, g, y, x: [_pull_back_at(formula, y, g, options)], [input])


@fused
def _overwrite(formula: Formula, input: Tensor, options: tuple[float, ...]) -> None:
    input.copy_(formula(input, *options))


@fused
def _pull_back_at(formula: Formula, point: Tensor, cotangent: Tensor, options: tuple[float, ...]) -> Tensor:
    return autograd.gradients(formula(point.requires_grad_(), *options), cotangent)[point]


class _InPlace(Module):
    def __init__(self, inplace: bool = False) -> None:
        super().__init__()
        self.inplace = inplace

    def extra_repr(self) -> str:
        return self._with_inplace()

    def _with_inplace(self, *names: str) -> str:
        return self._settings(*names, *["inplace"] * self.inplace)


class ReLU(_InPlace):
    def forward(self, input: Tensor) -> Tensor:
        return relu(input, overwrites(self.inplace, input))


class ReLU6(_InPlace):
    def forward(self, input: Tensor) -> Tensor:
        return relu6(input, overwrites(self.inplace, input))


class SiLU(_InPlace):
    def forward(self, input: Tensor) -> Tensor:
        return silu(input, overwrites(self.inplace, input))


class Hardsigmoid(_InPlace):
    def forward(self, input: Tensor) -> Tensor:
        return hardsigmoid(input, overwrites(self.inplace, input))


class Hardswish(_InPlace):
    def forward(self, input: Tensor) -> Tensor:
        return hardswish(input, overwrites(self.inplace, input))


class LeakyReLU(_InPlace):
    def __init__(self, negative_slope: float = 0.01, inplace: bool = False) -> None:
        super().__init__(inplace)
        self.negative_slope = negative_slope

    def forward(self, input: Tensor) -> Tensor:
        return leaky_relu(input, self.negative_slope, overwrites(self.inplace, input))

    def extra_repr(self) -> str:
        return self._with_inplace("negative_slope")


class ELU(_InPlace):
    def __init__(self, alpha: float = 1.0, inplace: bool = False) -> None:
        super().__init__(inplace)
        self.alpha = alpha

    def forward(self, input: Tensor) -> Tensor:
        return elu(input, self.alpha, overwrites(self.inplace, input))

    def extra_repr(self) -> str:
        return self._with_inplace("alpha")


class GELU(Module):
    def __init__(self, approximate: str = "none") -> None:
        super().__init__()
        self.approximate = approximate

    def forward(self, input: Tensor) -> Tensor:
        return gelu(input, self.approximate)

    def extra_repr(self) -> str:
        return f"approximate={self.approximate!r}"


class Sigmoid(Module):
    def forward(self, input: Tensor) -> Tensor:
        return sigmoid(input)


class Tanh(Module):
    def forward(self, input: Tensor) -> Tensor:
        return tanh(input)


class Softplus(Module):
    def __init__(self, beta: float = 1.0, threshold: float = 20.0) -> None:
        super().__init__()
        self.beta, self.threshold = beta, threshold

    def forward(self, input: Tensor) -> Tensor:
        return softplus(input, self.beta, self.threshold)

    def extra_repr(self) -> str:
        return self._settings("beta", "threshold")


class _AlongDimension(Module):
    def __init__(self, dim: int | None = None) -> None:
        super().__init__()
        self.dim = dim

    def extra_repr(self) -> str:
        return self._settings("dim")


class Softmax(_AlongDimension):
    def forward(self, input: Tensor) -> Tensor:
        return softmax(input, self.dim)


class LogSoftmax(_AlongDimension):
    def forward(self, input: Tensor) -> Tensor:
        return log_softmax(input, self.dim)
