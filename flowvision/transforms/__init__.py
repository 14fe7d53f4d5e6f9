"""Transforms with torchvision's names. Each is written once, for a batch; one image is a batch of one.

A module lists its transforms in its own `__all__`, so a new one needs no line here.
"""

# ruff: noqa: F403
from flowvision.transforms import functional as functional
from flowvision.transforms.arguments import InterpolationMode as InterpolationMode
from flowvision.transforms.base import takes_batches as takes_batches
from flowvision.transforms.blur import *
from flowvision.transforms.colour import *
from flowvision.transforms.containers import *
from flowvision.transforms.crops import *
from flowvision.transforms.each import apply_to_each as apply_to_each
from flowvision.transforms.erasing import *
from flowvision.transforms.mixing import *
from flowvision.transforms.pixels import *
from flowvision.transforms.policies import *
from flowvision.transforms.resizing import *
from flowvision.transforms.warps import *
