"""One step on one batch, as each contender writes it: forward, backward and SGD with momentum, or only forward."""

import importlib
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from benchmarks.measure import Job
from benchmarks.networks import Workload

LR, MOMENTUM = 0.002, 0.9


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


def graph(workload: Workload, train: bool = True, half: bool = False) -> Job:
    from flowcore import dtypes, nn, optim

    class Step(nn.Graph):
        def __init__(self) -> None:
            super().__init__()
            self.model = workload.network(nn).train(train)
            if half:
                self.config.enable_amp(True, dtype=dtypes.bfloat16)
            if train:
                self.add_optimizer(optim.SGD(self.model.parameters(), lr=LR, momentum=MOMENTUM))

        def build(self, images: Any, labels: Any) -> Any:
            if not train:
                return self.model(images)
            loss = nn.functional.cross_entropy(self.model(images), labels)
            loss.backward()
            return loss

    return partial(Step(), *batch(workload.shape))


def eager(library: str, workload: Workload, train: bool = True, last: bool = False, compiled: bool = False) -> Job:
    """`last` puts the channels last."""
    m = importlib.import_module(library)
    model, (images, labels) = workload.network(m.nn).train(train), map(m.as_tensor, batch(workload.shape))
    if last:
        model, images = model.to(memory_format=m.channels_last), images.to(memory_format=m.channels_last)
    model = m.compile(model) if compiled else model
    return partial(eager_step(m, model), images, labels) if train else partial(m.inference_mode()(model), images)


def autocast(workload: Workload, last: bool) -> Job:
    """torch's eager step, with its forward pass in bfloat16."""
    import torch

    def network(nn: Any) -> Any:
        model = workload.network(nn)
        model.forward = torch.autocast("cpu", torch.bfloat16)(model.forward)
        return model

    return eager("torch", workload._replace(network=network), last=last)


def jax_jit(workload: Workload) -> Job:
    """A sequential network under `jax.jit`, with channels last, which suits XLA best. Norms keep no averages."""
    import jax

    from flowcore import nn

    def apply(layer: Any, x: Any, own: Any) -> Any:
        match layer:
            case nn.Sequential():
                y = x
                for part, weights in zip(layer, own, strict=True):
                    y = apply(part, y, weights)
                return y if type(layer) is nn.Sequential else x + y
            case nn.Conv2d():
                options = {"dimension_numbers": ("NHWC", "HWIO", "NHWC"), "feature_group_count": layer.groups}
                padding = [(size, size) for size in layer.padding]
                return sum(own[1:], jax.lax.conv_general_dilated(x, own[0], layer.stride, padding, **options))
            case nn.BatchNorm2d():
                return jax.nn.standardize(x, (0, 1, 2)) * own[0] + own[1]
            case nn.MaxPool2d():
                window, step = ((1, size, size, 1) for size in (layer.kernel_size, layer.stride))
                return jax.lax.reduce_window(x, -np.inf, jax.lax.max, window, step, "VALID")
            case nn.AdaptiveAvgPool2d():
                return x.mean((1, 2))
            case nn.Linear():
                return sum(own[1:], x @ own[0])
            case nn.Flatten():
                return x.reshape(len(x), -1)
        return getattr(jax.nn, type(layer).__name__.lower())(x)

    def weights_of(layer: Any) -> list[Any]:
        if isinstance(layer, nn.Sequential):
            return list(map(weights_of, layer))
        return [parameter.numpy().T.copy() for parameter in layer.parameters()]

    def loss(weights: Any, images: Any, labels: Any) -> Any:
        return -jax.numpy.take_along_axis(jax.nn.log_softmax(apply(model, images, weights)), labels[:, None], 1).mean()

    @partial(jax.jit, donate_argnums=(0, 1))
    def step(weights: Any, velocity: Any, images: Any, labels: Any) -> Any:
        velocity = jax.tree.map(lambda v, g: MOMENTUM * v + g, velocity, jax.grad(loss)(weights, images, labels))
        return jax.tree.map(lambda w, v: w - LR * v, weights, velocity), velocity

    model, (images, labels) = workload.network(nn), batch(workload.shape)
    state = jax.device_put([weights_of(model), jax.tree.map(np.zeros_like, weights_of(model))])
    data = jax.device_put((images.transpose(0, 2, 3, 1), labels))

    def job() -> None:
        state[:] = jax.block_until_ready(step(*state, *data))

    return job
