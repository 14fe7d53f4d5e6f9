"""MixUp and CutMix blend each image of a batch with the one before it, and their labels to match."""

from collections.abc import Callable
from typing import Any

import numpy as np

from flowdata.arrays import fields, map_leaves
from flowvision.transforms.base import Transform, below, generator_of, uniform_for
from flowvision.transforms.boxes import paste_boxes, spans_of
from flowvision.transforms.forms import array_of, is_array, like, unpack
from flowvision.transforms.planes import Array, Rows, floats_of, namespace, per_image, rounded_like, unbuffered

__all__ = ["CutMix", "MixUp"]

_PAIRS = (slice(1, None), slice(None, -1)), (slice(None, 1), slice(-1, None))  # A roll, with no copy.
_TINY = 4096  # Up to this many values in an image, a pass over all of them costs less than a call for its box.


class _Mixing(Transform):
    is_pure = False  # They need the labels, and a whole batch.

    def __init__(
        self, *, alpha: float = 1.0, num_classes: int | None = None, labels_getter: str | Callable[..., Any] = "default"
    ) -> None:
        if not alpha > 0:
            raise ValueError(f"{type(self).__name__}: alpha must be above zero, got {alpha}")
        if not (callable(labels_getter) or labels_getter == "default"):
            raise ValueError(f"{type(self).__name__}: labels_getter is 'default' or a function, got {labels_getter!r}")
        self.alpha, self.num_classes, self.labels_getter = alpha, num_classes, labels_getter

    def mix(self, planes: Array, shares: Rows, uniform: Rows) -> tuple[Array, Rows]:
        """Return the mixed images, of which `shares` should be their own, and the shares that really are."""
        raise NotImplementedError

    def forward(self, images: Any, mask: Any = None) -> Any:
        name, batch = type(self).__name__, images
        labels = self.labels_getter(batch) if callable(self.labels_getter) else _find_labels(batch)
        found: list[Any] = []
        map_leaves(lambda leaf: found.append(leaf) if getattr(leaf, "ndim", 0) == 4 else None, batch)
        if len(found) != 1 or not is_array(labels) or mask is not None:
            raise TypeError(
                f"{name}: expected one batch of images and its labels, and no mask. Call it as mix(images, labels), "
                "or give it to the loader as batch_transform"
            )
        planes, form = unpack(name, found[0])
        targets = self._probabilities(array_of(name, labels), len(planes))
        uniform = uniform_for(planes, 3)
        shares = generator_of(uniform[0, 0]).beta(self.alpha, self.alpha, len(planes))
        with unbuffered():
            planes, shares = self.mix(planes, shares, uniform[:, 1:])
        xp = namespace(targets)
        own = xp.asarray(shares[:, None], targets.dtype)
        mixed = {
            id(found[0]): form.pack(planes),
            id(labels): like(own * targets + (1 - own) * xp.roll(targets, 1, 0), labels),
        }
        return map_leaves(lambda leaf: mixed.get(id(leaf), leaf), batch)

    def _probabilities(self, labels: Array, count: int) -> Array:
        name, xp, classes = type(self).__name__, namespace(labels), self.num_classes
        if labels.ndim == 2 and len(labels) == count and classes in (None, labels.shape[1]):
            return labels if labels.dtype.kind == "f" else labels.astype(np.float32)
        if labels.shape != (count,) or labels.dtype.kind not in "iu":
            raise ValueError(
                f"{name}: expected {count} class numbers, or ({count}, {classes or 'classes'}) probabilities, got "
                f"{labels.dtype} {labels.shape}"
            )
        if classes is None:
            raise ValueError(f"{name}: class numbers need num_classes, as in {name}(num_classes=10)")
        if not 0 <= (least := int(labels.min())) <= (most := int(labels.max())) < classes:
            raise ValueError(f"{name}: expected class numbers from 0 to {classes - 1}, got {least} to {most}")
        return (labels[:, None] == xp.arange(classes)).astype(np.float32)


class MixUp(_Mixing):
    """Blends whole images, each by its own share from Beta(alpha, alpha)."""

    def mix(self, planes: Array, shares: Rows, uniform: Rows) -> tuple[Array, Rows]:
        floats = planes if planes.dtype in (np.float32, np.float64) else floats_of(planes)
        out = namespace(planes).empty_like(floats)
        for own, other in _PAIRS:
            part = namespace(planes).subtract(floats[own], floats[other], out=out[own])
            part *= per_image(shares[own], part)
            part += floats[other]
        return rounded_like(out, planes), shares


class CutMix(_Mixing):
    """Pastes in a box from the other image, each with its own place and an area from Beta(alpha, alpha)."""

    def mix(self, planes: Array, shares: Rows, uniform: Rows) -> tuple[Array, Rows]:
        size = np.array(planes.shape[2:])
        centres, reach = below(uniform, size), below(np.sqrt(1 - shares)[:, None] / 2, size)
        corners = np.maximum(centres - reach, 0)
        sides = np.minimum(centres + reach, size) - corners
        return _with_boxes_swapped(planes, np.hstack([corners, sides])), 1 - sides[:, 0] * sides[:, 1] / size.prod()


def _with_boxes_swapped(planes: Array, boxes: Rows) -> Array:
    count, channels, height, width = planes.shape
    if not isinstance(planes, np.ndarray) or channels * height * width > _TINY or not planes.flags.c_contiguous:
        return paste_boxes(planes, boxes, planes, np.arange(count) - 1)
    down, across = spans_of(boxes, (height, width))
    inside = down.repeat(width, 1) & across.repeat(height, 0).reshape(count, -1)  # Broadcasting has short loops.
    out, inside = planes.copy(), inside.reshape(count, 1, height, width)
    for own, other in _PAIRS:
        np.copyto(out[own], planes[other], where=inside[own])
    return out


def _find_labels(batch: Any) -> Any:
    """Return the second item of a pair, or the entry with "label" in its key."""
    if isinstance(batch, tuple | list) and len(batch) > 1:
        return batch[1] if is_array(batch[1]) else _find_labels(batch[1])
    entries = {str(key).lower(): value for key, value in (fields(batch) or {}).items()}
    return entries.get("labels", next((value for key, value in entries.items() if "label" in key), None))
