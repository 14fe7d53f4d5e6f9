"""Image files and folders for the tests."""

import numpy as np
from PIL import Image


def pixels(seed, height=12, width=20):
    return np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)


def save(path, array, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(array).save(path, **options)
    return path


def fill(root, *names, **size):
    """Save a different image under each name."""
    for seed, name in enumerate(names):
        save(root / name, pixels(seed, **size))
    return root


def pets(root, each=4, ending="png", **size):
    return fill(root, *(f"{kind}/{i}.{ending}" for kind in ("cat", "dog", "eel") for i in range(each)), **size)


def by_pillow(path):
    with Image.open(path) as image:
        return np.asarray(image.convert("RGB"))
