"""Image datasets that keep their files where torchvision does."""

from flowvision.datasets.cifar import CIFAR10, CIFAR100
from flowvision.datasets.decode import default_loader
from flowvision.datasets.files import DatasetError
from flowvision.datasets.folder import DatasetFolder, ImageFolder
from flowvision.datasets.mnist import KMNIST, MNIST, FashionMNIST, FashionMNISTSample

__all__ = [
    "CIFAR10",
    "CIFAR100",
    "KMNIST",
    "MNIST",
    "DatasetError",
    "DatasetFolder",
    "FashionMNIST",
    "FashionMNISTSample",
    "ImageFolder",
    "default_loader",
]
