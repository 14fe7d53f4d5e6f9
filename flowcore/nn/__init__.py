"""Modules, layers, losses, and the graph that compiles them."""

from flowcore.nn import functional, init
from flowcore.nn.containers import ModuleDict, ModuleList, ParameterDict, ParameterList, Sequential
from flowcore.nn.graph import Graph
from flowcore.nn.layers import Conv2d, CrossEntropyLoss, Flatten, Linear, MaxPool2d, MSELoss, ReLU
from flowcore.nn.module import Module, Parameter

__all__ = [
    "Conv2d",
    "CrossEntropyLoss",
    "Flatten",
    "Graph",
    "Linear",
    "MSELoss",
    "MaxPool2d",
    "Module",
    "ModuleDict",
    "ModuleList",
    "Parameter",
    "ParameterDict",
    "ParameterList",
    "ReLU",
    "Sequential",
    "functional",
    "init",
]
