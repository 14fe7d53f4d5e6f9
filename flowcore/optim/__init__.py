"""Optimizers. The same update runs in eager mode and inside a graph."""

from flowcore.optim.optimizer import Optimizer
from flowcore.optim.sgd import SGD

__all__ = ["SGD", "Optimizer"]
