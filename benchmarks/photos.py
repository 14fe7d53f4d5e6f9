"""One shuffled epoch of photographs: decode, RandomResizedCrop(224), flip, and normalise to float32 CHW.

Run `python -m benchmarks.photos`. It reads the class folders in `FLOW_DATA`/photos, or else makes JPEGs of ImageNet's
usual size. Our loader has its defaults. torchvision runs with every sensible worker count, and DALI, if it is
installed, on the CPU with a thread for each core.
"""

import importlib.util
import tempfile
import warnings
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.measure import Contender, Job, race, report, start_workers_as_a_script_would
from flowdata import DataLoader
from flowvision import datasets, transforms
from flowvision.datasets.files import resolve_root
from flowvision.datasets.threads import free_cores

BATCH = 64
EPOCH = BATCH * max(16, 4 * free_cores())  # A smaller folder is repeated, so that starting workers counts little.
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def make_photographs(root: Path, count: int = 200) -> Path:
    """Save noise that fades with frequency, as a photograph's detail does, so that it takes as many bytes."""
    from PIL import Image

    random = np.random.default_rng(0)
    for number in range(count):
        width, height = (375, 500) if number % 4 == 0 else (500, 375)
        total = np.zeros((height, width, 3))
        for grain in 1, 2, 4, 16, 64:
            noise = Image.fromarray(random.integers(0, 256, (height // grain, width // grain, 3), np.uint8))
            total += np.asarray(noise.resize((width, height), Image.Resampling.BILINEAR)) / 5
        (folder := root / str(number % 10)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(total.astype(np.uint8)).save(folder / f"{number}.jpg", quality=96)
    return root


def one_epoch_of(samples: Any) -> list[tuple[str, int]]:
    return [samples[number] for number in np.resize(np.random.default_rng(0).permutation(len(samples)), EPOCH)]


def augmentation(library: Any, *to_floats: Any) -> Any:
    geometry = library.RandomResizedCrop(224), library.RandomHorizontalFlip()
    return library.Compose([*geometry, *to_floats, library.Normalize(MEAN, STD)])


def drain(loader: Any) -> None:
    for _images, _labels in loader:
        pass


def ours(root: Path, cache: Path | None) -> Job:
    dataset = datasets.ImageFolder(root, augmentation(transforms, transforms.ToTensor()), cache=cache)
    dataset.samples = one_epoch_of(dataset.samples)
    return partial(drain, DataLoader(dataset, BATCH, shuffle=True))


def torchvision(root: Path, version: int, workers: int) -> Job:
    import torch
    import torchvision
    from torchvision.transforms import v2

    start_workers_as_a_script_would("torchvision")
    warnings.filterwarnings("ignore", "This DataLoader will create")  # More workers than cores is sometimes best.
    if version == 1:
        v1 = torchvision.transforms
        dataset = torchvision.datasets.ImageFolder(root, augmentation(v1, v1.ToTensor()))
    else:  # Its quickest way: uint8 tensors from its own decoder.
        transform = augmentation(v2, v2.ToDtype(torch.float32, scale=True))
        dataset = torchvision.datasets.ImageFolder(
            root, transform, loader=partial(torchvision.io.decode_image, mode="RGB")
        )
    dataset.samples = one_epoch_of(dataset.samples)
    loader = torch.utils.data.DataLoader(dataset, BATCH, True, num_workers=workers, persistent_workers=workers > 0)
    return partial(drain, loader)


def dali(root: Path, crop_first: bool) -> Job:
    """`crop_first` decodes only the crop. The pipeline is not asynchronous, or it would work through others' turns."""
    from nvidia.dali import fn, pipeline_def, types

    paths, labels = zip(*one_epoch_of(datasets.ImageFolder(root).samples), strict=True)

    @pipeline_def(batch_size=BATCH, num_threads=free_cores(), device_id=None, exec_async=False, exec_pipelined=False)
    def graph() -> Any:
        files, targets = fn.readers.file(files=list(paths), labels=list(labels), random_shuffle=True)
        if crop_first:
            images = fn.resize(fn.decoders.image_random_crop(files, output_type=types.RGB), size=(224, 224))
        else:
            images = fn.random_resized_crop(fn.decoders.image(files, output_type=types.RGB), size=(224, 224))
        mean, std = ([255 * value for value in values] for values in (MEAN, STD))
        return fn.crop_mirror_normalize(images, mean=mean, std=std, mirror=fn.random.coin_flip()), targets

    pipeline = graph()
    return lambda: drain(pipeline.run() for _ in range(EPOCH // BATCH))


def peers(root: Path) -> dict[str, Contender]:
    found: dict[str, Contender] = {}
    for version in 1, 2:
        for workers in sorted({0, free_cores(), free_cores() * 3 // 2}):
            found[f"torchvision v{version}, {workers} workers"] = partial(torchvision, root, version, workers)
    if importlib.util.find_spec("nvidia") and importlib.util.find_spec("nvidia.dali"):
        found |= {"DALI": partial(dali, root, False), "DALI, decoding the crop": partial(dali, root, True)}
    else:
        print("DALI is not installed, so torchvision is the only peer.")
    return found


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        if not (root := resolve_root(None) / "photos").is_dir():
            print(f"There is no {root}, so the photographs are synthetic.")
            root = make_photographs(Path(scratch, "photos"))
        rivals = peers(root)
        targets = {"flowvision": (None, 1.4), "flowvision, cached": (Path(scratch, "cache"), 4)}
        seconds = race({**{name: partial(ours, root, cache) for name, (cache, _) in targets.items()}, **rivals})
    for name, (cache, target) in targets.items():
        workload = f"{EPOCH} photographs{' from the cache' if cache else ''}"
        report(workload, {each: seconds[each] for each in (name, *rivals)}, name, target)


if __name__ == "__main__":
    main()
