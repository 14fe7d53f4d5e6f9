"""Transforms made of other transforms, ours or anyone's."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from flowvision.transforms import foreign
from flowvision.transforms.arguments import numbers_of, probability_of
from flowvision.transforms.base import Staged, Transform, below, branch, is_ours, uniform_for
from flowvision.transforms.forms import FloatPixels
from flowvision.transforms.pixels import Normalize, ToNormalized, ToTensor
from flowvision.transforms.planes import Pixels, Rows, size_of

__all__ = ["Compose", "Lambda", "RandomApply", "RandomChoice"]

Step = Callable[[Any], Any]


class Lambda:
    """Calls a function on the image, or on the whole batch. A mask goes past it unchanged."""

    def __init__(self, lambd: Step) -> None:
        if not callable(lambd):
            raise TypeError(f"Lambda: expected a function, got {lambd!r}")
        self.lambd = lambd

    def __call__(self, images: Any, *, mask: Any = None) -> Any:
        result = foreign.call(self.lambd, images)
        return result if mask is None else (result, mask)

    def __repr__(self) -> str:
        return f"Lambda({self.lambd!r})"


class _Container(Staged):
    transforms: list[Any]

    def __init__(self, transforms: Iterable[Step]) -> None:
        name = type(self).__name__
        if not isinstance(transforms, Iterable):
            raise TypeError(f"{name}: expected a list of transforms, got {transforms!r}. Put it in square brackets")
        self.transforms = list(transforms)
        for step in self.transforms:
            if isinstance(step, type) or not callable(step):
                raise TypeError(f"{name}: expected transforms, such as ToTensor() with its brackets, got {step!r}")

    @property
    def is_pure(self) -> bool:
        return bool(self.transforms) and all(map(is_ours, self.transforms))

    @property
    def keeps_shape(self) -> bool:  # type: ignore[override]
        return all(step.keeps_shape for step in self.transforms)

    @property
    def takes_batches(self) -> bool:
        return all(step.takes_batches for step in self.transforms)


class Compose(_Container):
    """Applies transforms, ours or any other callables, in turn."""

    def __init__(self, transforms: Iterable[Step]) -> None:
        super().__init__(transforms)  # Python's error for Compose(a, b) then names this class.

    @property
    def columns(self) -> int:
        return _columns_of(self.transforms)

    @property
    def float_pixels(self) -> FloatPixels:  # type: ignore[override]
        first: Transform = self.transforms[0]
        return first.float_pixels

    def run(self, pixels: Pixels, uniform: Rows, is_mask: bool) -> Pixels:
        return _run_in_turn(merged(self.transforms), pixels, uniform, is_mask)

    def forward(self, images: Any, mask: Any = None) -> Any:
        return super().forward(images, mask) if self.is_pure else _call_in_turn(self.transforms, images, mask)

    def __repr__(self) -> str:
        return f"Compose({self.transforms})"


class _Choice(_Container):
    """Sends each image down one of several lists of transforms."""

    def branches(self) -> list[list[Any]]:
        raise NotImplementedError

    def choose(self, uniform: Rows) -> Rows:
        raise NotImplementedError

    @property
    def columns(self) -> int:
        return 1 + max(map(_columns_of, self.branches()))

    @property
    def takes_batches(self) -> bool:
        return super().takes_batches and self.keeps_shape

    def run(self, pixels: Pixels, uniform: Rows, is_mask: bool) -> Pixels:
        def run_branch(choice: int, group: Pixels, rows: Any) -> Pixels:
            return _run_in_turn(self.branches()[choice], group, uniform[rows, 1:], is_mask)

        return branch(type(self).__name__, pixels, self.choose(uniform[:, 0]), run_branch)

    def forward(self, images: Any, mask: Any = None) -> Any:
        if self.is_pure:
            return super().forward(images, mask)
        if getattr(images, "ndim", None) == 4:
            return foreign.one_by_one(self._call_one_branch, images, mask)
        return self._call_one_branch(images, mask)

    def _call_one_branch(self, images: Any, mask: Any = None) -> Any:
        return _call_in_turn(self.branches()[self.choose(uniform_for(None, 1)[0])[0]], images, mask)


class RandomApply(_Choice):
    """Applies all of the transforms with probability `p`, else none."""

    def __init__(self, transforms: Iterable[Step], p: float = 0.5) -> None:
        super().__init__(transforms)
        self.p = probability_of("RandomApply", p)

    def branches(self) -> list[list[Any]]:
        return [[], self.transforms]

    def choose(self, uniform: Rows) -> Rows:
        return (uniform < self.p).astype(np.intp)


class RandomChoice(_Choice):
    """Applies one of the transforms, picked by the weights `p`."""

    def __init__(self, transforms: Iterable[Step], p: Sequence[float] | None = None) -> None:
        super().__init__(transforms)
        if not self.transforms:
            raise ValueError("RandomChoice: expected at least one transform, got none")
        self.p = None if p is None else numbers_of("RandomChoice", "p", p, (len(self.transforms),))
        if self.p is not None and (min(self.p) < 0 or not any(self.p)):
            raise ValueError(f"RandomChoice: the weights cannot be negative or all zero, got {p}")

    def branches(self) -> list[list[Any]]:
        return [[step] for step in self.transforms]

    def choose(self, uniform: Rows) -> Rows:
        if self.p is None:
            return below(uniform, len(self.transforms))
        limits = np.array(self.p).cumsum()
        return np.asarray(limits.searchsorted(uniform * limits[-1], "right"))


def _columns_of(steps: list[Any]) -> int:
    return sum([step.columns for step in steps])


def merged(steps: Iterable[Transform]) -> list[Transform]:
    """Return the steps with each Compose opened up, and ToTensor + Normalize as one."""
    result: list[Transform] = []
    for step in steps:
        for part in merged(step.transforms) if isinstance(step, Compose) else (step,):
            if isinstance(part, Normalize) and result and type(result[-1]) is ToTensor:
                result[-1] = ToNormalized(part)
            else:
                result.append(part)
    return result


def with_columns(steps: Iterable[Transform], uniform: Rows) -> Iterator[tuple[Transform, Rows]]:
    """Pair each step with its share of the numbers."""
    start = 0
    for step in steps:
        yield step, uniform[:, start : (start := start + step.columns)]


def _run_in_turn(steps: Iterable[Transform], pixels: Pixels, uniform: Rows, is_mask: bool) -> Pixels:
    for step, share in with_columns(steps, uniform):
        pixels = (step.apply_to_mask if is_mask else step.apply)(pixels, step.draw(share, size_of(pixels)))
    return pixels


def _call_in_turn(steps: list[Any], images: Any, mask: Any) -> Any:
    for ours, group in itertools.groupby(steps, is_ours):
        for step in [Compose(group)] if ours else group:
            if mask is None:
                images = step(images) if isinstance(step, Transform | Lambda) else foreign.call(step, images)
            elif isinstance(step, Transform | Lambda):
                images, mask = step(images, mask=mask)
            else:
                raise TypeError(
                    f"Compose: {step!r} cannot share its draw with a mask. If it moves no pixels, wrap it in Lambda"
                )
    return images if mask is None else (images, mask)
