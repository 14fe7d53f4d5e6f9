"""Other people's transforms get what they expect: torchvision's a PIL image or a torch tensor, one image at a time."""

import functools
import sys
from collections.abc import Callable
from typing import Any

from flowdata import draws
from flowdata.arrays import library_of, map_arrays
from flowvision.transforms.forms import MAX_CHANNELS, array_of, is_array, like
from flowvision.transforms.planes import Array, is_picture, namespace, on_host, planes_of
from flowvision.transforms.trial import call_users


def call(step: Callable[[Any], Any], value: Any) -> Any:
    """Call `step`, which is not ours."""
    if is_picture(value):
        return step(value)
    if not _is_torch_code(step):
        return call_users(step, value)
    if not is_array(value):
        return step(map_arrays(_torch_tensor, value))
    if _is_torch_tensor(value) and not _holds_pixels(value):
        return step(value)
    if value.ndim == 4:
        return one_by_one(functools.partial(call, step), value)
    if not _holds_pixels(value):
        return step(_torch_tensor(value))
    array = array_of("Compose", value)
    return step(on_host(array)) if type(step).__name__ == "ToPILImage" else _through_pillow(step, array, value)


def _is_torch_code(step: object) -> bool:
    if isinstance(step, functools.partial):
        return _is_torch_code(step.func)
    if getattr(step, "__name__", "") in ("from_numpy", "as_tensor", "tensor"):
        return False
    modules = [getattr(step, "__module__", None) or "", *(kind.__module__ for kind in type(step).__mro__)]
    return any(module.partition(".")[0] in ("torch", "torchvision") for module in modules)


def one_by_one(step: Callable[..., Any], images: Any, masks: Any = None) -> Any:
    """Call `step` on each image of a batch, under that image's own draws, and stack the results."""
    results = []
    with draws.current(len(images)).active() as scope:
        for scope.row in range(len(images)):
            row = scope.row
            results.append(step(images[row]) if masks is None else step(images[row], masks[row]))
    return _stack(results) if masks is None else tuple(_stack(list(parts)) for parts in zip(*results, strict=True))


def _stack(results: list[Any]) -> Any:
    arrays = [array_of("Compose", result) for result in results]
    if len(shapes := {array.shape for array in arrays}) > 1:
        raise ValueError(f"Compose: the results, {sorted(shapes)}, do not make a batch. Transform each image by itself")
    return like(namespace(arrays[0]).stack(arrays), results[0])


def _is_torch_tensor(value: Any) -> bool:
    return (library := library_of(value)) is not None and library.__name__ == "torch"


def _holds_pixels(value: Any) -> bool:
    """Say whether these are bytes with their channels last, which torchvision would misread as a tensor."""
    if not str(value.dtype).endswith("uint8") or value.ndim < 2:
        return False
    if _is_torch_tensor(value):
        return bool(value.ndim > 2 and value.shape[-1] <= MAX_CHANNELS < value.shape[-3])
    return bool(value.ndim == 2 or value.shape[-1] <= MAX_CHANNELS)


def _torch_tensor(value: Any) -> Any:
    if _is_torch_tensor(value):
        return value
    array = array_of("Compose", value)
    # A copy, as the step may work in place, and torch takes neither read-only memory nor negative strides.
    return sys.modules["torch"].from_dlpack(array.copy())


def _through_pillow(step: Callable[[Any], Any], image: Array, original: Any) -> Any:
    from PIL import Image

    result = step(Image.fromarray(on_host(image[..., 0] if image.shape[2:] == (1,) else image)))
    if not is_picture(result):
        return result
    pixels = planes_of(result)[0].transpose(1, 2, 0).copy()
    flat = image.ndim == 2 and pixels.shape[2] == 1
    return like(namespace(image).asarray(pixels[..., 0] if flat else pixels), original)
