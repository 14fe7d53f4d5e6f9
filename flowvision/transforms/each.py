"""One batch from images of different sizes.

A large image is loaded, transformed and written into its row by one task, while it is still in the cache. Small ones,
on which Python would be most of the work, wait to go together with the others of their size.
"""

import threading
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from flowdata import draws, recycling
from flowvision.transforms.base import Images, Transform, takes_batches
from flowvision.transforms.containers import merged, run_in_turn
from flowvision.transforms.pixels import ToTensor
from flowvision.transforms.planes import Array, Rows, interleave, is_large, unbuffered

Map = Callable[[Callable[[int], None], range], Iterable[None]]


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


def apply_to_parts(transform: Transform, load: Callable[[int, Any], NDArray[np.uint8]], count: int, map: Map) -> Any:
    """As `apply_to_each`, but `load` is also given a function from the image's size to the rows that will be read."""
    batch = _Batch(transform, count)
    small: dict[tuple[int, ...], dict[int, NDArray[np.uint8]]] = {}

    def fill(row: int) -> None:
        image = np.asarray(load(row, partial(batch.rows_read, row)))
        planes = image.transpose(2, 0, 1)[None]
        if is_large(planes):
            batch.fill(slice(row, row + 1), planes)
        else:
            small.setdefault(image.shape, {})[row] = image

    for _ in map(fill, range(count)):
        pass
    for images in small.values():
        rows = sorted(images)
        planes = np.stack([images[row] for row in rows]).transpose(0, 3, 1, 2)
        with unbuffered():
            batch.fill(slice(None) if len(rows) == count else np.array(rows), planes)
    return NotImplemented if batch.is_ragged or batch.values is None else batch.values


class _Batch:
    def __init__(self, transform: Transform, count: int) -> None:
        self._steps, columns = merged([transform]), transform.columns
        self._uniform = draws.current(count).uniform(columns) if columns else np.empty((count, 0))
        self._lock = threading.Lock()
        self.values: NDArray[Any] | None = None
        self.is_ragged = False

    def rows_read(self, row: int, size: tuple[int, int]) -> range:
        first = self._steps[0]
        return first.rows_read(self._uniform[row : row + 1, : first.columns], size)

    def fill(self, rows: slice | Rows, planes: Array) -> None:
        """Transform the images of these rows. A final conversion to floats writes straight into the batch."""
        last = self._steps[-1]
        to_floats = last if isinstance(last, ToTensor) and isinstance(rows, slice) else None
        result = run_in_turn(self._steps[:-1] if to_floats else self._steps, Images(planes), self._uniform[rows]).pixels
        if not to_floats and result.dtype == np.uint8:
            result = interleave(result)
        with self._lock:  # Only a result tells the shape of the batch.
            if self.values is None:
                shape = len(self._uniform), *result.shape[1:]
                self.values = recycling.empty(shape, np.float32 if to_floats else result.dtype)
        if self.values.shape[1:] != result.shape[1:]:
            self.is_ragged = True
        elif to_floats:
            to_floats.write(result, self.values[rows])
        else:
            self.values[rows] = result
