"""A generator is a seed and a count of draws. Each draw gets a key, and hashes it with its elements' places.

So the numbers do not depend on the device, the layout, the thread count, or on whether a graph draws them.
"""

import hashlib
import secrets
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

_KEY_STEP = 0x9E3779B97F4A7C15
"""2**64 over the golden ratio: both halves of a key change from one draw to the next."""


class Generator:
    def __init__(self, device: Any = None) -> None:
        """One generator serves every device."""
        self.manual_seed(secrets.randbits(64))

    def manual_seed(self, seed: int) -> Self:
        return self.set_state((int(seed) % 2**64, 0))

    def initial_seed(self) -> int:
        return self._seed

    def get_state(self) -> tuple[int, int]:
        """The seed, and the number of draws since it was set."""
        return self._seed, self._draws

    def set_state(self, new_state: tuple[int, int]) -> Self:
        self._seed, self._draws = map(int, new_state)
        return self

    def keys(self, count: int) -> NDArray[np.int64]:
        """Make `count` draws, and return the first one's key. That of the n-th after it is `key_offset(n)` more."""
        first, self._draws = self._draws, self._draws + count
        start = int.from_bytes(hashlib.blake2s(self._seed.to_bytes(8), digest_size=8).digest())
        return np.array(wrapped(start + key_offset(first)), np.int64)


def key_offset(draws: int) -> int:
    return wrapped(draws * _KEY_STEP)


def wrapped(number: int) -> int:
    """As int64 arithmetic leaves it."""
    return (number + 2**63) % 2**64 - 2**63


default = Generator()
