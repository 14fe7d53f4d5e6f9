"""Layers and losses as functions. Each is written beside its module, in `layers/`."""

from typing import TYPE_CHECKING

from flowcore.nn.layers import _FUNCTIONS

if TYPE_CHECKING:  # Type checkers and editors cannot tell the functions from the modules, and see both.
    from flowcore.nn.layers import *  # noqa: F403
else:
    globals().update(_FUNCTIONS)
    __all__ = list(_FUNCTIONS)
