"""A compact tensor and autograd engine with PyTorch's names, whose `nn.Graph` compiles a whole training step."""

from flowcore import cuda, nn, optim, utils
from flowcore.backends.host import get_num_threads, set_num_threads
from flowcore.checkpoints import load, save
from flowcore.cuda import default_device
from flowcore.devices import Device as device
from flowcore.dtypes import bool_ as bool
from flowcore.dtypes import float32, float64, int8, int16, int32, int64, uint8
from flowcore.functions import (
    abs,
    add,
    all,
    amax,
    amin,
    any,
    argmax,
    div,
    eq,
    exp,
    flatten,
    isnan,
    log,
    matmul,
    max,
    maximum,
    mean,
    minimum,
    mul,
    neg,
    permute,
    pow,
    relu,
    reshape,
    sqrt,
    squeeze,
    sub,
    sum,
    transpose,
    unsqueeze,
    where,
)
from flowcore.tensors.autograd import enable_grad, is_grad_enabled, no_grad
from flowcore.tensors.creation import arange, as_tensor, from_numpy, full, ones, ones_like, tensor, zeros, zeros_like
from flowcore.tensors.random import get_rng_state, manual_seed, rand, randint, randn, set_rng_state
from flowcore.tensors.tensor import Tensor

float, double, long = float32, float64, int64

__all__ = [
    "Tensor", "abs", "add", "all", "amax", "amin", "any", "arange", "argmax", "as_tensor", "bool", "cuda",
    "default_device", "device", "div", "double", "enable_grad", "eq", "exp", "flatten", "float", "float32", "float64",
    "from_numpy", "full", "get_num_threads", "get_rng_state", "int8", "int16", "int32", "int64", "is_grad_enabled",
    "isnan", "load", "log", "long", "manual_seed", "matmul", "max", "maximum", "mean", "minimum", "mul", "neg", "nn",
    "no_grad", "ones", "ones_like", "optim", "permute", "pow", "rand", "randint", "randn", "relu", "reshape",
    "save", "set_num_threads", "set_rng_state", "sqrt", "squeeze", "sub", "sum", "tensor", "transpose", "uint8",
    "unsqueeze", "utils", "where", "zeros", "zeros_like",
]  # fmt: skip
