"""Optimizers and their schedules. The same update runs in eager mode and inside a graph."""

from flowcore.optim import lr_scheduler
from flowcore.optim.adadelta import Adadelta
from flowcore.optim.adam import Adam, AdamW
from flowcore.optim.optimizer import Optimizer
from flowcore.optim.rmsprop import RMSprop
from flowcore.optim.sgd import SGD

__all__ = ["SGD", "Adadelta", "Adam", "AdamW", "Optimizer", "RMSprop", "lr_scheduler"]
