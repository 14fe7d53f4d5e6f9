"""Nothing tells `lambda x: x.view(-1)`, written for torch's ToTensor, from code for an array, except to try it.

A failed try is taken back: the next gets the same pixels and the same random numbers, or `if random() < p` would
hold with a chance of p * p. What cannot be taken back happens once, as the outcome is remembered.
"""

import contextlib
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from flowdata import draws
from flowdata.arrays import tensor_libraries, wrapper_of
from flowdata.seeding import Generators, held_generators


class _Known:
    def __init__(self, step: Callable[[Any], Any]) -> None:
        self.generators = Generators(held_generators({"step": step}))
        self.library: Any = None
        """Whose tensors the step needs."""


_known: dict[int, _Known] = {}  # By identity: a dataclass has no hash.


def call_users(step: Callable[[Any], Any], value: Any) -> Any:
    """Return `step(value)`. A step that cannot take a float array gets a tensor."""
    if not (isinstance(value, np.ndarray) and value.dtype.kind == "f" and (libraries := tensor_libraries())):
        return step(value)
    known, spare = _known.get(id(step)) or _meet(step), value.copy()
    if known.library:
        return step(wrapper_of(known.library)(spare))
    rewind_generators, rewind_draws = known.generators.bookmark(), draws.bookmark()
    try:
        return step(value)
    except (AttributeError, TypeError, ValueError) as error:  # NumPy answers `x.transpose(1, 2)` with the last.
        for library in libraries:
            rewind_generators()
            rewind_draws()
            try:
                result = step(wrapper_of(library)(spare.copy()))
            except Exception as other:
                error.add_note(f"With a {library.__name__} tensor in place of the NumPy array, it raised {other!r}")
            else:
                known.library = library
                return result
        raise


def _meet(step: Callable[[Any], Any]) -> _Known:
    known = _Known(step)
    with contextlib.suppress(TypeError):  # Some objects allow no weak reference, and then their id may be reused.
        weakref.finalize(step, _known.pop, id(step), None)
        _known[id(step)] = known
    return known
