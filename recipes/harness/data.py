"""The datasets that `--dataset` chooses from."""

import argparse
from typing import Any

from flowvision import datasets
from recipes.harness.ranks import stop_if_any

_FAMILIES: dict[str, dict[str, Any]] = {
    "mnist": {"fashion-mnist": datasets.FashionMNIST, "mnist": datasets.MNIST, "kmnist": datasets.KMNIST},
    "cifar": {"cifar10": datasets.CIFAR10, "cifar100": datasets.CIFAR100},
}
_BY_NAME = {name: kind for family in _FAMILIES.values() for name, kind in family.items()}


def add_dataset_option(parser: argparse.ArgumentParser, family: str) -> None:
    """`family` is "mnist", for grey images of 28x28, or "cifar", for colour images of 32x32."""
    names = list(_FAMILIES[family])
    parser.add_argument(
        "--dataset", choices=names, default=names[0], help="is downloaded if need be (default: %(default)s)"
    )


def load_datasets(name: str, transform: Any = None, remedy: str = "") -> tuple[Any, Any]:
    """The training and the test split. If any rank cannot have them, all exit with the reason, and then `remedy`."""
    reason = None
    try:
        train, test = (_BY_NAME[name](train=split, transform=transform, download=True) for split in (True, False))
    except datasets.DatasetError as error:
        reason = f"{error}\n  - {remedy}" if remedy else str(error)
    stop_if_any(reason)
    return train, test
