"""Augmented epochs through our loader and torch's, and then every transform against torchvision's.

Run `python -m benchmarks.transforms`, or add words to run only the rows whose names hold them all ("loader" and "table"
pick one part). The loader rows read Fashion-MNIST and CIFAR-10 from FLOW_DATA, and download nothing.
"""

import importlib
import multiprocessing
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from benchmarks.measure import Job, race, report, start_workers_as_a_script_would
from benchmarks.photos import drain
from flowdata import draws

Steps = Callable[[Any], list[Any]]
"""Makes transforms from a module, ours or torchvision's."""

MEAN, STD = (0.491, 0.482, 0.447), (0.247, 0.243, 0.262)
SAMPLES, BATCH = 12_800, 256
SECONDS_PER_CELL = 0.3


def plain(T: Any) -> list[Any]:
    return to_floats(T)


def cropped(T: Any) -> list[Any]:
    return [T.RandomCrop(32, padding=4), T.RandomHorizontalFlip(), *to_floats(T), T.Normalize(MEAN, STD)]


def jittered(T: Any) -> list[Any]:
    steps = cropped(T)
    return [*steps[:2], T.ColorJitter(0.4, 0.4, 0.4, 0.1), T.RandomRotation(15), *steps[2:]]


def to_floats(T: Any) -> list[Any]:
    if not T.__name__.endswith("v2"):
        return [T.ToTensor()]
    return [T.ToImage(), T.ToDtype(sys.modules["torch"].float32, scale=True)]


LOADERS: dict[str, tuple[str, Steps, float]] = {
    "Fashion-MNIST, ToTensor": ("FashionMNIST", plain, 30),
    "CIFAR-10, padded crop, flip, normalise": ("CIFAR10", cropped, 15),
    "CIFAR-10, the same with colour jitter and rotation": ("CIFAR10", jittered, 5),
}

# Each is given the module, and the side to crop to. They run before ToTensor, except those in AFTER.
TRANSFORMS: dict[str, Callable[[Any, int], Any]] = {
    "ToTensor": lambda T, side: None,
    "Normalize": lambda T, side: T.Normalize(MEAN, STD),
    "ToPILImage": lambda T, side: T.ToPILImage(),
    "Lambda": lambda T, side: T.Lambda(lambda image: image),
    "Resize": lambda T, side: T.Resize(side),
    "Resize bicubic": lambda T, side: T.Resize(side, T.InterpolationMode.BICUBIC),
    "CenterCrop": lambda T, side: T.CenterCrop(side),
    "Pad": lambda T, side: T.Pad(4),
    "Pad reflect": lambda T, side: T.Pad(4, padding_mode="reflect"),
    "RandomCrop": lambda T, side: T.RandomCrop(side, padding=4),
    "RandomResizedCrop": lambda T, side: T.RandomResizedCrop(side),
    "RandomHorizontalFlip": lambda T, side: T.RandomHorizontalFlip(),
    "RandomVerticalFlip": lambda T, side: T.RandomVerticalFlip(),
    "RandomRotation": lambda T, side: T.RandomRotation(30),
    "RandomRotation bilinear": lambda T, side: T.RandomRotation(30, T.InterpolationMode.BILINEAR),
    "RandomAffine": lambda T, side: T.RandomAffine(15, (0.1, 0.1), (0.8, 1.2), 10),
    "ColorJitter": lambda T, side: T.ColorJitter(0.4, 0.4, 0.4, 0.1),
    "ColorJitter without hue": lambda T, side: T.ColorJitter(0.4, 0.4, 0.4),
    "Grayscale": lambda T, side: T.Grayscale(),
    "RandomGrayscale": lambda T, side: T.RandomGrayscale(0.5),
    "GaussianBlur": lambda T, side: T.GaussianBlur(5),
    "RandomErasing": lambda T, side: T.RandomErasing(),
    "RandomApply": lambda T, side: T.RandomApply([T.RandomRotation(30)]),
    "RandomChoice": lambda T, side: T.RandomChoice([T.RandomRotation(30), T.RandomVerticalFlip()]),
    "RandAugment": lambda T, side: T.RandAugment(),
    "TrivialAugmentWide": lambda T, side: T.TrivialAugmentWide(),
}
AFTER = {"Normalize", "ToPILImage", "RandomErasing"}


def epoch(module: str, name: str, steps: Steps, workers: int) -> Job:
    import flowdata
    import flowvision

    start_workers_as_a_script_would(module)
    T = importlib.import_module(module)
    dataset, library = getattr(flowvision.datasets, name)(transform=T.Compose(steps(T))), flowdata
    dataset.data, dataset.targets = dataset.data[:SAMPLES], dataset.targets[:SAMPLES]
    if module.startswith("torchvision"):
        dataset, library = as_torchvisions(name, dataset), importlib.import_module("torch.utils.data")
    loader = library.DataLoader(dataset, BATCH, shuffle=True, num_workers=workers, persistent_workers=workers > 0)

    def job() -> None:
        for _images, _labels in loader:
            pass

    return job


def as_torchvisions(name: str, ours: Any) -> Any:
    """Return torchvision's dataset on our arrays: it cannot read CIFAR's binary files itself."""
    import torch
    import torchvision

    theirs = object.__new__(getattr(torchvision.datasets, name))
    theirs.data = torch.tensor(ours.data) if name == "FashionMNIST" else ours.data
    theirs.targets, theirs.transform, theirs.target_transform = list(map(int, ours.targets)), ours.transform, None
    return theirs


def race_loaders(name: str, dataset: str, steps: Steps, target: float) -> None:
    contenders = {"flowvision": partial(epoch, "flowvision.transforms", dataset, steps, 0)}
    for version, module in (("v1", "torchvision.transforms"), ("v2", "torchvision.transforms.v2")):
        for workers in (0, multiprocessing.cpu_count()):
            contenders[f"torchvision {version}, {workers} workers"] = partial(epoch, module, dataset, steps, workers)
    report(f"{name} ({SAMPLES} samples)", race(contenders), "flowvision", target)


def images(count: int, height: int, width: int) -> np.ndarray:
    """Return smooth random pictures: on noise, Pillow's branches would be unfairly slow."""
    seeds = np.random.default_rng(0).integers(0, 256, (count, 6, 6, 3), np.uint8)
    return np.stack([Image.fromarray(seed).resize((width, height), Image.Resampling.BICUBIC) for seed in seeds])


def cell(ours: Job, theirs: list[Job], count: int, clock: Callable[[], float] = time.process_time) -> str:
    """Time jobs in turns, and return our microseconds an image and the ratio to the fastest other."""
    jobs, deadline = [ours, *theirs], clock() + SECONDS_PER_CELL
    times: list[list[float]] = [[] for _ in jobs]
    while len(times[0]) < 5 or clock() < deadline:
        for job, samples in zip(jobs, times, strict=True):
            start = clock()
            job()
            samples.append(clock() - start)
    mine, *others = (statistics.median(samples[1:]) for samples in times)
    return f"{mine / count * 1e6:>11.1f} {min(others) / mine:>6.2f}x"


def table_row(name: str) -> list[str]:
    """Time a transform together with the conversion to floats and the stacking that any loader does."""
    import torch
    from torchvision import transforms as v1
    from torchvision.transforms import v2

    from flowvision import transforms as ours

    def pipeline(T: Any, side: int) -> Any:
        step = [] if name == "ToTensor" else [TRANSFORMS[name](T, side)]
        return T.Compose([*to_floats(T), *step] if name in AFTER else [*step, *to_floats(T)])

    def one_by_one(transform: Any, inputs: list[Any], stack: Any) -> Job:
        def job() -> object:
            with draws.current(len(inputs)).active() as scope:  # As our loader reads samples.
                results = [transform(inputs[scope.row]) for scope.row in range(len(inputs))]
            return results if name == "ToPILImage" else stack(results)

        return job

    cells = []
    for batch, side in ((images(BATCH, 32, 32), 28), (images(8, 375, 500), 224)):
        pictures, tensors = list(map(Image.fromarray, batch)), list(torch.from_numpy(batch).permute(0, 3, 1, 2))
        mine, count = pipeline(ours, side), len(batch)
        on_pictures = [one_by_one(pipeline(T, side), pictures, torch.stack) for T in (v1, v2)]
        cells.append(cell(one_by_one(mine, pictures, np.stack), on_pictures, count))
        if not ours.takes_batches(mine):
            cells.append(" " * len(cells[0]))
            continue
        whole = partial(mine, batch) if count == BATCH else partial(ours.apply_to_each, mine, batch.__getitem__, count)
        cells.append(cell(whole, [*on_pictures, one_by_one(pipeline(v2, side), tensors, torch.stack)], count))
    return cells if name == "ToPILImage" else [*cells, in_loaders(*[pipeline(T, 224) for T in (ours, v1, v2)])]


def in_loaders(ours: Any, v1: Any, v2: Any) -> str:
    """Time a folder of JPEGs on all cores: our loader's defaults, and torch's with and without workers."""
    import torch
    import torchvision

    import flowdata
    from flowvision.datasets import ImageFolder

    with tempfile.TemporaryDirectory() as root:
        Path(root, "all").mkdir()
        for number, image in enumerate(batch := images(96, 375, 500)):
            Image.fromarray(image).save(Path(root, "all", f"{number}.jpg"))
        theirs, decode = torchvision.datasets.ImageFolder, torchvision.io.decode_image
        peers = [
            torch.utils.data.DataLoader(dataset, 16, num_workers=workers, persistent_workers=workers > 0)
            for dataset in (theirs(root, v1), theirs(root, v2, loader=decode))
            for workers in (0, multiprocessing.cpu_count())
        ]
        mine, *others = (partial(drain, each) for each in [flowdata.DataLoader(ImageFolder(root, ours), 16), *peers])
        return cell(mine, others, len(batch), time.perf_counter)


def mixing_row(name: str) -> list[str]:
    """Time it as the others are, after the conversion to floats and the stacking, or `alone` on a finished batch."""
    import torch
    from torchvision.transforms import ToTensor, v2

    from flowvision import transforms as ours

    def timed(batch: np.ndarray) -> str:
        mine, theirs = (getattr(T, name.split()[0])(num_classes=10) for T in (ours, v2))
        pictures, arrays = list(map(Image.fromarray, batch)), (ours.ToTensor()(batch), np.arange(len(batch)) % 10)
        tensors = list(map(torch.from_numpy, arrays))
        if name.endswith("alone"):
            return cell(partial(mine, *arrays), [partial(theirs, *tensors)], len(batch))
        peer = [lambda: theirs(torch.stack(list(map(ToTensor(), pictures))), tensors[1])]
        return cell(lambda: mine(ours.ToTensor()(batch), arrays[1]), peer, len(batch))

    texts = map(timed, (images(BATCH, 32, 32), images(32, 224, 224)))
    return [each for text in texts for each in (" " * len(text), text)]


def main() -> None:
    def wanted(name: str) -> bool:
        return all(word in name for word in sys.argv[1:])

    for name, (dataset, steps, target) in LOADERS.items():
        if wanted(f"loader {name}"):
            race_loaders(name, dataset, steps, target)
    rows = dict.fromkeys(TRANSFORMS, table_row)
    rows |= dict.fromkeys(["MixUp", "CutMix", "MixUp alone", "CutMix alone"], mixing_row)
    if names := [name for name in rows if wanted(f"table {name}")]:
        importlib.import_module("torch").set_num_threads(1)  # As in a loader's worker.
        print("Microseconds an image, with ToTensor, and the ratio to the faster of torchvision v1 and v2.")
        print("The last column uses all cores, and the others one.")
        headings = "32x32, single", "32x32, batched", "500x375, single", "500x375, batched", "JPEGs in a loader"
        print(" " * 24, *(f"{heading:>19}" for heading in headings))
        for name in names:
            print(f"{name:<24}", *rows[name](name), flush=True)


if __name__ == "__main__":
    main()
