"""A row of the op table, and inputs that rows share."""

import zlib
from collections.abc import Callable
from typing import NamedTuple

import numpy as np


class Case(NamedTuple):
    function: Callable
    inputs: list
    """For each input a shape, filled with normal floats, or the array itself."""
    smooth: bool = True
    """False where the values sit on a kink or are not finite, which finite differences cannot judge."""

    def arrays(self, dtype=np.float32):
        random = np.random.default_rng(zlib.crc32(repr(self.inputs).encode()))
        drawn = [random.standard_normal(x) if isinstance(x, tuple) else x for x in self.inputs]
        return [np.array(x, dtype if np.asarray(x).dtype.kind == "f" else None) for x in drawn]


def labels(*values):
    return np.array(values)


SPECIAL = np.array([0.0, 1.0, -2.5, 1e-30, 88.0, 100.0, -110.0, np.inf, -np.inf, np.nan])
TIES = np.array([[1.0, 3, 3, 0], [3, 3, 2, 0], [0, 0, 5, 5], [0, 0, 5, 1]])
INTEGERS = np.arange(-9, 12).reshape(3, 7)
