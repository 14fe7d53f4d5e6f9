"""Classify images with a checkpoint that a recipe saved, and print the likeliest classes of each."""

import argparse
import csv
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

import flowcore as flow
from flowcore import Tensor, nn
from flowdata import DataLoader
from flowvision import datasets, models
from flowvision.datasets.folder import IMG_EXTENSIONS
from flowvision.datasets.listing import labelled_files
from recipes import cifar_fast, harness
from recipes.harness.options import device
from recipes.harness.text import csv_cell, file_error, printable

Constructors = Mapping[str, Callable[..., nn.Module]]
Row = tuple[str, list[tuple[str, float]]]
"""A file, and its likeliest classes with their probabilities."""

MODELS: Constructors = {
    **{name: getattr(models, name) for name in models.__all__ if name.islower()},
    "airbench94": cifar_fast.Net,
}


def main(argv: Sequence[str] | None = None, constructors: Constructors = MODELS) -> None:
    """For a model of your own, pass its constructor under the name on its card."""
    parser = argparse.ArgumentParser("python -m recipes.predict", description=__doc__)
    add = parser.add_argument
    add("checkpoint", type=Path, metavar="CHECKPOINT", help="a file, or a run's folder, for its best")
    add("files", nargs="+", metavar="FILE", help="images, or folders to search for them")
    add("--top", type=harness.positive(int), default=3, help="classes for each image (default: 3)")
    add("--csv", action="store_true", help="print CSV, with a row for each image and class, instead of a table")
    add("--batch-size", type=harness.positive(int), default=32, help="images at a time (default: 32)")
    add("--device", type=device, help="cpu, cuda or cuda:N (default: CUDA where it works)")
    options = parser.parse_args(argv)

    try:
        model, card = load_model(options.checkpoint, constructors)
        paths = [path for given in options.files for path in find_images(given)]
    except (OSError, ValueError, RuntimeError) as error:
        sys.exit(printable(str(error)))
    loader: DataLoader[Any] = DataLoader(Images(paths, card.preprocessing), options.batch_size, skip_errors=OSError)
    rows = classify(model.to(options.device or flow.default_device()), loader, paths, card.classes, options.top)
    if options.csv:
        print_csv(rows)
    else:
        print_table(rows, paths, card.classes)
    if loader.skipped:
        errors = [file_error(error) for _, error in loader.skipped]
        sys.exit("\n".join([*errors, f"{len(errors)} of {len(paths)} files could not be read"]))


def load_model(checkpoint: str | Path, constructors: Constructors = MODELS) -> tuple[nn.Module, harness.Card]:
    """Return a checkpoint's model, on the CPU and in evaluation mode, and its card."""
    saved = harness.load_checkpoint(checkpoint)
    if saved["card"] is None:
        raise ValueError(f"{checkpoint} does not name its model and classes: give harness.fit a Card")
    card = harness.Card.from_json(saved["card"])
    if card.model not in constructors:
        raise ValueError(
            f"{checkpoint} holds a {card.model!r}, which is none of {', '.join(constructors)}. "
            f"Call recipes.predict.main(constructors={{{card.model!r}: YourModel}})"
        )
    model = constructors[card.model](num_classes=len(card.classes), **card.arguments)
    model.load_state_dict(saved["model"])
    return model.eval(), card


def find_images(path: str) -> list[str]:
    if not os.path.isdir(path):
        return [path]
    found = labelled_files(path, [""], lambda file: file.lower().endswith(IMG_EXTENSIONS))
    if not (files := [file for file, _ in found]):
        raise FileNotFoundError(f"found no file ending in {', '.join(IMG_EXTENSIONS)} in {path}")
    return files


class Images:
    """A sample is an image, and its number, which tells what is left of a batch when some cannot be read."""

    def __init__(self, paths: Sequence[str], preprocessing: harness.Preprocessing) -> None:
        self.paths, self.transform = paths, preprocessing.transform()

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> tuple[Any, int]:
        return self.transform(datasets.default_loader(self.paths[index])), index


class Probabilities(nn.Graph):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def build(self, images: Tensor) -> Any:
        return self.model(images).softmax(1)


def classify(
    model: nn.Module, batches: Iterable[Any], paths: Sequence[str], classes: Sequence[str], top: int
) -> Iterator[Row]:
    graph = Probabilities(model)
    for images, numbers in batches:
        for number, chances in zip(numbers, graph(images).numpy(), strict=True):
            yield paths[number], [(classes[n], chances[n]) for n in np.argsort(-chances, kind="stable")[:top]]


def print_csv(rows: Iterable[Row]) -> None:
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(["file", "rank", "class", "probability"])
    for path, guesses in rows:
        for rank, (name, chance) in enumerate(guesses, 1):
            writer.writerow([csv_cell(path), rank, csv_cell(name), f"{chance:.6f}"])


def print_table(rows: Iterable[Row], paths: Sequence[str], classes: Sequence[str]) -> None:
    path_width, class_width = (max(len(printable(name)) for name in names) for names in (paths, classes))
    for path, guesses in rows:
        cells = [f"{chance:6.1%} {printable(name):{class_width}}" for name, chance in guesses]
        print("  ".join([printable(path).ljust(path_width), *cells]).rstrip())


if __name__ == "__main__":
    main()
