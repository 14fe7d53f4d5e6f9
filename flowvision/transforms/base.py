"""A transform draws one row of parameters for each image, then applies them. One image is a batch of one.

Each says beforehand how many uniform numbers an image needs. So a whole pipeline draws once, and from there on is a
pure function of the pixels and those numbers.
"""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, TypeGuard

import numpy as np

from flowdata import draws
from flowvision.transforms.forms import FloatPixels, unpack, unpack_mask
from flowvision.transforms.planes import Pixels, Rows, is_picture, namespace, shape_of, size_of, unbuffered

_OURS: set[type] = set()


class Transform:
    """A subclass gives `apply`, and if it is random, `columns` and `draw`."""

    keeps_shape = True
    """Whether a result has the shape and type of its input."""
    float_pixels: FloatPixels = "refused"

    def __init_subclass__(cls) -> None:
        if cls.__module__.startswith(f"{__package__}."):
            _OURS.add(cls)
        elif "get_params" in vars(cls) and (cls.forward, cls.__call__) == (Transform.forward, Transform.__call__):
            raise TypeError(
                f"{cls.__name__}: transforms draw for whole batches, and would never call this get_params. "
                "Override forward(self, img) too, and call it there"
            )

    @property
    def columns(self) -> int:
        """How many uniform numbers an image needs."""
        return 0

    @property
    def takes_batches(self) -> bool:
        """Whether images of one shape are sure to give arrays of one shape."""
        return True

    @property
    def is_pure(self) -> bool:
        """Whether `draw` and `apply` do the whole job. They cannot if someone else's code is to be called."""
        return True

    def draw(self, uniform: Rows, size: tuple[int, int]) -> Any:
        """Turn (N, columns) numbers in [0, 1) into parameters for images of this height and width."""
        return None

    def rows_read(self, drawn: Any, size: tuple[int, int]) -> range:
        """The rows that one image's result depends on. A decoder can leave out the others."""
        return range(size[0])

    def apply(self, pixels: Pixels, drawn: Any) -> Pixels:
        """Return the transformed pixels, and leave these as they are."""
        raise NotImplementedError(f"{type(self).__name__} has no apply(pixels, drawn)")

    def apply_to_mask(self, mask: Pixels, drawn: Any) -> Pixels:
        """A transform that moves pixels moves the mask's too, without mixing their values."""
        return mask

    def forward(self, images: Any, mask: Any = None) -> Any:
        name = type(self).__name__
        if isinstance(images, tuple | list) and images:
            if mask is not None:
                raise TypeError(f"{name}: with mask=, pass the images alone, not in a {type(images).__name__}")
            _check_labels(name, images)
            parts = [Transform.forward(self, images[0]), *images[1:]]
            return parts if isinstance(images, list) else tuple(parts)
        pixels, form = unpack(name, images, self.float_pixels)
        mask, mask_form = (None, None) if mask is None else unpack_mask(name, mask, pixels, form.batched)
        with unbuffered() if form.batched else nullcontext():
            drawn = self.draw(uniform_for(pixels, self.columns), size_of(pixels))
            pixels, mask = self.apply(pixels, drawn), None if mask is None else self.apply_to_mask(mask, drawn)
        return form.pack(pixels) if mask_form is None else (form.pack(pixels), mask_form.pack(mask))

    def __call__(self, images: Any, *labels: Any, mask: Any = None) -> Any:
        """Take a PIL image, an array of one image, or a batch. With a mask, return (images, mask).

        Labels that come with the images, as further arguments or in one list, come back with them.
        """
        given = (images, *labels) if labels else images
        return self.forward(given) if mask is None else self.forward(given, mask)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{name}={value!r}' for name, value in vars(self).items())})"


class Staged(Transform):
    """Draws as it goes, since one stage decides what the next is given. A mask goes the same way by itself."""

    def draw(self, uniform: Rows, size: tuple[int, int]) -> Rows:
        return uniform

    def apply(self, pixels: Pixels, drawn: Rows) -> Pixels:
        return self.run(pixels, drawn, is_mask=False)

    def apply_to_mask(self, mask: Pixels, drawn: Rows) -> Pixels:
        return self.run(mask, drawn, is_mask=True)

    def run(self, pixels: Pixels, uniform: Rows, is_mask: bool) -> Pixels:
        raise NotImplementedError


def is_ours(transform: object) -> TypeGuard[Transform]:
    """Say whether `draw` and `apply` may stand in for a call. A user's subclass may have changed what a call does."""
    return type(transform) in _OURS and isinstance(transform, Transform) and transform.is_pure


def takes_batches(transform: object) -> bool:
    """Whether only our code would run, and one call on a batch gives the stacked results of a call on each image."""
    return is_ours(transform) and transform.takes_batches


def uniform_for(pixels: Pixels | None, columns: int) -> Rows:
    """Return the next numbers of these images' streams, or of one image's."""
    count = 1 if pixels is None or is_picture(pixels) else len(pixels)
    return draws.current(count).uniform(columns) if columns else np.empty((count, 0))


def between(uniform: Rows, bounds: Any) -> Rows:
    spread: Rows = bounds[0] + uniform * (bounds[1] - bounds[0])
    return spread


def below(uniform: Rows, limit: Any) -> Rows:
    """Return integers from 0 up to, and not including, `limit`."""
    integers: Rows = (uniform * limit).astype(np.intp)
    return integers


def generator_of(uniform: float) -> np.random.Generator:
    """Return a generator that follows from one draw, for more numbers than can be counted beforehand."""
    return np.random.default_rng(int(uniform * 2**53))


def branch(name: str, pixels: Pixels, choices: Rows, change: Callable[[int, Pixels, Any], Pixels]) -> Pixels:
    """Group the images by choice, call `change(choice, group, rows)` on each, and put the results back in order."""
    distinct = sorted(set(choices.tolist()))
    if len(distinct) == 1:
        return change(distinct[0], pixels, slice(None))
    xp, groups = namespace(pixels), [np.flatnonzero(choices == choice) for choice in distinct]
    parts = [change(choice, pixels[xp.asarray(rows)], rows) for choice, rows in zip(distinct, groups, strict=True)]
    if len(kinds := {f"{part.dtype} {shape_of(part)[1:]}" for part in parts}) > 1:
        raise ValueError(f"{name}: the results, {sorted(kinds)}, do not make one batch. Transform each image by itself")
    out = xp.empty((len(choices), *parts[0].shape[1:]), parts[0].dtype)
    for part, rows in zip(parts, groups, strict=True):
        out[xp.asarray(rows)] = part
    return out


def _check_labels(name: str, given: Any) -> None:
    """Refuse a second image or a mask, which would silently be left behind."""
    pixels, form = unpack(name, given[0], "allowed")
    for other in given[1:]:
        shape = tuple(getattr(other, "shape", ()))[form.batched :]
        if is_picture(other) or size_of(pixels) in (shape[:2], shape[-2:]):
            raise TypeError(f"{name}: expected images and labels, got two sets of images. Stack them, or use mask=")
