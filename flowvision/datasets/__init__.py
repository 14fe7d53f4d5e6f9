"""Image datasets that keep their files where torchvision does."""

from flowvision.datasets.files import DatasetError
from flowvision.datasets.mnist import FashionMNIST, FashionMNISTSample

__all__ = ["DatasetError", "FashionMNIST", "FashionMNISTSample"]
