"""Cuts one kernel into several that run better."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from flowcore.compiler.kernel import Buffer, Element, Fold, Kernel, loads, total
from flowcore.symbolic.index import Axis, Guard, Index, make_axes, position


def split_fold(kernel: Kernel, *chunks: int) -> tuple[Kernel, Kernel]:
    """Return a kernel that folds each `chunks` steps of the outermost axes, and one that merges its totals.

    The parts of a long fold with few results run in parallel, and round less than one long sum.
    """
    assert kernel.fold is not None
    parts, within, steps = [], [], {}
    for number, (outer, chunk) in enumerate(zip(kernel.fold.axes, chunks, strict=False)):
        parts.append(Axis(f"part{number or ''}", -(-outer.size // chunk)))
        within.append(Axis(outer.name, chunk))
        steps[outer] = Index.of(parts[-1]) * chunk + Index.of(within[-1])
    fold = kernel.substitute(steps).fold
    assert fold is not None
    ragged = [Guard(step, outer.size) for outer, step in steps.items() if step.high >= outer.size]
    inner = (*[axis for axis in within if axis.size > 1], *kernel.fold.axes[len(chunks) :])
    fold = replace(fold, axes=inner, guards=(*fold.guards, *ragged))

    parts = [axis for axis in parts if axis.size > 1]
    dtype, axes = fold.start.dtype, (*parts, *kernel.axes)
    totals = Buffer(tuple(axis.size for axis in axes), dtype)
    first = Kernel(f"{kernel.name}_parts", axes, ((Element(totals, position(axes)), total(dtype)),), fold)

    each = make_axes("r", [axis.size for axis in parts])
    merged = fold.merge(total(dtype), Element(totals, position((*each, *kernel.axes))).load())
    return first, replace(kernel, fold=Fold(each, (), fold.start, merged, fold.merge))


def split_strides(kernel: Kernel) -> list[Kernel] | None:
    """Of a strided convolution's taps, only every n-th reaches an element of the input's gradient.

    Return a kernel for each residue of n, with only its own taps, or None if the kernel is not of that kind.
    """
    fold = kernel.fold
    guard = next((guard for guard in fold.guards if guard.size == 1 and guard.value.divisions), None) if fold else None
    if not (fold and guard and kernel.is_contraction):
        return None
    outer, inner = ([axis for axis in axes if axis in guard.value.axes] for axes in (kernel.axes, fold.axes))
    if len(outer) != 1 or len(inner) > 1:
        return None
    (axis,), (tap,), stride, parts = outer, inner or [Axis("tap", 1)], guard.value.divisions[0].by, []
    for residue in range(min(stride, axis.size)):
        values = _every(axis, range(residue, axis.size, stride))
        taps = [n for n in range(tap.size) if guard.substitute({**values, tap: Index.of(n)}).always]
        values |= _every(tap, taps or [0])
        part = kernel.substitute(values)
        assert part.fold is not None
        guards = tuple(guard for guard in part.fold.guards if not guard.always)
        fold_part = replace(part.fold, axes=_renamed(fold.axes, values), guards=guards)
        part = replace(part, name=f"{kernel.name}_{residue}", axes=_renamed(kernel.axes, values), fold=fold_part)
        parts.append(part if taps else part.given_total(fold.start))
    # The first to write the result chooses its layout, so it should be one with work to do.
    return sorted(parts, key=lambda part: -part.fold.length if part.fold else 0)


def split_groups(kernel: Kernel) -> Kernel:
    """Make the groups of a convolution an axis. Within a group, its filters then all read the same pixels."""
    if found := _undivided(kernel, kernel.axes):
        return replace(found[0], axes=found[1])
    return kernel


def split_terms(kernel: Kernel) -> Kernel:
    """Give a product that sums over flattened dimensions an axis for each, so that no step has to divide."""
    while kernel.fold and (found := _undivided(kernel, kernel.fold.axes)):
        assert found[0].fold is not None
        kernel = replace(found[0], fold=replace(found[0].fold, axes=found[1]))
    return kernel


def _undivided(kernel: Kernel, axes: Sequence[Axis]) -> tuple[Kernel, tuple[Axis, ...]] | None:
    """If a product's operand divides one of `axes` evenly, return the kernel and the axes with two in its place."""
    for element in loads(kernel.step) if kernel.is_contraction else ():
        for division in [division for index in element.at for division in index.divisions]:
            for place, axis in enumerate(axes):
                if division.of == Index.of(axis) and axis.size % division.by == 0:
                    group = Axis(f"{axis}g{division.by}", axis.size // division.by)
                    member = Axis(axis.name, division.by)
                    kernel = kernel.substitute({axis: Index.of(group) * division.by + Index.of(member)})
                    return kernel, (*axes[:place], group, member, *axes[place + 1 :])
    return None


def each_group(kernel: Kernel, most: int) -> list[Kernel]:
    """Return a plain convolution for each group of a grouped one, if there are at most `most`."""
    grouped = split_groups(kernel)
    group = next((axis for axis in grouped.axes if axis not in kernel.axes), None)
    if group is None or group.size > most:
        return [kernel]
    axes = tuple(axis for axis in grouped.axes if axis != group)
    parts = [grouped.substitute({group: Index.of(number)}) for number in range(group.size)]
    return [replace(part, name=f"{kernel.name}_{number}", axes=axes) for number, part in enumerate(parts)]


def _every(axis: Axis, steps: Sequence[int]) -> dict[Axis, Index]:
    """`axis` in terms of a shorter one that has only `steps`, which are evenly spaced."""
    return {axis: Index.of(Axis(axis.name, len(steps))) * (steps[1] - steps[0] if steps[1:] else 0) + steps[0]}


def _renamed(axes: Sequence[Axis], values: Mapping[Axis, Index]) -> tuple[Axis, ...]:
    return tuple(new for axis in axes for new in (values[axis].axes if axis in values else [axis]))
