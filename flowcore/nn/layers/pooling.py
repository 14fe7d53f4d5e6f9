"""Pooling is a fold over a view of the windows, so a small window fuses with its neighbours like a pointwise op."""

from collections.abc import Sequence
from typing import NamedTuple

from flowcore import dtypes
from flowcore.dtypes import Number
from flowcore.nn.layers.arguments import Pair, pair
from flowcore.nn.module import Module
from flowcore.ops import indexed
from flowcore.symbolic.index import with_item
from flowcore.tensors.creation import arange
from flowcore.tensors.fusion import fused
from flowcore.tensors.joining import pad
from flowcore.tensors.ranking import first_max
from flowcore.tensors.reductions import widened
from flowcore.tensors.tensor import Tensor

__all__ = [
    "AdaptiveAvgPool2d", "AdaptiveMaxPool2d", "AvgPool2d", "MaxPool2d", "adaptive_avg_pool2d", "adaptive_max_pool2d",
    "avg_pool2d", "max_pool2d",
]  # fmt: skip

type OutputSize = int | Sequence[int | None] | None


class _Slide(NamedTuple):
    """How a window of `span` elements passes along one dimension, where it has `stops` places."""

    dim: int
    span: int
    step: int
    margin: int
    gap: int
    stops: int

    def windows(self, input: Tensor, filler: Number) -> Tensor:
        overhang = max(0, (self.stops - 1) * self.step + self.span - self.margin - input.shape[self.dim])
        if self.margin or overhang:
            input = pad(input, self.dim, self.margin, overhang, filler)
        return input.unfold(self.dim, self.span, self.step)[..., :: self.gap]

    def lengths(self, input: Tensor, with_margin: bool) -> Tensor:
        """How much of each window lies in the image, or in the image and its padding."""
        starts = arange(self.stops, device=input.device) * self.step - self.margin
        reach = self.margin * with_margin
        return (starts + self.span).clamp(max=input.shape[self.dim] + reach) - starts.clamp(min=-reach)


def _slides(
    name: str, input: Tensor, kernel_size: Pair, stride: Pair | None, padding: Pair, dilation: Pair, ceil_mode: bool
) -> list[_Slide]:
    _check_images(name, input)
    sizes = pair("kernel_size", kernel_size)
    steps = sizes if stride is None else pair("stride", stride)
    geometry = zip(sizes, steps, pair("padding", padding, 0), pair("dilation", dilation), strict=True)
    slides = []
    for dim, (size, step, margin, gap) in enumerate(geometry, input.ndim - 2):
        span, length = gap * (size - 1) + 1, input.shape[dim]
        count = (length + 2 * margin - span + (step - 1) * ceil_mode) // step + 1
        if ceil_mode and (count - 1) * step >= length + margin:  # No window starts past the image.
            count -= 1
        if margin > size // 2 or count < 1:
            raise RuntimeError(
                f"{name}: a {sizes} window with padding {padding} does not fit images of size {input.shape[-2:]}"
            )
        slides.append(_Slide(dim, span, step, margin, gap, count))
    return slides


def _check_images(name: str, input: Tensor) -> None:
    if input.ndim not in (3, 4) or 0 in input.shape[-2:]:
        raise RuntimeError(f"{name}: expected images of shape (N, C, H, W), got {input.shape}")


@fused
def max_pool2d(
    input: Tensor,
    kernel_size: Pair,
    stride: Pair | None = None,
    padding: Pair = 0,
    dilation: Pair = 1,
    ceil_mode: bool = False,
) -> Tensor:
    rows, columns = _slides("max_pool2d", input, kernel_size, stride, padding, dilation, ceil_mode)
    lowest = dtypes.lowest(input.dtype)
    return first_max(columns.windows(rows.windows(input, lowest), lowest), (input.ndim, input.ndim + 1))


@fused
def avg_pool2d(
    input: Tensor,
    kernel_size: Pair,
    stride: Pair | None = None,
    padding: Pair = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor:
    rows, columns = _slides("avg_pool2d", input, kernel_size, stride, padding, 1, ceil_mode)
    sums = columns.windows(rows.windows(widened("avg_pool2d", input), 0), 0).sum((-2, -1))
    if divisor_override is None and (ceil_mode or not count_include_pad):
        areas = rows.lengths(input, count_include_pad).unsqueeze(1) * columns.lengths(input, count_include_pad)
        return (sums / areas).to(input.dtype)
    return (sums * (1 / float(rows.span * columns.span if divisor_override is None else divisor_override))).to(
        input.dtype
    )


@fused
def adaptive_avg_pool2d(input: Tensor, output_size: OutputSize) -> Tensor:
    windows, areas = _adaptive_windows("adaptive_avg_pool2d", widened("adaptive_avg_pool2d", input), output_size, 0)
    return (windows.sum((-3, -1)) / areas).to(input.dtype)


@fused
def adaptive_max_pool2d(input: Tensor, output_size: OutputSize) -> Tensor:
    windows, _ = _adaptive_windows("adaptive_max_pool2d", input, output_size, dtypes.lowest(input.dtype))
    return first_max(windows, (windows.ndim - 3, windows.ndim - 1))


def _adaptive_windows(name: str, input: Tensor, output_size: OutputSize, filler: Number) -> tuple[Tensor, Tensor | int]:
    """Windows of shape (..., rows, height, columns, width), where short ones end in `filler`, and their areas."""
    _check_images(name, input)
    wanted = list(output_size) if isinstance(output_size, Sequence) else [output_size] * 2
    counts = pair("output_size", [input.shape[d - 2] if n is None else n for d, n in enumerate(wanted)])
    windows = input
    areas: Tensor | int = 1
    for dim, count in [(input.ndim - 1, counts[1]), (input.ndim - 2, counts[0])]:
        size = input.shape[dim]
        if size % count == 0:
            windows, areas = windows.unflatten(dim, (count, size // count)), areas * (size // count)
            continue
        numbers = arange(count, device=input.device).unsqueeze(1)
        starts, stops = (_quotient(x, count) for x in (numbers * size, (numbers + 1) * size + count - 1))
        longest = max(-(-(n + 1) * size // count) - n * size // count for n in range(count))
        places = starts + arange(longest, device=input.device)
        # The place `size` is one past the image, where the filler is.
        index = places.where(places < stops, size).reshape(with_item((1,) * windows.ndim, dim, -1))
        windows = pad(windows, dim, 0, 1, filler).apply(indexed.gather, index, dim=dim).unflatten(dim, places.shape)
        areas = (stops - starts).reshape(count, *[1] * (input.ndim - 1 - dim)) * areas
    return windows, areas


def _quotient(numbers: Tensor, divisor: int) -> Tensor:
    """Exact, and with none of the checks for zero that `//` would add to a plan."""
    return (numbers.double() / divisor).long()


class MaxPool2d(Module):
    def __init__(
        self,
        kernel_size: Pair,
        stride: Pair | None = None,
        padding: Pair = 0,
        dilation: Pair = 1,
        *,
        ceil_mode: bool = False,
    ) -> None:
        super().__init__()
        self.kernel_size, self.stride = kernel_size, kernel_size if stride is None else stride
        self.padding, self.dilation, self.ceil_mode = padding, dilation, ceil_mode

    def forward(self, input: Tensor) -> Tensor:
        return max_pool2d(input, self.kernel_size, self.stride, self.padding, self.dilation, self.ceil_mode)

    def extra_repr(self) -> str:
        return self._settings("kernel_size", "stride", "padding", "dilation", "ceil_mode")


class AvgPool2d(Module):
    def __init__(
        self,
        kernel_size: Pair,
        stride: Pair | None = None,
        padding: Pair = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
    ) -> None:
        super().__init__()
        self.kernel_size, self.stride = kernel_size, kernel_size if stride is None else stride
        self.padding, self.ceil_mode = padding, ceil_mode
        self.count_include_pad, self.divisor_override = count_include_pad, divisor_override

    def forward(self, input: Tensor) -> Tensor:
        geometry = self.kernel_size, self.stride, self.padding, self.ceil_mode
        return avg_pool2d(input, *geometry, self.count_include_pad, self.divisor_override)

    def extra_repr(self) -> str:
        return self._settings("kernel_size", "stride", "padding")


class _Adaptive(Module):
    """A size of None keeps that of the input."""

    def __init__(self, output_size: OutputSize) -> None:
        super().__init__()
        self.output_size = output_size

    def extra_repr(self) -> str:
        return self._settings("output_size")


class AdaptiveAvgPool2d(_Adaptive):
    def forward(self, input: Tensor) -> Tensor:
        return adaptive_avg_pool2d(input, self.output_size)


class AdaptiveMaxPool2d(_Adaptive):
    def forward(self, input: Tensor) -> Tensor:
        return adaptive_max_pool2d(input, self.output_size)
