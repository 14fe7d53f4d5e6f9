"""A product of bfloat16 values, two terms at a time, for processors that do so in one instruction.

Each operand is copied with two elements in a word. They lie half the summed axis apart, so that the copy reads whole
vectors whichever axis is in the lanes.
"""

from dataclasses import replace

from flowcore.compiler.kernel import Buffer, Element, Kernel, total
from flowcore.dtypes import float32, int16, int32
from flowcore.symbolic.index import Axis, Index, make_axes, position, with_item
from flowcore.symbolic.scalar import Scalar

MIN_REUSE = 16
"""The products that each element must take part in, to be worth its copy."""

Copies = dict[tuple[Buffer, int], Buffer]
"""The copy of a buffer that is paired along a dimension."""


def rewrite(kernel: Kernel, copies: Copies) -> Kernel | None:
    """Return the kernel on pairs, and add the copies that it needs, or else return None."""
    elements, fold = kernel.factors, kernel.fold
    if not (fold and elements) or any(element.buffer.dtype.name != "bfloat16" for element in elements):
        return None
    if kernel.size * fold.length < MIN_REUSE * max(element.buffer.size for element in elements):
        return None
    for axis in fold.axes:
        dims = [_dimension(element, axis) for element in elements]
        if axis.size % 2 or None in dims or any(axis in guard.value.axes for guard in fold.guards):
            continue
        half, words = Axis(axis.name, axis.size // 2), []
        for element, dim in zip(elements, dims, strict=True):
            assert dim is not None
            new = Buffer(with_item(element.buffer.shape, dim, half.size), int32)
            copy = copies.setdefault((element.buffer, dim), new)
            words.append(Element(copy, with_item(element.at, dim, Index.of(half))).load())
        axes = tuple(each for each in with_item(fold.axes, fold.axes.index(axis), half) if each.size > 1)
        return replace(kernel, fold=replace(fold, axes=axes, step=Scalar("fma", float32, (*words, total(float32)))))
    return None


def pairing(name: str, source: Buffer, dim: int, copy: Buffer) -> Kernel:
    axes = make_axes("i", copy.shape)
    at = position(axes)
    low, high = (
        Scalar("bitcast", int16, (Element(source, with_item(at, dim, at[dim] + skip)).load(),)).cast(int32)
        for skip in (0, copy.shape[dim])
    )
    word = (low & 0xFFFF) | high * 2**16
    return Kernel(name, tuple(axis for axis in axes if axis.size > 1), ((Element(copy, at), word),))


def step(a: Scalar, b: Scalar, so_far: Scalar) -> Scalar:
    """What the instruction does, for vectors of a width that it does not have."""
    for words in ((a & -(2**16), b & -(2**16)), (a * 2**16, b * 2**16)):
        so_far = Scalar("fma", float32, (*[Scalar("bitcast", float32, (word,)) for word in words], so_far))
    return so_far


def _dimension(element: Element, axis: Axis) -> int | None:
    """The one dimension that `axis` runs through, from end to end."""
    dims = [dim for dim, index in enumerate(element.at) if axis in index.axes]
    is_plain = len(dims) == 1 and element.at[dims[0]] == Index.of(axis) and element.buffer.shape[dims[0]] == axis.size
    return dims[0] if is_plain else None
