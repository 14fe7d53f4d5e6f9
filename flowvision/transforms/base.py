"""What every transform shares: a uint8 batch is NHWC, a float batch is NCHW, and one image is a batch of one."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray


class Transform(ABC):
    takes_float_pixels = False
    """Whether floats may be laid out as pixels are, HW or HWC."""

    @abstractmethod
    def apply(self, batch: NDArray[Any]) -> NDArray[Any]:
        """Transform a four-dimensional batch, and leave it as it was."""

    def __call__(self, images: Any) -> Any:
        """Take a PIL image, an array of one image, or a batch."""
        array = np.asarray(images.convert("L") if getattr(images, "mode", None) == "1" else images)
        if array.ndim == 2 and (array.dtype == np.uint8 or self.takes_float_pixels):
            array = array[..., None]
        if array.ndim not in (3, 4) or not (array.dtype == np.uint8 or array.dtype.kind == "f"):
            raise TypeError(
                f"{type(self).__name__}: expected a PIL image, uint8 pixels (HW, HWC or NHWC) or floats (CHW or "
                f"NCHW), got {type(images).__name__} of {array.dtype} {np.shape(images)}"
            )
        return self.apply(array) if array.ndim == 4 else self.apply(array[None])[0]

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{name}={value!r}' for name, value in vars(self).items())})"


class Compose:
    """Applies transforms, ours or any other callables, in turn."""

    def __init__(self, transforms: Iterable[Callable[[Any], Any]]) -> None:
        self.transforms = list(transforms)
        for transform in self.transforms:
            if isinstance(transform, type) or not callable(transform):
                raise TypeError(
                    f"Compose: expected transforms, such as ToTensor() with its brackets, got {transform!r}"
                )

    def __call__(self, images: Any) -> Any:
        for transform in self.transforms:
            images = transform(images)
        return images

    def __repr__(self) -> str:
        return f"Compose({self.transforms})"


def takes_batches(transform: object) -> bool:
    """Whether one call on a batch is sure to give the stacked results of a call on each image."""
    if type(transform) is Compose:
        return bool(transform.transforms) and all(map(takes_batches, transform.transforms))
    return isinstance(transform, Transform) and type(transform).__module__.startswith(f"{__package__}.")
