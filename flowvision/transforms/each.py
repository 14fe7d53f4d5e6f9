"""One batch from images of different sizes.

A large image is loaded, transformed and written into its row by one task, while it is still in the cache. Small ones,
on which Python would be most of the work, wait to go together with the others of their size.
"""

import threading
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from flowdata import draws, recycling
from flowvision.transforms.base import Transform, takes_batches
from flowvision.transforms.containers import merged, with_columns
from flowvision.transforms.pixels import ToTensor
from flowvision.transforms.planes import Array, Rows, interleave, is_large, unbuffered

Map = Callable[[Callable[[int], None], range], Iterable[None]]
Load = Callable[[int, Callable[[tuple[int, int]], range]], NDArray[np.uint8]]


def apply_to_each(
    transform: Any,
    load: Callable[[int], NDArray[np.uint8]],
    count: int,
    map: Map = map,
) -> Any:
    """Return `transform(load(row))` for each of `count` rows, stacked, or NotImplemented if they differ in shape.

    `transform` must satisfy `takes_batches`. `load` gives a uint8 (H, W, C) array, which is only read. `map` may be a
    thread pool's: the draws are made here, beforehand, so the result does not depend on it.
    """
    if not takes_batches(transform):
        raise TypeError(f"apply_to_each: expected a transform for which takes_batches is true, got {transform!r}")
    return apply_to_parts(transform, lambda row, _: load(row), count, map)


def apply_to_parts(transform: Transform, load: Load, count: int, map: Map) -> Any:
    """As `apply_to_each`, but `load` is also given a function from the image's size to the rows that will be read."""
    batch = _Batch(transform, load, count)
    for _ in map(batch.load, range(count)):
        pass
    for images in batch.small.values():
        rows = sorted(images)
        planes = np.stack([images[row] for row in rows]).transpose(0, 3, 1, 2)
        with unbuffered():
            batch.fill(slice(None) if len(rows) == count else np.array(rows), planes)
    return NotImplemented if batch.is_ragged or batch.values is None else batch.values


class _Batch:
    """Decoding empties the caches, so each call made for one image costs several times what it would in a loop."""

    def __init__(self, transform: Transform, load: Load, count: int) -> None:
        uniform = draws.current(count).uniform(columns) if (columns := transform.columns) else np.empty((count, 0))
        self._steps = list(with_columns(merged([transform]), uniform))
        self._load, self._count, self._lock = load, count, threading.Lock()
        self.small: dict[tuple[int, ...], dict[int, NDArray[np.uint8]]] = {}
        self.values: NDArray[Any] | None = None
        self.is_ragged = False

    def load(self, row: int) -> None:
        rows, (first, uniform), drawn = slice(row, row + 1), self._steps[0], {}

        def rows_read(size: tuple[int, int]) -> range:
            drawn[size] = first.draw(uniform[rows], size)
            return first.rows_read(drawn[size], size)

        image = np.asarray(self._load(row, rows_read))
        if not is_large(planes := image.transpose(2, 0, 1)[None]):
            self.small.setdefault(image.shape, {})[row] = image
        elif (parameters := drawn.get(image.shape[:2])) is not None:
            self.fill(rows, first.apply(planes, parameters), done=1)
        else:
            self.fill(rows, planes)

    def fill(self, rows: slice | Rows, planes: Array, done: int = 0) -> None:
        """Take these rows' images through the steps not yet `done`. A final ToTensor writes straight into the batch."""
        last = self._steps[-1][0]
        to_floats = last if isinstance(last, ToTensor) and isinstance(rows, slice) else None
        for step, uniform in self._steps[done : -1 if to_floats else None]:
            planes = step.apply(planes, step.draw(uniform[rows], planes.shape[2:]))
        if not to_floats and planes.dtype == np.uint8:
            planes = interleave(planes)
        with self._lock:  # Only a result tells the shape of the batch.
            if self.values is None:
                shape = self._count, *planes.shape[1:]
                self.values = recycling.empty(shape, np.float32 if to_floats else planes.dtype)
        if self.values.shape[1:] != planes.shape[1:]:
            self.is_ragged = True
        elif to_floats:
            to_floats.write(planes, self.values[rows])
        else:
            self.values[rows] = planes
