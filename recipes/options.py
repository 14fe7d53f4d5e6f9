"""The command-line options that every recipe has."""

import argparse
import math
from collections.abc import Callable

import flowcore as flow


def parser(name: str, description: str | None) -> argparse.ArgumentParser:
    """Options left out are None, for the recipe to fill in."""
    options = argparse.ArgumentParser(f"python -m recipes.{name}", description=description)
    options.add_argument("--device", help="cpu, cuda or cuda:N (default: CUDA where it works)", type=_device)
    options.add_argument("--seed", help="decides the first weights and the batches (default: 0)", type=int, default=0)
    options.add_argument("--epochs", help="passes over the training images", type=_positive(int))
    options.add_argument("--batch-size", help="images in each step", type=_positive(int))
    options.add_argument("--lr", help="the learning rate", type=_positive(float))
    return options


def _device(name: str) -> flow.device:
    try:
        return flow.zeros(1, device=name).device
    except (ValueError, RuntimeError) as error:
        raise argparse.ArgumentTypeError(str(error)) from error


def _positive(kind: type[float]) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not 0 < kind(text) < math.inf:
            raise argparse.ArgumentTypeError(f"expected a number above 0, got {text}")
        return kind(text)

    number.__name__ = kind.__name__  # argparse names it in "invalid int value".
    return number
