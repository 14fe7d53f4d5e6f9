"""The networks that the benchmarks run. Each is a function of a library's `nn`, so every contender has the same one."""

import importlib
import random
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

Network = Callable[[Any], Any]


class Workload(NamedTuple):
    network: Network
    shape: tuple[int, ...]
    """Of a batch of images."""


def lenet(nn: Any, channels: int = 1, side: int = 4) -> Any:
    return nn.Sequential(
        *[nn.Conv2d(channels, 6, 5), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(6, 16, 5), nn.ReLU(), nn.MaxPool2d(2)],
        *[nn.Flatten(), nn.Linear(16 * side * side, 120), nn.ReLU(), nn.Linear(120, 84), nn.ReLU(), nn.Linear(84, 10)],
    )


def mlp(nn: Any) -> Any:
    return nn.Sequential(nn.Flatten(), nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 10))


def resnet9(nn: Any) -> Any:
    class Residual(nn.Sequential):
        def forward(self, x: Any) -> Any:
            return x + super().forward(x)

    def unit(inputs: int, outputs: int) -> list[Any]:
        return [nn.Conv2d(inputs, outputs, 3, padding=1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU(inplace=True)]

    return nn.Sequential(
        *[*unit(3, 64), *unit(64, 128), nn.MaxPool2d(2), Residual(*unit(128, 128), *unit(128, 128))],
        *[*unit(128, 256), nn.MaxPool2d(2), *unit(256, 512), nn.MaxPool2d(2)],
        *[Residual(*unit(512, 512), *unit(512, 512)), nn.MaxPool2d(4), nn.Flatten(), nn.Linear(512, 10, bias=False)],
    )


def model(name: str, nn: Any) -> Any:
    """The model of that name in flowvision or torchvision."""
    library = "torchvision" if nn.__name__.startswith("torch") else "flowvision"
    return getattr(importlib.import_module(f"{library}.models"), name)()


def generated(seed: int, narrow: bool) -> Workload:
    """Sizes that fit no vector, with strides, depthwise and grouped layers, and norms. Narrow is up to 32 channels."""
    draw = random.Random(seed)
    shape = (draw.randrange(5, 70, 2), draw.choice([1, 3]), draw.randrange(25, 70), draw.randrange(25, 70))
    return Workload(partial(_layers, seed, range(6, 33) if narrow else range(36, 200), shape[1]), shape)


def _layers(seed: int, widths: range, channels: int, nn: Any) -> Any:
    draw, layers = random.Random(seed), []
    for number, kind in enumerate(["plain", *draw.sample(["plain", "plain", "pointwise", "depthwise", "grouped"], 5)]):
        outputs = channels if kind == "depthwise" else draw.choice(widths) // 2 * 2
        size = 1 if kind == "pointwise" else draw.choice([3, 3, 5])
        groups, shrinks = {"depthwise": channels, "grouped": 2}.get(kind, 1), number in (0, 3)
        stride = 2 if shrinks and draw.random() < 0.5 else 1
        layers += [nn.Conv2d(channels, outputs, size, stride, size // 2, groups=groups)]
        layers += [nn.BatchNorm2d(outputs)] * (draw.random() < 0.6) + [draw.choice([nn.ReLU, nn.ReLU, nn.SiLU])()]
        layers += [nn.MaxPool2d(draw.choice([2, 3]), 2)] if shrinks and stride == 1 else []
        channels = outputs
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, 10))


MLP = Workload(mlp, (256, 1, 28, 28))
LENET = Workload(lenet, (256, 1, 28, 28))
CIFAR = Workload(partial(lenet, channels=3, side=5), (4, 3, 32, 32))
RESNET9 = Workload(resnet9, (64, 3, 32, 32))
