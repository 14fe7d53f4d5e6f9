"""Random tensors. They are ordinary ops on a key, so a graph draws what eager mode would."""

import math
import random
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from flowcore import dtypes
from flowcore.devices import CPU, Device
from flowcore.dtypes import DType, Shape
from flowcore.ops import pointwise
from flowcore.runtime import trace
from flowcore.runtime.array import HostArray
from flowcore.runtime.generator import Generator, default, key_offset
from flowcore.tensors.creation import Where, as_tensor, checked_shape, like
from flowcore.tensors.shapes import sizes
from flowcore.tensors.tensor import Tensor

get_rng_state, initial_seed = default.get_state, default.initial_seed

_FRACTION_BITS = {"float16": 11, "bfloat16": 8, "float32": 24}
_OTHER_KEY = 0x5851F42D4C957F2D


def set_rng_state(new_state: tuple[int, int]) -> None:
    default.set_state(new_state)


def manual_seed(seed: int) -> Generator:
    """Seed flowcore, and the generators that loaders and user code draw from: Python's, NumPy's and torch's."""
    seed = default.manual_seed(seed).initial_seed()
    random.seed(seed)
    np.random.seed(seed % 2**32)
    if torch := sys.modules.get("torch"):
        torch.manual_seed(seed)
    return default


def next_key(generator: Generator | None = None) -> Tensor:
    """Make one draw, and return its key."""
    if trace.state.trace is None:
        return Tensor(HostArray((generator or default).keys(1)))
    if generator not in (None, default):
        raise RuntimeError("a graph draws only from the global generator: leave out generator=, and use manual_seed")
    first, earlier = trace.state.trace.draw()
    return Tensor(first) + key_offset(earlier)


def uniform_from(key: Tensor, shape: Shape, device: Device, dtype: DType = dtypes.float32) -> Tensor:
    """Uniform in [0, 1), and a pure function of `key`."""

    def bits(key: Tensor, count: int) -> Tensor:
        return key._places(shape, device).int().apply(pointwise.scramble, key) & ((1 << count) - 1)

    if dtype == dtypes.float64:
        return (bits(key, 26).double() * 2**27 + bits(~key, 27)) * 2.0**-53
    if not dtypes.is_float(dtype):
        raise TypeError(f"expected a floating-point dtype, got {dtype}: use randint for integers")
    count = _FRACTION_BITS[dtype.name]
    return (bits(key, count).float() * 2.0**-count).to(dtype)


def rand(
    *listed: Any,
    size: Any = None,
    generator: Generator | None = None,
    dtype: DType | None = None,
    device: Where = None,
    requires_grad: bool = False,
) -> Tensor:
    """Uniform in [0, 1)."""
    shape, dtype = checked_shape(sizes(listed, size)), dtypes.checked(dtype or dtypes.float32)
    return uniform_from(next_key(generator), shape, Device(device or CPU), dtype).requires_grad_(requires_grad)


def randn(
    *listed: Any,
    size: Any = None,
    generator: Generator | None = None,
    dtype: DType | None = None,
    device: Where = None,
    requires_grad: bool = False,
) -> Tensor:
    """By the Box-Muller transform."""
    key, dtype = next_key(generator), dtypes.checked(dtype or dtypes.float32)
    where = checked_shape(sizes(listed, size)), Device(device or CPU), dtypes.widened(dtype)
    radius = ((1 - uniform_from(key, *where)).log() * -2).sqrt()
    normal = radius * (uniform_from(key ^ _OTHER_KEY, *where) * math.tau).cos()
    return normal.to(dtype).requires_grad_(requires_grad)


def randint(
    low: int, high: Any = None, size: Sequence[int] | None = None, *, dtype: DType = dtypes.int64, **options: Any
) -> Tensor:
    """`randint(high, size)` or `randint(low, high, size)`."""
    if size is None:
        high, size = None, high
    low, high = (0, low) if high is None else (low, high)
    if not 0 < high - low <= 2**63:
        raise ValueError(f"randint: expected low < high, at most 2**63 apart, got {low} and {high}")
    return ((rand(size, dtype=dtypes.float64, **options) * float(high - low)).long() + int(low)).to(dtype)


def randperm(n: int, *, dtype: DType = dtypes.int64, **options: Any) -> Tensor:
    return rand(n, dtype=dtypes.float64, **options).argsort().to(dtype)


def normal(mean: Any = 0.0, std: Any = 1.0, size: Sequence[int] | None = None, **options: Any) -> Tensor:
    """`mean` and `std` are numbers, with `size`, or at least one is a tensor."""
    requires_grad = options.pop("requires_grad", False)
    draw = randn_like(as_tensor(mean) + std, **options) if size is None else randn(size, **options)
    return draw.mul(std).add(mean).detach().requires_grad_(requires_grad)


def bernoulli(input: Tensor, *, generator: Generator | None = None) -> Tensor:
    """1 with the probability `input`, else 0."""
    return (rand(input.shape, generator=generator, device=input.device) < input).to(input.dtype)


rand_like, randn_like = like(rand), like(randn)
