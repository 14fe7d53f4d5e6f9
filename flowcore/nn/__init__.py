"""Modules, layers, losses, and the graph that compiles them."""

from typing import TYPE_CHECKING

from flowcore.nn import functional, init, utils
from flowcore.nn.containers import ModuleDict, ModuleList, ParameterDict, ParameterList, Sequential
from flowcore.nn.graph import Graph
from flowcore.nn.layers import _MODULES
from flowcore.nn.module import Module, Parameter

__all__ = [
    "Graph", "Module", "ModuleDict", "ModuleList", "Parameter", "ParameterDict", "ParameterList", "Sequential",
    "functional", "init", "utils",
]  # fmt: skip

if TYPE_CHECKING:
    from flowcore.nn.layers import *  # noqa: F403
else:
    globals().update(_MODULES)
    __all__ += _MODULES
