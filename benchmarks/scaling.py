"""Time and memory at ten times the dataset, the batch and the depth. Neither should grow more than tenfold."""

import multiprocessing
import tempfile
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from benchmarks import jobs
from benchmarks.measure import Job, Result, race, run_cases
from benchmarks.networks import LENET, Workload
from benchmarks.startup import in_new_process


def epoch(scale: int) -> Job:
    from flowdata import DataLoader, TensorDataset

    rows = 500_000 * scale
    loader = DataLoader(TensorDataset(np.ones((rows, 32), np.float32), np.arange(rows)), 256, shuffle=True)
    return lambda: sum(len(labels) for _, labels in loader)


def image_epoch(scale: int) -> Job:
    """At first as many images as MNIST has."""
    from flowdata import DataLoader, TensorDataset
    from flowvision.transforms import ToTensor

    images = np.ones((60_000 * scale, 28, 28, 1), np.uint8)
    loader = DataLoader(TensorDataset(images, np.arange(len(images))), 256, shuffle=True, batch_transform=ToTensor())
    return lambda: sum(len(labels) for _, labels in loader)


def large_batch(scale: int) -> Job:
    return jobs.graph(LENET._replace(shape=(256 * scale, *LENET.shape[1:])))


def deep(scale: int) -> Workload:
    return Workload(partial(_layers, 30 * scale), (64, 64))


def _layers(count: int, nn: Any) -> Any:
    return nn.Sequential(*[layer for _ in range(count) for layer in (nn.Linear(64, 64), nn.LayerNorm(64), nn.ReLU())])


def deep_step(scale: int) -> Job:
    return jobs.graph(deep(scale))


def _convolutions(count: int, nn: Any) -> Any:
    units = [(nn.Conv2d(64, 64, 3, padding=1, bias=False), nn.BatchNorm2d(64), nn.ReLU()) for _ in range(count)]
    return nn.Sequential(*[layer for unit in units for layer in unit], nn.AdaptiveAvgPool2d(1), nn.Flatten())


def deep_convolutions(scale: int) -> Job:
    """At first as many as ResNet-9 has."""
    return jobs.graph(Workload(partial(_convolutions, 8 * scale), (64, 64, 16, 16)))


def ten_small(contender: Callable[[int], Job]) -> Job:
    """The large job's work and data as separate jobs. One small job, run again and again, would stay in the caches."""
    each = [contender(1) for _ in range(10)]
    return lambda: [job() for job in each]


def growth(name: str, small: Result, large: Result) -> None:
    print(f"{name}, ten times over: {large.seconds / small.seconds:.1f}x the time,", end=" ")
    print(f"{large.peak_bytes / small.peak_bytes:.1f}x the peak memory", flush=True)


def running(contender: Callable[[int], Job], name: str) -> None:
    contenders = {"small": partial(contender, 1), "large": partial(contender, 10)}
    small, large, separate = race(contenders | {"separate": partial(ten_small, contender)}).values()
    growth(name, small, large)
    print(f"    {large.seconds / separate.seconds:.2f}x the time of ten small ones in turn", flush=True)


def compiling(name: str) -> None:
    prepare = "from benchmarks.scaling import deep_step; job = deep_step({})"
    results = []
    for scale in (1, 10):
        with tempfile.TemporaryDirectory() as cache:
            results.append(in_new_process("job()", prepare.format(scale), cache))
    growth(name, *results)


def run_forever(started: Any) -> None:
    job = large_batch(1)
    while True:
        job()
        started.set()


def sharing(name: str) -> None:
    """A fair share of the cores would be twice the time."""
    (alone,) = race({"alone": partial(large_batch, 1)}).values()
    context = multiprocessing.get_context("spawn")
    other = context.Process(target=run_forever, args=(started := context.Event(),), daemon=True)
    other.start()
    started.wait()
    (shared,) = race({"shared": partial(large_batch, 1)}).values()
    other.kill()
    other.join()
    print(f"{name}: {shared.seconds / alone.seconds:.1f}x the time", flush=True)


def main() -> None:
    steady = {"dataset of images": image_epoch, "dataset of rows": epoch, "batch": large_batch}
    steady |= {"depth in convolutions": deep_convolutions, "depth in small layers": deep_step}
    run_cases(
        {name: partial(running, contender) for name, contender in steady.items()}
        | {"depth, compiling": compiling, "a LeNet step beside a second run": sharing}
    )


if __name__ == "__main__":
    main()
