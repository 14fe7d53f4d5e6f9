"""Fine-tune a ResNet on your own images, by AdamW on a one-cycle schedule.

FOLDER has a folder of images for each class. Or it has train/, and perhaps val/, which each have such folders.
"""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

import flowcore as flow
from flowcore import distributed, optim
from flowdata import Subset
from flowvision import datasets, models, transforms
from flowvision.datasets.listing import class_folders
from recipes import harness
from recipes.harness.ranks import stop_if_any
from recipes.harness.text import file_error, printable

PRETRAINED = {"resnet18": "timm/resnet18.a1_in1k", "resnet50": "timm/resnet50.a1_in1k"}
IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
TRAINING_FOLDERS = ("train", "training")
VALIDATION_FOLDERS = ("val", "valid", "validation", "eval", "test", "testing")


def main(argv: Sequence[str] | None = None) -> None:
    parser = harness.parser(__doc__, epochs=10, batch_size=32, lr=0.001)
    add = parser.add_argument
    add("folder", type=Path, metavar="FOLDER", help="the images")
    add("--model", choices=list(PRETRAINED), default="resnet18", help="the network (default: resnet18)")
    add("--weights", help="a file or a Hugging Face name, or 'none' for a fresh model (default: timm's, from ImageNet)")
    add("--freeze", action="store_true", help="train only the last layer, by default with --lr 0.01")
    add("--image-size", type=harness.at_least(32), default=224, help="the side of the model's input (default: 224)")
    add("--val-share", type=harness.positive(float), default=0.2, help="held out, with no val/ (default: 0.2)")
    if parser.parse_args(argv).freeze:
        parser.set_defaults(lr=0.01)
    options = harness.start(parser, argv)
    if options.val_share >= 1:
        parser.error(f"argument --val-share: expected a number below 1, got {options.val_share}")
    if options.freeze and options.weights == "none":
        parser.error("--freeze would keep a fresh model's random features: leave it out, or give --weights")
    folder = options.folder.expanduser()
    if options.out and options.out.expanduser().resolve().parent.is_relative_to(folder.resolve()):
        parser.error(f"--out {options.out} is inside {folder}, where it could count as images: put it elsewhere")
    if not folder.is_dir():
        parser.error(f"{folder} is not a folder: expected one that has a folder of images for each class")

    size = options.image_size
    preprocessing = harness.Preprocessing(size, IMAGENET_MEAN, IMAGENET_STD, resize=round(size / 0.875))
    augmentation = [transforms.RandomResizedCrop(size, scale=(0.4, 1)), transforms.RandomHorizontalFlip()]
    weights = None if options.weights == "none" else options.weights or PRETRAINED[options.model]
    reason = None
    try:
        classes, train, valid = read_folder(folder, options.val_share, options.seed)
        model = getattr(models, options.model)(weights=weights, num_classes=len(classes)).to(options.device)
    except (OSError, ValueError, RuntimeError, ImportError) as error:
        reason = str(error)
    stop_if_any(reason)
    harness.say(f"{len(classes)} classes: {printable(', '.join(classes[:10]))}{', ...' * (len(classes) > 10)}")
    harness.say(f"{len(train)} training and {len(valid)} validation images")
    if not options.resume:
        require_readable(train, valid)
    train = train.with_transform(transforms.Compose([*augmentation, *preprocessing.to_tensor().transforms]))
    valid = valid.with_transform(preprocessing.transform())

    model.requires_grad_(not options.freeze)
    model.fc.requires_grad_(True)
    optimizer = optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=options.lr)
    # A last batch of one image would give a batch norm nothing to go on.
    options.batch_size = min(options.batch_size, len(train))
    if size == 32 and not options.freeze and options.batch_size < 2 * distributed.get_world_size():
        harness.stop("at --image-size 32, a batch norm needs two images on each rank: raise that or --batch-size")
    steps = options.epochs * (len(train) // options.batch_size)
    schedule = optim.lr_scheduler.OneCycleLR(optimizer, options.lr, steps)
    card = harness.Card(options.model, classes, preprocessing)
    harness.fit(model, optimizer, train, valid, options, card, schedule=schedule, drop_last=True)


def read_folder(folder: Path, val_share: float, seed: int) -> tuple[list[str], Subset[Any], Subset[Any]]:
    """Return the classes, the training images and the validation images."""
    # A class may be called "train" too. A split holds classes, and lies alone or beside another split.
    folders = class_folders(str(folder))
    splits = {name.lower(): paths[0] for name, paths in folders.items() if class_folders(paths[0])}
    names = {name.lower() for name in folders}
    training = [splits[name] for name in TRAINING_FOLDERS if name in splits]
    is_split = training and (len(names) == 1 or not names.isdisjoint(VALIDATION_FOLDERS))
    images = datasets.ImageFolder(training[0] if is_split else folder)
    if len(images.classes) < 2:
        raise ValueError(f"{images.root} has only the class folder {images.classes[0]!r}: expected two or more")
    if is_split and (found := [splits[name] for name in VALIDATION_FOLDERS if name in splits]):
        if unknown := [name for name in class_folders(found[0]) if name not in images.classes]:
            raise ValueError(f"{found[0]} has classes that {images.root} lacks: {', '.join(unknown)}. Rename them")
        valid = datasets.ImageFolder(found[0], class_to_idx=images.class_to_idx)
        return images.classes, Subset(images, range(len(images))), Subset(valid, range(len(valid)))
    held_out = stratified(np.array(images.targets), val_share, seed)
    if not held_out.any():
        raise ValueError(f"each class in {images.root} has one image, which leaves none for validation: add more")
    return images.classes, Subset(images, np.flatnonzero(~held_out)), Subset(images, np.flatnonzero(held_out))


def require_readable(*splits: Any) -> None:
    """Name all broken files before training starts, since a run cannot be resumed once one has been removed."""

    def fault(path: str) -> str | None:
        try:
            datasets.default_loader(path)
        except OSError as error:
            return file_error(error)
        return None

    paths = [split.dataset.samples[index][0] for split in splits for index in split.indices]
    with ThreadPoolExecutor(flow.get_num_threads()) as pool:
        mine = list(filter(None, pool.map(fault, paths[distributed.get_rank() :: distributed.get_world_size()])))
    if faults := sorted(text for texts in distributed.gather_objects(mine) for text in texts):
        harness.stop(
            "\n".join([*faults, f"{len(faults)} of {len(paths)} files cannot be read: replace or remove them"])
        )


def stratified(labels: np.ndarray, share: float, seed: int) -> np.ndarray:
    """Mark that share of each class: at least one image, but never its last."""
    rng, marked = np.random.default_rng(seed), np.zeros(len(labels), bool)
    for members in np.split(labels.argsort(kind="stable"), np.bincount(labels).cumsum()[:-1]):
        count = min(max(1, round(share * len(members))), len(members) - 1)
        marked[rng.permutation(members)[:count]] = True
    return marked


if __name__ == "__main__":
    main()
