"""One batch from images of different sizes, each loaded, transformed and written into its row by one task."""

import threading
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from flowdata import draws
from flowvision.transforms.base import Images, takes_batches
from flowvision.transforms.containers import merged, run_in_turn
from flowvision.transforms.pixels import ToTensor
from flowvision.transforms.planes import interleave


def apply_to_each(
    transform: Any,
    load: Callable[[int], NDArray[np.uint8]],
    count: int,
    map: Callable[[Callable[[int], bool], range], Iterable[bool]] = map,
) -> Any:
    """Return `transform(load(row))` for each of `count` rows, stacked, or NotImplemented if they differ in shape.

    `transform` must satisfy `takes_batches`. `load` gives a uint8 (H, W, C) array, which is only read. `map` may be a
    thread pool's: the draws are made here, beforehand, so the result does not depend on it.
    """
    if not takes_batches(transform):
        raise TypeError(f"apply_to_each: expected a transform for which takes_batches is true, got {transform!r}")
    steps, columns = merged([transform]), transform.columns
    uniform = draws.current(count).uniform(columns) if columns else np.empty((count, 0))
    to_floats = last if isinstance(last := steps[-1], ToTensor) else None
    if to_floats:
        steps.pop()
    batches: list[NDArray[Any]] = []
    lock = threading.Lock()

    def fill(row: int) -> bool:
        planes = load(row).view(np.ndarray).transpose(2, 0, 1)[None]
        result = run_in_turn(steps, Images(planes), uniform[row : row + 1]).pixels
        if not to_floats and result.dtype == np.uint8:
            result = interleave(result)
        with lock:  # Only a result tells the shape of the batch.
            if not batches:
                batches.append(np.empty((count, *result.shape[1:]), np.float32 if to_floats else result.dtype))
        out = batches[0][row : row + 1]
        if out.shape != result.shape:
            return False
        if to_floats:
            to_floats.write(result, out)
        else:
            out[...] = result
        return True

    fitted = list(map(fill, range(count)))
    return batches[0] if batches and all(fitted) else NotImplemented
