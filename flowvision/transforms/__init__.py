"""Transforms with torchvision's names. Each is written once, for a batch; one image is a batch of one."""

from flowvision.transforms.base import Compose
from flowvision.transforms.pixels import Normalize, ToTensor

__all__ = ["Compose", "Normalize", "ToTensor"]
