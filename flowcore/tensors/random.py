"""Random tensors. A draw depends only on the seed and on how many draws came before, on any device."""

import random
import secrets
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from flowcore import dtypes
from flowcore.dtypes import DType
from flowcore.runtime import trace
from flowcore.tensors.creation import Where, as_tensor
from flowcore.tensors.shapes import sizes
from flowcore.tensors.tensor import Tensor

_state = (secrets.randbits(64), 0)


def get_rng_state() -> tuple[int, int]:
    """The seed, and the number of draws since it was set."""
    return _state


def set_rng_state(new_state: tuple[int, int]) -> None:
    global _state
    _state = new_state


def manual_seed(seed: int) -> None:
    """Seed flowcore, and the generators that loaders and user code draw from: Python's, NumPy's and torch's."""
    seed = int(seed) % 2**64
    set_rng_state((seed, 0))
    random.seed(seed)
    np.random.seed(seed % 2**32)
    if torch := sys.modules.get("torch"):
        torch.manual_seed(seed)


def rand(*size: Any, dtype: DType | None = None, device: Where = None, requires_grad: bool = False) -> Tensor:
    """Uniform in [0, 1)."""
    return _draw("rand", lambda source: source.random(sizes(size), dtype or dtypes.float32), device).requires_grad_(
        requires_grad
    )


def randn(*size: Any, dtype: DType | None = None, device: Where = None, requires_grad: bool = False) -> Tensor:
    drawn = _draw("randn", lambda source: source.standard_normal(sizes(size), dtype or dtypes.float32), device)
    return drawn.requires_grad_(requires_grad)


def randint(
    low: int, high: Any, size: Sequence[int] | None = None, *, dtype: DType = dtypes.int64, device: Where = None
) -> Tensor:
    """`randint(high, size)` or `randint(low, high, size)`."""
    low, high, size = (0, low, high) if size is None else (low, high, size)
    return _draw("randint", lambda source: source.integers(low, high, size).astype(dtype), device)


def _draw(name: str, draw: Callable[[Any], Any], device: Where) -> Tensor:
    if trace.state.trace is not None:
        raise NotImplementedError(f"{name} in build would repeat on every call: draw outside, and pass it in")
    seed, draws = _state
    set_rng_state((seed, draws + 1))
    return as_tensor(draw(np.random.default_rng([seed, draws])), device=device)
