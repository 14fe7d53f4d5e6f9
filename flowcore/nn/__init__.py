"""Modules, layers, losses, and the graph that compiles them."""

from flowcore.nn import functional, init, utils
from flowcore.nn.containers import ModuleDict, ModuleList, ParameterDict, ParameterList, Sequential
from flowcore.nn.graph import Graph
from flowcore.nn.layers.activations import (
    ELU,
    GELU,
    Hardsigmoid,
    Hardswish,
    LeakyReLU,
    LogSoftmax,
    ReLU,
    ReLU6,
    Sigmoid,
    SiLU,
    Softmax,
    Softplus,
    Tanh,
)
from flowcore.nn.layers.dropout import Dropout, Dropout2d
from flowcore.nn.layers.losses import (
    BCELoss,
    BCEWithLogitsLoss,
    CrossEntropyLoss,
    KLDivLoss,
    L1Loss,
    MSELoss,
    NLLLoss,
    SmoothL1Loss,
)
from flowcore.nn.layers.norms import BatchNorm1d, BatchNorm2d, GroupNorm, LayerNorm
from flowcore.nn.layers.pooling import AdaptiveAvgPool2d, AdaptiveMaxPool2d, AvgPool2d, MaxPool2d
from flowcore.nn.layers.products import Conv2d, Linear
from flowcore.nn.layers.shapes import Flatten, Identity, ReflectionPad2d, Unflatten, ZeroPad2d
from flowcore.nn.module import Module, Parameter

__all__ = [
    "ELU", "GELU", "AdaptiveAvgPool2d", "AdaptiveMaxPool2d", "AvgPool2d", "BCELoss", "BCEWithLogitsLoss", "BatchNorm1d",
    "BatchNorm2d", "Conv2d", "CrossEntropyLoss", "Dropout", "Dropout2d", "Flatten", "Graph", "GroupNorm", "Hardsigmoid",
    "Hardswish", "Identity", "KLDivLoss", "L1Loss", "LayerNorm", "LeakyReLU", "Linear", "LogSoftmax", "MSELoss",
    "MaxPool2d", "Module", "ModuleDict", "ModuleList", "NLLLoss", "Parameter", "ParameterDict", "ParameterList", "ReLU",
    "ReLU6", "ReflectionPad2d", "Sequential", "SiLU", "Sigmoid", "SmoothL1Loss", "Softmax", "Softplus", "Tanh",
    "Unflatten", "ZeroPad2d", "functional", "init", "utils",
]  # fmt: skip
