"""One row for each transform, and for each option that takes another path. Every test of the table runs them all.

A row makes its transform from a namespace, which is ours or torchvision's.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from PIL import Image

from flowdata.draws import draws_at
from flowdata.seeding import Place


class Row(NamedTuple):
    make: Callable
    moves: bool = False
    """It only moves pixels, or is told to interpolate by the nearest."""
    floats: bool = True
    """It takes floats as well as bytes."""


TABLE = {
    "ToTensor": Row(lambda T: T.ToTensor(), floats=False),
    "Normalize": Row(lambda T: T.Compose([T.ToTensor(), T.Normalize([0.4], [0.3])]), floats=False),
    "Resize": Row(lambda T: T.Resize(11)),
    "Resize up, bicubic": Row(lambda T: T.Resize((31, 40), T.InterpolationMode.BICUBIC)),
    "Resize nearest": Row(lambda T: T.Resize((9, 35), T.InterpolationMode.NEAREST_EXACT), moves=True),
    "CenterCrop": Row(lambda T: T.CenterCrop((13, 29)), moves=True),
    "Pad": Row(lambda T: T.Pad((1, 2, 3, -4)), moves=True),
    "Pad reflect": Row(lambda T: T.Pad((3, 2), padding_mode="reflect"), moves=True),
    "RandomCrop": Row(lambda T: T.RandomCrop(16, padding=4), moves=True),
    "RandomCrop if needed": Row(lambda T: T.RandomCrop((26, 9), pad_if_needed=True, padding_mode="edge"), moves=True),
    "RandomResizedCrop": Row(lambda T: T.RandomResizedCrop(12)),
    "RandomResizedCrop nearest": Row(
        lambda T: T.RandomResizedCrop((7, 15), interpolation=T.InterpolationMode.NEAREST_EXACT), moves=True
    ),
    "RandomHorizontalFlip": Row(lambda T: T.RandomHorizontalFlip(), moves=True),
    "RandomVerticalFlip": Row(lambda T: T.RandomVerticalFlip(0.3), moves=True),
    "RandomRotation": Row(lambda T: T.RandomRotation((-20, 70)), moves=True),
    "RandomRotation bilinear": Row(lambda T: T.RandomRotation(40, T.InterpolationMode.BILINEAR, center=(5, 9), fill=1)),
    "RandomAffine": Row(lambda T: T.RandomAffine(20, (0.1, 0.3), (0.7, 1.2), (-5, 20, 0, 10)), moves=True),
    "RandomAffine upright": Row(lambda T: T.RandomAffine(0, (0.2, 0.1), (1.5, 1.5)), moves=True),
    "ColorJitter": Row(lambda T: T.ColorJitter(0.4, (0.2, 1.1), 1.5, 0.2)),
    "Grayscale": Row(lambda T: T.Grayscale()),
    "Grayscale 3": Row(lambda T: T.Grayscale(3)),
    "RandomGrayscale": Row(lambda T: T.RandomGrayscale(0.4)),
    "GaussianBlur": Row(lambda T: T.GaussianBlur((3, 7))),
    "RandomErasing": Row(lambda T: T.Compose([T.ToTensor(), T.RandomErasing(0.7, ratio=(0.2, 1.5))]), floats=False),
    "RandomErasing noise": Row(lambda T: T.Compose([T.ToTensor(), T.RandomErasing(value="random")]), floats=False),
    "RandomApply": Row(lambda T: T.RandomApply([T.RandomRotation(50), T.RandomVerticalFlip()], 0.7), moves=True),
    "RandomChoice": Row(lambda T: T.RandomChoice([T.GaussianBlur(3), T.ColorJitter(0.9)], [1, 3])),
    "RandAugment": Row(lambda T: T.RandAugment(3, 15)),
    "TrivialAugmentWide": Row(lambda T: T.TrivialAugmentWide()),
    "Compose": Row(
        lambda T: T.Compose([T.RandomCrop((20, 24), 4), T.Compose([T.RandomHorizontalFlip(), T.RandomVerticalFlip()])]),
        moves=True,
    ),
}


def streams(count, seed=0):
    """Return draws that are the same each time."""
    return draws_at(Place(seed, 0, 0), count, "test", lambda: 0)


def on_batch(transform, batch, seed=0, **options):
    with streams(len(batch), seed).active():
        return transform(batch, **options)


def on_each(transform, images, seed=0):
    with streams(len(images), seed).active() as scope:
        return [transform(images[scope.row]) for scope.row in range(len(images))]


def noise(*shape, seed=0):
    return np.random.default_rng(seed).integers(0, 256, shape, np.uint8)


def picture(pixels):
    return Image.fromarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels)


def floats(pixels):
    return np.ascontiguousarray(np.moveaxis(pixels, -1, -3), np.float32) / 255
