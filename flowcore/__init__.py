"""A compact tensor and autograd engine with PyTorch's names, whose `nn.Graph` compiles a whole training step."""

from typing import Any

from flowcore import accelerator, autograd, cuda, distributed, dtypes, functions, nn, optim, utils
from flowcore.backends.host import get_num_threads, set_num_threads
from flowcore.checkpoints import load, save
from flowcore.cuda import default_device
from flowcore.devices import Device as device
from flowcore.dtypes import bool_ as bool
from flowcore.dtypes import float16, float32, float64, int8, int16, int32, int64, uint8
from flowcore.functions import cat, is_tensor, pow, stack, where
from flowcore.nn.graph import amp
from flowcore.runtime.generator import Generator
from flowcore.tensors.autograd import enable_grad, inference_mode, is_grad_enabled, no_grad, set_grad_enabled
from flowcore.tensors.creation import (
    TensorTuple,
    TensorType,
    arange,
    as_tensor,
    empty,
    empty_like,
    eye,
    from_dlpack,
    from_numpy,
    full,
    full_like,
    linspace,
    ones,
    ones_like,
    tensor,
    zeros,
    zeros_like,
)
from flowcore.tensors.random import (
    bernoulli,
    get_rng_state,
    initial_seed,
    manual_seed,
    normal,
    rand,
    rand_like,
    randint,
    randn,
    randn_like,
    randperm,
    set_rng_state,
)
from flowcore.tensors.tensor import Tensor

__version__ = "0.1.0"

half, float, double, int, long = float16, float32, float64, int32, int64
FloatTensor, DoubleTensor, LongTensor, BoolTensor = map(TensorType, (float32, float64, int64, bool))
# For `memory_format=`, which has no effect: the compiler chooses layouts.
channels_last, contiguous_format, preserve_format = "channels_last", "contiguous_format", "preserve_format"
Size, concat = tuple, cat
globals().update(functions.OF_METHODS)

__all__ = [
    "BoolTensor",
    "DoubleTensor",
    "FloatTensor",
    "Generator",
    "LongTensor",
    "Size",
    "Tensor",
    "TensorTuple",
    "accelerator",
    "amp",
    "arange",
    "as_tensor",
    "autograd",
    "bernoulli",
    "bool",
    "cat",
    "channels_last",
    "concat",
    "contiguous_format",
    "cuda",
    "default_device",
    "device",
    "distributed",
    "double",
    "empty",
    "empty_like",
    "enable_grad",
    "eye",
    "float",
    "float16",
    "float32",
    "float64",
    "from_dlpack",
    "from_numpy",
    "full",
    "full_like",
    "get_num_threads",
    "get_rng_state",
    "half",
    "inference_mode",
    "initial_seed",
    "int",
    "int8",
    "int16",
    "int32",
    "int64",
    "is_grad_enabled",
    "is_tensor",
    "linspace",
    "load",
    "long",
    "manual_seed",
    "nn",
    "no_grad",
    "normal",
    "ones",
    "ones_like",
    "optim",
    "pow",
    "preserve_format",
    "rand",
    "rand_like",
    "randint",
    "randn",
    "randn_like",
    "randperm",
    "save",
    "set_grad_enabled",
    "set_num_threads",
    "set_rng_state",
    "stack",
    "tensor",
    "uint8",
    "utils",
    "where",
    "zeros",
    "zeros_like",
]  # fmt: skip
__all__ += functions.OF_METHODS


def __getattr__(name: str) -> Any:
    if name != "bfloat16":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return dtypes.bfloat16
