"""Sums of products: the matrix product and the three passes of a convolution."""

import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from flowcore.dtypes import Shape, widened
from flowcore.ops.pointwise import broadcast_position, broadcast_shape
from flowcore.ops.record import Access, Family, Op
from flowcore.symbolic.index import Axis, Guard, Index, Position, make_axes, position


def _contraction(
    name: str, shape: Callable[..., Shape], numpy: Any, access: Callable[..., Access], *gradients: Any
) -> Op:
    def wide(a: NDArray[Any], b: NDArray[Any], **attrs: Any) -> Any:
        return numpy(a.astype(widened(a.dtype)), b.astype(widened(a.dtype)), **attrs).astype(a.dtype)

    return Op(name, Family.CONTRACTION, shape, wide, access, operator.add, gradients, slow_in_numpy=True)


def _inner_access(at: Position, a: Shape, b: Shape) -> Access:
    k = Axis("r0", a[-1])
    left = (*broadcast_position(at[:-2], a[:-2]), at[-2], Index.of(k))
    right = (*broadcast_position(at[:-2], b[:-2]), at[-1], Index.of(k))
    return Access((left, right), (k,))


def _right_gradient(g: Any, y: Any, a: Any, b: Any) -> Any:
    """A matrix that the whole batch shares has one long product for its gradient, and not one for each sample."""
    if b.ndim == 2:
        g, a = g.flatten(0, -2), a.flatten(0, -2)
    return g.mT.apply(inner, a.mT)


# a @ b.mT, the form of a linear layer: the gradient of its weight then needs no transposing.
inner: Op = _contraction(
    "inner",
    lambda a, b: (*broadcast_shape("matmul", a[:-2], b[:-2]), a[-2], b[-2]),
    lambda a, b: a @ b.mT,
    _inner_access,
    lambda g, y, a, b: g.apply(inner, b.mT),
    _right_gradient,
)


class Conv(NamedTuple):
    """A convolution of images (N, C, H, W) with weights (O, C / groups, KH, KW)."""

    images: Shape
    weights: Shape
    stride: Shape
    padding: Shape
    dilation: Shape
    groups: int

    @property
    def output(self) -> Shape:
        spans = [self.dilation[d] * (self.weights[2 + d] - 1) + 1 for d in (0, 1)]
        sizes = [(self.images[2 + d] + 2 * self.padding[d] - spans[d]) // self.stride[d] + 1 for d in (0, 1)]
        return (self.images[0], self.weights[0], *sizes)

    @property
    def filters_per_group(self) -> int:
        return self.weights[0] // self.groups

    def pixel(self, output: Position, weight: Position) -> Position:
        """The position in the images that `weight` multiplies on its way to `output`."""
        channel = weight[0] // self.filters_per_group * self.weights[1] + weight[1]
        return (output[0], channel, *[output[2 + d] * self.stride[d] + self.reach(weight, d) for d in (0, 1)])

    def reach(self, weight: Position, d: int) -> Index:
        return weight[2 + d] * self.dilation[d] - self.padding[d]

    def windows(self, padded: NDArray[Any]) -> NDArray[Any]:
        """A writeable view of padded images, shaped (N, groups, C / groups, OH, OW, KH, KW)."""
        n, c, h, w = padded.strides
        steps = np.multiply([h, w, h, w], [*self.stride, *self.dilation])
        shape = (self.images[0], self.groups, self.weights[1], *self.output[2:], *self.weights[2:])
        return np.lib.stride_tricks.as_strided(padded, shape, (n, c * self.weights[1], c, *steps))

    def pad(self, images: NDArray[Any]) -> NDArray[Any]:
        return np.pad(images, [(0, 0), (0, 0), *[(size, size) for size in self.padding]])

    def by_group(self, array: NDArray[Any], dim: int) -> NDArray[Any]:
        return array.reshape(*array.shape[:dim], self.groups, self.filters_per_group, *array.shape[dim + 1 :])


def _conv_numpy(x: NDArray[Any], w: NDArray[Any], conv: Conv) -> Any:
    return np.einsum("ngcyxhw,gochw->ngoyx", conv.windows(conv.pad(x)), conv.by_group(w, 0)).reshape(conv.output)


def _conv_access(at: Position, x: Shape, w: Shape, conv: Conv) -> Access:
    axes = make_axes("r", w[1:])
    weight = (at[1], *position(axes))
    return Access((conv.pixel(at, weight), weight), axes)


def _input_grad_numpy(g: NDArray[Any], w: NDArray[Any], conv: Conv) -> Any:
    padded = conv.pad(np.zeros(conv.images, g.dtype))
    terms = np.einsum("ngoyx,gochw->ngcyxhw", conv.by_group(g, 1), conv.by_group(w, 0))
    for tap in np.ndindex(conv.weights[2:]):
        conv.windows(padded)[..., *tap] += terms[..., *tap]
    top, left = conv.padding
    return padded[:, :, top : top + conv.images[2], left : left + conv.images[3]]


def _input_grad_access(at: Position, g: Shape, w: Shape, conv: Conv) -> Access:
    axes = make_axes("r", (conv.filters_per_group, *w[2:]))
    member, *tap = position(axes)
    weight = (at[1] // w[1] * conv.filters_per_group + member, at[1] % w[1], *tap)
    origins = [(at[2 + d] - conv.reach(weight, d), conv.stride[d]) for d in (0, 1)]
    output = (at[0], weight[0], *[origin // stride for origin, stride in origins])
    return Access((output, weight), axes, tuple(Guard(origin % stride, 1) for origin, stride in origins))


def _weight_grad_numpy(x: NDArray[Any], g: NDArray[Any], conv: Conv) -> Any:
    grouped = np.einsum("ngcyxhw,ngoyx->gochw", conv.windows(conv.pad(x)), conv.by_group(g, 1))
    return grouped.reshape(conv.weights)


def _weight_grad_access(at: Position, x: Shape, g: Shape, conv: Conv) -> Access:
    axes = make_axes("r", (g[0], *g[2:]))
    sample, *spot = position(axes)
    output = (sample, at[0], *spot)
    return Access((conv.pixel(output, at), output), axes)


conv2d: Op = _contraction(
    "conv2d",
    lambda x, w, conv: conv.output,
    _conv_numpy,
    _conv_access,
    lambda g, y, x, w, conv: g.apply(conv2d_input_grad, w, conv=conv),
    lambda g, y, x, w, conv: x.apply(conv2d_weight_grad, g, conv=conv),
)
# It is also the transposed convolution.
conv2d_input_grad: Op = _contraction(
    "conv2d_input_grad",
    lambda g, w, conv: conv.images,
    _input_grad_numpy,
    _input_grad_access,
    lambda g, y, x, w, conv: g.apply(conv2d, w, conv=conv),
    lambda g, y, x, w, conv: g.apply(conv2d_weight_grad, x, conv=conv),
)
conv2d_weight_grad: Op = _contraction(
    "conv2d_weight_grad", lambda x, g, conv: conv.weights, _weight_grad_numpy, _weight_grad_access
)
