"""Once layouts are fixed, an element is an offset, and axes that step evenly through memory can be one loop."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from flowcore.compiler.kernel import Buffer, Element, Kernel, Layout
from flowcore.symbolic.index import Axis, Guard, Index


@dataclass(frozen=True)
class Address(Element):
    """An element whose one index is its offset in the buffer."""

    checks: tuple[Guard, ...] = ()

    @property
    def offset(self) -> Index:
        return self.at[0]

    @property
    def bounds(self) -> tuple[Guard, ...]:
        return tuple(guard for guard in self.checks if not guard.always)

    def substitute(self, values: Mapping[Axis, Index]) -> Address:
        checks = tuple([guard.substitute(values) for guard in self.checks])
        return Address(self.buffer, (self.offset.substitute(values),), checks)


def offset_of(element: Element, layouts: Mapping[Buffer, Layout]) -> Index:
    return element.offset if isinstance(element, Address) else layouts[element.buffer].offset(element.at)


def addressed(kernel: Kernel, layouts: Mapping[Buffer, Layout], lane_axis: Axis | None = None) -> Kernel:
    """The kernel with addresses for elements. They also check for the lanes past the end of `lane_axis`."""

    def address(element: Element) -> Address:
        offset = offset_of(element, layouts)
        edge = [Guard(Index.of(lane_axis), lane_axis.size)] if lane_axis and lane_axis in offset.axes else []
        return Address(element.buffer, (offset,), (*element.bounds, *edge))

    return kernel.map_elements(address)


def merge(axes: Sequence[Axis], indices: Sequence[Index], innermost: Axis | None) -> dict[Axis, Axis | None]:
    """Map each axis to the longer one that it becomes, or to None if another has taken it in.

    `innermost` may take in other axes, but is not taken in.
    """
    strides = {axis: [index.stride(axis) for index in indices] for axis in axes}
    merged: dict[Axis, Axis | None] = {axis: axis for axis in axes}
    for _, inner, outer in itertools.product(axes[1:], axes, axes):
        grown, taken = merged[inner], merged[outer]
        if grown and taken and outer not in (inner, innermost):
            steps = zip(strides[outer], strides[inner], strict=True)
            if all(small is not None and large == small * grown.size for large, small in steps):
                merged[inner], merged[outer] = Axis(inner.name, grown.size * taken.size), None
    return merged
