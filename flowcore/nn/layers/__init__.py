"""One file for each kind of layer. Its `__all__` puts its classes in `nn`, and its functions in `nn.functional`.

A module reads its attributes in its own methods, by name: that is how a graph knows to watch them.
"""

# ruff: noqa: F403
from flowcore.nn.layers.activations import *
from flowcore.nn.layers.dropouts import *
from flowcore.nn.layers.embeddings import *
from flowcore.nn.layers.losses import *
from flowcore.nn.layers.norms import *
from flowcore.nn.layers.pooling import *
from flowcore.nn.layers.products import *
from flowcore.nn.layers.resampling import *
from flowcore.nn.layers.shapes import *

_EXPORTS = {name: value for name, value in globals().items() if callable(value)}
_MODULES = {name: value for name, value in _EXPORTS.items() if isinstance(value, type)}
_FUNCTIONS = {name: value for name, value in _EXPORTS.items() if name not in _MODULES}
