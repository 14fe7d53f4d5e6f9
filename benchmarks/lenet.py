"""LeNet on Fashion-MNIST beside PyTorch and JAX: the step, loading, a whole epoch, and other networks' steps.

Name the cases to run only those. The dataset comes from `FLOW_DATA`, and is downloaded if it is missing.
"""

import argparse
import gzip
import importlib
import shutil
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.measure import Contender, Job, race, report

LR, MOMENTUM = 0.02, 0.9


def lenet(nn: Any, channels: int = 1, side: int = 4) -> Any:
    return nn.Sequential(
        *[nn.Conv2d(channels, 6, 5), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(6, 16, 5), nn.ReLU(), nn.MaxPool2d(2)],
        *[nn.Flatten(), nn.Linear(16 * side * side, 120), nn.ReLU(), nn.Linear(120, 84), nn.ReLU(), nn.Linear(84, 10)],
    )


def mlp(nn: Any) -> Any:
    return nn.Sequential(nn.Flatten(), nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 10))


def odd(nn: Any) -> Any:
    """Padding, a stride, overlapping pools, and sizes that fit no vector."""
    return nn.Sequential(
        *[nn.Conv2d(3, 13, 3, padding=1), nn.ReLU(), nn.MaxPool2d(3, 2), nn.Conv2d(13, 27, 3, 2, 1), nn.ReLU()],
        *[nn.Conv2d(27, 21, 3, padding=1), nn.ReLU(), nn.Flatten(), nn.Linear(21 * 9 * 9, 10)],
    )


Network = Callable[[Any], Any]


def batch(shape: tuple[int, ...]) -> tuple[Any, Any]:
    random = np.random.default_rng(0)
    return random.random(shape, np.float32), random.integers(0, 10, shape[0])


def eager_step(m: Any, model: Any) -> Callable[[Any, Any], Any]:
    """The usual loop body, in the library `m`."""
    optimizer = m.optim.SGD(model.parameters(), lr=LR, momentum=MOMENTUM)

    def step(images: Any, labels: Any) -> Any:
        optimizer.zero_grad()
        loss = m.nn.functional.cross_entropy(model(images), labels)
        loss.backward()
        optimizer.step()
        return loss

    return step


def graph_job(network: Network, shape: tuple[int, ...]) -> Job:
    from flowcore import nn, optim

    class Step(nn.Graph):
        def __init__(self) -> None:
            super().__init__()
            self.model = network(nn)
            self.add_optimizer(optim.SGD(self.model.parameters(), lr=LR, momentum=MOMENTUM))

        def build(self, images: Any, labels: Any) -> Any:
            loss = nn.functional.cross_entropy(self.model(images), labels)
            loss.backward()
            return loss

    return partial(Step(), *batch(shape))


def eager_job(network: Network, shape: tuple[int, ...], library: str, channels_last: bool, compiled: bool) -> Job:
    m = importlib.import_module(library)
    model, (images, labels) = network(m.nn), map(m.as_tensor, batch(shape))
    if channels_last:
        model, images = model.to(memory_format=m.channels_last), images.to(memory_format=m.channels_last)
    return partial(eager_step(m, m.compile(model) if compiled else model), images, labels)


def jax_job(network: Network, shape: tuple[int, ...]) -> Job:
    """The same layers and update under `jax.jit`, with channels last, which suits XLA best."""
    import jax

    from flowcore import nn

    layers, (images, labels) = list(network(nn)), batch(shape)

    def apply(layer: Any, x: Any, weight: Any = None, bias: Any = None) -> Any:
        if isinstance(layer, nn.Conv2d):
            padding, order = [(size, size) for size in layer.padding], ("NHWC", "HWIO", "NHWC")
            return jax.lax.conv_general_dilated(x, weight, layer.stride, padding, dimension_numbers=order) + bias
        if isinstance(layer, nn.MaxPool2d):
            window, step = ((1, size, size, 1) for size in (layer.kernel_size, layer.stride))
            return jax.lax.reduce_window(x, -np.inf, jax.lax.max, window, step, "VALID")
        if isinstance(layer, nn.Linear):
            return x @ weight + bias
        return jax.nn.relu(x) if isinstance(layer, nn.ReLU) else x.reshape(len(x), -1)

    def loss(weights: Any, x: Any, labels: Any) -> Any:
        for layer, own in zip(layers, weights, strict=True):
            x = apply(layer, x, *own)
        return -jax.numpy.take_along_axis(jax.nn.log_softmax(x), labels[:, None], 1).mean()

    @partial(jax.jit, donate_argnums=(0, 1))
    def step(weights: Any, velocity: Any, images: Any, labels: Any) -> Any:
        velocity = jax.tree.map(lambda v, g: MOMENTUM * v + g, velocity, jax.grad(loss)(weights, images, labels))
        return jax.tree.map(lambda w, v: w - LR * v, weights, velocity), velocity

    weights = [[p.numpy().T.copy() for p in layer.parameters()] for layer in layers]
    state = jax.device_put([weights, jax.tree.map(np.zeros_like, weights)])
    data = jax.device_put((images.transpose(0, 2, 3, 1), labels))

    def job() -> None:
        state[:] = jax.block_until_ready(step(*state, *data))

    return job


def steps(name: str, network: Network, shape: tuple[int, ...], target: float) -> None:
    torch = partial(eager_job, network, shape, "torch")
    contenders: dict[str, Contender] = {
        "flowcore nn.Graph": partial(graph_job, network, shape),
        "torch eager": partial(torch, False, False),
        "torch channels-last": partial(torch, True, False),
        "torch.compile": partial(torch, False, True),
        "torch.compile channels-last": partial(torch, True, True),
        "jax.jit": partial(jax_job, network, shape),
    }
    report(f"{name} step, batch {shape[0]}", race(contenders), "flowcore nn.Graph", target)


def eager() -> None:
    job = partial(eager_job, lenet, (256, 1, 28, 28))
    contenders = {f"{library} eager": partial(job, library, False, False) for library in ("flowcore", "torch")}
    report("LeNet eager step, batch 256", race(contenders), "flowcore eager", 0.8)


def loader(library: str, train: bool, workers: int = 0) -> Any:
    from flowvision import datasets, transforms

    dataset: Any = datasets.FashionMNIST(train=train, transform=transforms.ToTensor(), download=True)
    if library != "flowdata":
        import torchvision

        # torchvision reads only unpacked files.
        with tempfile.TemporaryDirectory() as root:
            copy = shutil.copytree(dataset.raw_folder, Path(root, "FashionMNIST", "raw"))
            for packed in copy.glob("*.gz"):
                packed.with_suffix("").write_bytes(gzip.decompress(packed.read_bytes()))
            dataset = torchvision.datasets.FashionMNIST(root, train, torchvision.transforms.ToTensor())
    options = {"num_workers": workers, "persistent_workers": True, "multiprocessing_context": "fork"} if workers else {}
    return importlib.import_module(library).DataLoader(dataset, 256, shuffle=train, **options)


def loading_job(library: str, workers: int = 0) -> Job:
    batches = loader(library, True, workers)
    return lambda: sum(len(labels) for _, labels in batches)


def loading() -> None:
    contenders: dict[str, Contender] = {"flowdata": partial(loading_job, "flowdata")}
    contenders |= {f"torch, {n} workers": partial(loading_job, "torch.utils.data", n) for n in (0, 2)}
    report("Loading 60,000 Fashion-MNIST images, shuffled, batch 256", race(contenders), "flowdata", 30)


def flowcore_epoch() -> Job:
    from flowcore import nn, optim
    from recipes.harness import Pass

    model, train, test = lenet(nn), loader("flowdata", True), loader("flowdata", False)
    learn, evaluate = Pass(model, optim.SGD(model.parameters(), lr=LR, momentum=MOMENTUM)), Pass(model)
    return lambda: (learn.over(train), evaluate.over(test))


def torch_epoch(workers: int, channels_last: bool) -> Job:
    import torch

    model = lenet(torch.nn).to(memory_format=torch.channels_last if channels_last else torch.contiguous_format)
    step, (train, test) = eager_step(torch, model), (loader("torch.utils.data", s, workers) for s in (True, False))

    def epoch() -> object:
        loss = sum(step(images, labels).item() for images, labels in train)
        with torch.no_grad():
            return loss, sum((model(images).argmax(1) == labels).sum().item() for images, labels in test)

    return epoch


def epoch() -> None:
    contenders: dict[str, Contender] = {"flowcore": flowcore_epoch, "torch": partial(torch_epoch, 0, False)}
    contenders |= {f"torch channels-last, {n} workers": partial(torch_epoch, n, True) for n in (0, 2)}
    report("LeNet epoch with loading and evaluation", race(contenders), "flowcore", 5)


CASES: dict[str, Callable[[], None]] = {
    "step": partial(steps, "LeNet", lenet, (256, 1, 28, 28), 3),
    "loading": loading,
    "epoch": epoch,
    "eager": eager,
    "cifar": partial(steps, "Small CIFAR network", partial(lenet, channels=3, side=5), (4, 3, 32, 32), 2.5),
    "mlp": partial(steps, "MLP", mlp, (256, 1, 28, 28), 1.3),
    "odd": partial(steps, "Odd-sized network", odd, (50, 3, 37, 37), 2),
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m benchmarks.lenet", description=__doc__)
    parser.add_argument("cases", nargs="*", help=", ".join(CASES))
    chosen = parser.parse_args().cases or list(CASES)
    if unknown := set(chosen) - set(CASES):
        parser.error(f"there is no case {', '.join(unknown)}")
    for case in chosen:
        CASES[case]()
