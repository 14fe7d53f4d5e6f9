"""Image datasets that keep their files where torchvision does."""

from flowvision.datasets.decode import default_loader
from flowvision.datasets.files import DatasetError
from flowvision.datasets.folder import DatasetFolder, ImageFolder
from flowvision.datasets.mnist import FashionMNIST, FashionMNISTSample

__all__ = ["DatasetError", "DatasetFolder", "FashionMNIST", "FashionMNISTSample", "ImageFolder", "default_loader"]
