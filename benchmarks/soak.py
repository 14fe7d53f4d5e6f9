"""Trains from every kind of loader in turn, and fails if anything grows: `python -m benchmarks soak [MINUTES]`.

It reads /proc, so it needs Linux.
"""

import itertools
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

from PIL import Image

from flowcore import nn, optim
from flowdata import DataLoader, Subset
from flowvision import datasets, models, transforms

ALLOWED_GROWTH = {"MiB": 10, "descriptors": 2, "mappings": 20, "threads": 1, "workers": 0}


class Step(nn.Graph):
    def __init__(self) -> None:
        super().__init__()
        self.model = models.LeNet()
        self.add_optimizer(optim.SGD(self.model.parameters(), lr=0.01))

    def build(self, images, labels):
        loss = nn.functional.cross_entropy(self.model(images), labels)
        loss.backward()
        return loss


def loaders(folder: Path) -> list[DataLoader]:
    augment = transforms.Compose([transforms.RandomResizedCrop(28), transforms.ToTensor()])
    sample = datasets.FashionMNISTSample(transform=augment)
    for number, (pixels, label) in enumerate(zip(sample.data[:500], sample.targets, strict=False)):
        (home := folder / "images" / str(label)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).resize((160, 160)).save(home / f"{number}.jpg")
    grey = transforms.Compose([*augment.transforms[:1], transforms.Grayscale(), transforms.ToTensor()])
    photos = [datasets.ImageFolder(folder / "images", grey, cache=cache) for cache in (False, folder / "cache")]
    ways = {}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}
    return [
        DataLoader(data, 64, shuffle=True, **way) for data in (Subset(sample, range(1000)), *photos) for way in ways
    ]


def usage() -> dict[str, float]:
    """Of this process and its workers together. Memory is what is resident, so shared pages count in each."""
    workers = multiprocessing.active_children()
    homes = [Path(f"/proc/{pid}") for pid in [os.getpid(), *(worker.pid for worker in workers)]]
    pages = sum(int((home / "statm").read_text().split()[1]) for home in homes)
    return {
        "MiB": pages * os.sysconf("SC_PAGE_SIZE") / 2**20,
        "descriptors": sum(len(os.listdir(home / "fd")) for home in homes),
        "mappings": sum((home / "maps").read_text().count("\n") for home in homes),
        "threads": sum(len(os.listdir(home / "task")) for home in homes),
        "workers": len(workers),
    }


def main() -> None:
    end, step, steps, readings = time.monotonic() + 60 * float([*sys.argv, 5][1]), Step(), 0, []
    with tempfile.TemporaryDirectory() as folder:
        every = loaders(Path(folder))
        while time.monotonic() < end or len(readings) < 4:
            for loader, limit in itertools.product(every, (None, 3)):  # A whole epoch, and one that is broken off.
                for batch in itertools.islice(loader, limit):
                    step(*batch).item()
                    steps += 1
            readings.append(usage())
    print(f"soak: {steps} steps in {2 * len(every) * len(readings)} epochs. The median of each quarter:")
    size, grown = len(readings) // 4, []
    for name, allowed in ALLOWED_GROWTH.items():
        medians = [statistics.median(each[name] for each in readings[n * size : (n + 1) * size]) for n in range(4)]
        print(f"    {name:<14}", *(f"{median:>8.0f}" for median in medians))
        grown += [name] * (medians[-1] - medians[1] > allowed)  # The first quarter warms up.
    if grown:
        sys.exit(f"these grew: {', '.join(grown)}")
