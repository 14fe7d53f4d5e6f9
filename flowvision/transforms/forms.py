"""What a caller passes is unpacked into pixels, and the result is packed into the same form.

A uint8 array is HW, HWC or NHWC and a float array CHW or NCHW. Three dimensions are always one image.
"""

import importlib
from typing import Any, Literal, NamedTuple

import numpy as np

from flowdata.arrays import library_of, wrapper_of
from flowvision.transforms.planes import Array, Pixels, interleave, is_picture, namespace, shape_of

MAX_CHANNELS = 4
_DLPACK_CUDA = 2

FloatPixels = Literal["refused", "allowed", "preferred"]
"""What to make of floats laid out as pixels are, HW or HWC. A preference decides shapes that could be CHW too."""


class Form(NamedTuple):
    batched: bool = False
    flat: bool = False
    """There is no axis of channels."""
    channels_last: bool | None = None
    """None leaves it to the result's type: last for uint8, first for floats."""
    tensor: Any = None
    """The tensor that came in, if one did."""

    def pack(self, pixels: Pixels) -> Any:
        if is_picture(pixels):
            return pixels
        by_type = self.channels_last is None
        if self.flat and pixels.shape[1] == 1 and (pixels.dtype == np.uint8 or not by_type):
            array = namespace(pixels).ascontiguousarray(pixels[:, 0])
        elif pixels.dtype == np.uint8 if by_type else self.channels_last:
            array = interleave(pixels)
        else:
            array = namespace(pixels).ascontiguousarray(pixels)
        if isinstance(array, np.ndarray) and not array.flags.writeable:
            array = array.copy()
        return like(array if self.batched else array[0], self.tensor)


def is_array(value: object) -> bool:
    return hasattr(value, "__dlpack__")


def array_of(name: str, value: Any) -> Array:
    """Return the NumPy or CuPy array that shares the memory of an array or a tensor."""
    if isinstance(value, np.ndarray):
        return np.asarray(value)
    if not is_array(value):
        raise TypeError(f"{name}: expected a PIL image, an array or a tensor, got {type(value).__name__}")
    if getattr(value, "requires_grad", False):
        raise TypeError(f"{name}: transforms have no gradients, and this tensor requires one. Pass tensor.detach()")
    on_gpu = value.__dlpack_device__()[0] == _DLPACK_CUDA
    return (importlib.import_module("cupy") if on_gpu else np).from_dlpack(value)


def like(array: Array, original: Any) -> Any:
    """Return `array` as a tensor on the device of `original`, if that is a tensor."""
    if original is None or (library := library_of(original)) is None:
        return array
    wrap = wrapper_of(library) if isinstance(array, np.ndarray) else library.from_dlpack
    return wrap(array).to(original.device)


def unpack(name: str, images: Any, float_pixels: FloatPixels = "refused") -> tuple[Pixels, Form]:
    """Return the pixels of a PIL image, one array or a batch, and the form in which to give back a result."""
    if is_picture(images):
        if 0 in images.size:
            raise ValueError(f"{name}: expected an image with pixels, got one of size {images.size}")
        return images, Form()
    array, library = array_of(name, images), library_of(images)
    is_bytes, is_torch = array.dtype == np.uint8, library is not None and library.__name__ == "torch"
    flat = array.ndim == 2 and (is_bytes or float_pixels != "refused")
    if not (flat or array.ndim in (3, 4)) or not (is_bytes or array.dtype.kind == "f") or 0 in array.shape:
        raise TypeError(
            f"{name}: expected a PIL image, uint8 pixels (HW, HWC or NHWC) or floats (CHW or NCHW), got "
            f"{type(images).__name__} of {array.dtype} {array.shape}. A map of labels goes in mask="
        )
    last = flat or _has_channels_last(name, array, is_torch, float_pixels)
    form = Form(array.ndim == 4, flat, None if last or not is_bytes else False, images if library else None)
    return _as_planes(array, form.batched, flat, last), form


def unpack_mask(name: str, mask: Any, pixels: Pixels, batched: bool) -> tuple[Pixels, Form]:
    """Return a mask's pixels and form. It may be of any type, and have an axis of channels or none."""
    count, _, height, width = shape_of(pixels)
    if is_picture(mask):
        if not batched and mask.size == (width, height):
            return mask, Form(flat=True, channels_last=True)
        shape = mask.height, mask.width
    else:
        array = array_of(name, mask)
        shape, one = array.shape, array.shape[batched:]
        if len(one) in (2, 3) and (height, width) in (one[:2], one[-2:]) and (not batched or len(array) == count):
            flat, last = len(one) == 2, one[:2] == (height, width)
            return _as_planes(array, batched, flat, last), Form(batched, flat, last, mask)
    expected = (count, height, width) if batched else (height, width)
    raise ValueError(f"{name}: expected a mask of the image's size, {expected}, got {shape}")


def _has_channels_last(name: str, array: Array, is_torch: bool, float_pixels: FloatPixels) -> bool:
    first, _, last = array.shape[-3:]
    surely_first, surely_last = first <= MAX_CHANNELS < last, last <= MAX_CHANNELS < first
    if array.dtype == np.uint8:
        if is_torch:  # torchvision's are CHW, and a loader's batches NHWC.
            return bool(surely_last)
        if surely_first:
            raise ValueError(
                f"{name}: a uint8 image is (H, W, C), and {array.shape[-3:]} has its channels first. Move them last"
            )
        return True
    if surely_last and float_pixels == "refused":
        raise ValueError(
            f"{name}: a float image is (C, H, W), and {array.shape[-3:]} has its channels last. Put ToTensor() first"
        )
    return bool(not surely_first if float_pixels == "preferred" and not is_torch else surely_last)


def _as_planes(array: Array, batched: bool, flat: bool, channels_last: bool) -> Array:
    batch = array if batched else array[None]
    if flat:
        return batch[:, None]
    return batch.transpose(0, 3, 1, 2) if channels_last else batch
