"""Image files become a batch by the quickest way that keeps the user's code in the calling thread.

Every way gives exactly what reading the samples one by one gives.
"""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from flowdata import draws, recycling
from flowdata.collate import LARGE_BYTES, Collator
from flowvision.datasets.decode import Pixels
from flowvision.datasets.threads import Threads
from flowvision.transforms.each import apply_to_parts

Load = Callable[..., Pixels]
"""Has the signature of `decode`."""

_SMALL = 64 * 64 * 3  # Up to this many values, an image's pixels cost less than the Python around them.


class BatchMaker:
    """Remembers what a dataset's batches were like, to choose the way for the next."""

    def __init__(self) -> None:
        self._threads = Threads()
        self._small = True

    def through_ours(self, transform: Any, load: Load, paths: Sequence[str]) -> Any:
        """Return the images as one array, or NotImplemented if they come out in different shapes."""
        stack = _stack_if_small(load, paths) if self._small else None
        if stack is None:
            self._small = False
            return apply_to_parts(transform, lambda row, part: load(paths[row], part), len(paths), self._threads.map)
        images = transform(stack)
        self._small = images[0].size <= _SMALL
        return images

    def through_any(
        self, make_sample: Callable[[Any, Any], Any], load: Load, paths: Sequence[str], labels: Sequence[Any]
    ) -> Any:
        """Return the collated `make_sample(PIL image, label)`, which runs here while threads decode."""
        from PIL import Image

        images = self._threads.ahead(lambda path: Image.fromarray(load(path)), paths)
        collator, samples = Collator(len(paths), recycling.empty), []
        with contextlib.closing(images), draws.current(len(paths)).active() as scope:
            for scope.row, (image, label) in enumerate(zip(images, labels, strict=True)):
                sample = make_sample(image, label)
                samples.append(collator.place(sample) if getattr(sample[0], "nbytes", 0) >= LARGE_BYTES else sample)
        return collator.collate(samples)


def _stack_if_small(load: Load, paths: Sequence[str]) -> Pixels | None:
    images: list[Pixels] = []
    for image in map(load, paths):
        images.append(image)
        if image.size > _SMALL or image.shape != images[0].shape:
            return None
    return np.array(images)
