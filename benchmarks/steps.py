"""A step on the CPU beside PyTorch and JAX. Words on the command line choose the cases whose names have them all."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np

from benchmarks import jobs
from benchmarks.families import FAMILIES
from benchmarks.measure import Contender, Job, race, report, run_cases
from benchmarks.networks import CIFAR, LENET, MLP, RESNET9, Workload, generated, model

OURS = "flowcore nn.Graph"
LIMIT_SIDE = 1536


def square_product() -> Job:
    import torch

    a, out = torch.rand(LIMIT_SIDE, LIMIT_SIDE), torch.empty(LIMIT_SIDE, LIMIT_SIDE)
    return partial(torch.matmul, a, a, out=out)


def square_product_in_numpy() -> Job:
    a = np.ones((LIMIT_SIDE, LIMIT_SIDE), np.float32)
    return partial(np.matmul, a, a, a.copy())


@cache
def machine_limit() -> float:
    """FLOP a second in a large float32 matrix product, by the faster of torch and NumPy."""
    return 2 * LIMIT_SIDE**3 / min(race({"torch": square_product, "NumPy": square_product_in_numpy}).values()).seconds


def flops(workload: Workload, train: bool) -> int:
    """Of the convolutions and linear layers, done directly. The images need no gradient."""
    import torch

    def count(layer: Any, inputs: Any, output: Any) -> None:
        if isinstance(layer, torch.nn.Conv2d | torch.nn.ConvTranspose2d | torch.nn.Linear):
            sums = (inputs[0] if isinstance(layer, torch.nn.ConvTranspose2d) else output).numel()
            counts.append(2 * sums * layer.weight[0].numel() * (2 + inputs[0].requires_grad if train else 1))

    counts: list[int] = []
    with torch.device("meta"), torch.nn.modules.module.register_module_forward_hook(count):
        workload.network(torch.nn).eval()(torch.empty(workload.shape))
    return sum(counts)


PEERS: dict[str, Callable[..., Job]] = {
    "torch eager": partial(jobs.eager, "torch"),
    "torch channels-last": partial(jobs.eager, "torch", last=True),
    "torch.compile channels-last": partial(jobs.eager, "torch", last=True, compiled=True),
    "jax.jit": lambda workload, train: jobs.jax_jit(workload),
    "torch.compile": partial(jobs.eager, "torch", compiled=True),
}
"""In the order in which they are added: the later ones take minutes to compile a large network."""


def peer(name: str, workload: Workload, train: bool) -> Job:
    return PEERS[name](workload, train)


def compare(workload: Workload, target: float, name: str, train: bool = True, peers: int = len(PEERS)) -> None:
    contenders: dict[str, Contender] = {OURS: partial(jobs.graph, workload, train)}
    results = race(contenders | {who: partial(peer, who, workload, train) for who in list(PEERS)[:peers]})
    report(name, results, OURS, target)
    ours = results.pop(OURS)
    least = min(result.peak_bytes for who, result in results.items() if who.startswith("torch"))
    print(
        f"    relative speed to torch eager {results['torch eager'].seconds / ours.seconds:.2f}; "
        f"{flops(workload, train) / ours.seconds / machine_limit():.0%} of {machine_limit() / 1e9:.0f} GFLOP/s; "
        f"{ours.peak_bytes / least:.2f} of torch's least peak memory",
        flush=True,
    )


def compare_eager(workload: Workload, name: str) -> None:
    contenders = {f"{library} eager": partial(jobs.eager, library, workload) for library in ("flowcore", "torch")}
    report(name, race(contenders), "flowcore eager", 0.8)


def compare_in_bfloat16(workload: Workload, name: str) -> None:
    contenders = {
        OURS: partial(jobs.graph, workload, half=True),
        "torch autocast": partial(jobs.autocast, workload, False),
        "torch autocast channels-last": partial(jobs.autocast, workload, True),
    }
    report(name, race(contenders), OURS, 1.2)


def imagenet(name: str, batch: int) -> Workload:
    return Workload(partial(model, name), (batch, 3, 224, 224))


def cases() -> dict[str, Callable[[str], None]]:
    found: dict[str, Callable[[str], None]] = {
        "MLP step, batch 256": partial(compare, MLP, 1.3),
        "LeNet step, batch 256": partial(compare, LENET, 3),
        "small CIFAR step, batch 4": partial(compare, CIFAR, 2.5),
        "ResNet-9 step, batch 64": partial(compare, RESNET9, 1.3),
    }
    for size in (1, 2, 4, 8, 16):
        found[f"ResNet-50 step, batch {size}"] = partial(compare, imagenet("resnet50", size), 1.3, peers=3)
    found["MobileNetV2 step, batch 7"] = partial(compare, imagenet("mobilenet_v2", 7), 1.2, peers=3)
    found["AlexNet step, batch 13"] = partial(compare, imagenet("alexnet", 13), 1.2, peers=3)
    found["ResNet-18 inference, batch 1"] = partial(compare, imagenet("resnet18", 1), 1.2, train=False, peers=3)
    for seed in (*range(10), *range(40, 44)):
        kind, target = ("narrow", 2) if seed % 2 else ("wide", 1.2)
        workload = generated(seed, kind == "narrow")
        found[f"generated {kind} network {seed}, step, images {workload.shape}"] = partial(
            compare, workload, target, peers=4
        )
        if seed < 2:
            single = workload._replace(shape=(1, *workload.shape[1:]))
            found[f"generated {kind} network {seed}, inference, batch 1"] = partial(
                compare, single, target, train=False, peers=3
            )
    for family, workload in FAMILIES.items():
        found[f"family {family}, step, images {workload.shape}"] = partial(compare, workload, 1.2, peers=3)
    found["bfloat16 MLP, batch 256"] = partial(compare_in_bfloat16, MLP)
    found["bfloat16 ResNet-50, batch 8"] = partial(compare_in_bfloat16, imagenet("resnet50", 8))
    found["eager LeNet, batch 256"] = partial(compare_eager, LENET)
    found["eager ResNet-9, batch 64"] = partial(compare_eager, RESNET9)
    found["eager small CIFAR, batch 4"] = partial(compare_eager, CIFAR)
    return found


def main() -> None:
    run_cases(cases())


if __name__ == "__main__":
    main()
