"""Fashion-MNIST beside PyTorch: loading it, and a whole epoch of LeNet.

The dataset comes from `FLOW_DATA`, and is downloaded if it is missing.
"""

import gzip
import importlib
import shutil
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.jobs import LR, MOMENTUM, eager_step
from benchmarks.measure import Contender, Job, race, report, run_cases
from benchmarks.networks import lenet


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


def loading(name: str) -> None:
    contenders: dict[str, Contender] = {"flowdata": partial(loading_job, "flowdata")}
    contenders |= {f"torch, {n} workers": partial(loading_job, "torch.utils.data", n) for n in (0, 2)}
    report(name, race(contenders), "flowdata", 30)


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


def epoch(name: str) -> None:
    contenders: dict[str, Contender] = {"flowcore": flowcore_epoch, "torch": partial(torch_epoch, 0, False)}
    contenders |= {f"torch channels-last, {n} workers": partial(torch_epoch, n, True) for n in (0, 2)}
    report(name, race(contenders), "flowcore", 5)


def main() -> None:
    run_cases({"loading Fashion-MNIST, shuffled, batch 256": loading, "LeNet epoch with loading and evaluation": epoch})


if __name__ == "__main__":
    main()
