"""Fine-tune a ResNet on your own images, by AdamW on a one-cycle schedule.

FOLDER has a folder of images for each class. Or it has train/, and perhaps val/, which each have such folders.
"""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from flowcore import optim
from flowdata import Subset
from flowvision import datasets, models, transforms
from flowvision.datasets.listing import class_folders
from recipes import harness
from recipes.harness.text import printable

PRETRAINED = {"resnet18": "timm/resnet18.a1_in1k", "resnet50": "timm/resnet50.a1_in1k"}
IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
VALIDATION_FOLDERS = ("val", "valid", "validation", "test")


def main(argv: Sequence[str] | None = None) -> None:
    parser = harness.parser(__doc__, epochs=10, batch_size=32, lr=0.001)
    add = parser.add_argument
    add("folder", type=Path, metavar="FOLDER", help="the images")
    add("--model", choices=list(PRETRAINED), default="resnet18", help="(default: resnet18)")
    add("--weights", help="a file or a Hugging Face name, or 'none' for a fresh model (default: timm's, from ImageNet)")
    add("--freeze", action="store_true", help="train only the last layer, by default with --lr 0.01")
    add("--image-size", type=harness.at_least(32), default=224, help="the side of the model's input (default: 224)")
    add("--val-share", type=harness.positive(float), default=0.2, help="of each class, with no val/ (default: 0.2)")
    if parser.parse_args(argv).freeze:
        parser.set_defaults(lr=0.01)
    options = harness.start(parser, argv)
    if options.val_share >= 1:
        parser.error(f"argument --val-share: expected a number below 1, got {options.val_share}")
    if options.freeze and options.weights == "none":
        parser.error("--freeze would keep a fresh model's random features: leave it out, or give --weights")

    size = options.image_size
    preprocessing = harness.Preprocessing(size, IMAGENET_MEAN, IMAGENET_STD, resize=round(size / 0.875))
    augmentation = [transforms.RandomResizedCrop(size, scale=(0.4, 1)), transforms.RandomHorizontalFlip()]
    weights = None if options.weights == "none" else options.weights or PRETRAINED[options.model]
    try:
        classes, train, valid = read_folder(options.folder.expanduser(), options.val_share, options.seed)
        model = getattr(models, options.model)(weights=weights, num_classes=len(classes)).to(options.device)
    except (OSError, ValueError, RuntimeError, ImportError) as error:
        sys.exit(str(error))
    harness.say(f"{len(classes)} classes: {printable(', '.join(classes[:10]))}{', ...' * (len(classes) > 10)}")
    harness.say(f"{len(train)} training and {len(valid)} validation images")
    train = train.with_transform(transforms.Compose([*augmentation, *preprocessing.to_tensor().transforms]))
    valid = valid.with_transform(preprocessing.transform())

    model.requires_grad_(not options.freeze)
    model.fc.requires_grad_(True)
    optimizer = optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=options.lr)
    # A last batch of one image would give a batch norm nothing to go on.
    options.batch_size = min(options.batch_size, len(train))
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
    is_split = "train" in splits and (len(names) == 1 or not names.isdisjoint(VALIDATION_FOLDERS))
    images = datasets.ImageFolder(splits["train"] if is_split else folder)
    if len(images.classes) < 2:
        raise ValueError(f"{images.root} has only the class folder {images.classes[0]!r}: expected two or more")
    if is_split and (found := [splits[name] for name in VALIDATION_FOLDERS if name in splits]):
        valid = datasets.ImageFolder(found[0], class_to_idx=images.class_to_idx)
        return images.classes, Subset(images, range(len(images))), Subset(valid, range(len(valid)))
    held_out = stratified(np.array(images.targets), val_share, seed)
    if not held_out.any():
        raise ValueError(f"each class in {images.root} has one image, which leaves none for validation: add more")
    return images.classes, Subset(images, np.flatnonzero(~held_out)), Subset(images, np.flatnonzero(held_out))


def stratified(labels: np.ndarray, share: float, seed: int) -> np.ndarray:
    """Mark that share of each class: at least one image, but never its last."""
    rng, marked = np.random.default_rng(seed), np.zeros(len(labels), bool)
    for members in np.split(labels.argsort(kind="stable"), np.bincount(labels).cumsum()[:-1]):
        count = min(max(1, round(share * len(members))), len(members) - 1)
        marked[rng.permutation(members)[:count]] = True
    return marked


if __name__ == "__main__":
    main()
