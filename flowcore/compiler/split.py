"""Cuts a long fold with few results into parts, which run in parallel and round less than one long sum."""

from dataclasses import replace

from flowcore.compiler.kernel import Buffer, Element, Fold, Kernel, total
from flowcore.symbolic.index import Axis, Guard, Index, position


def split_fold(kernel: Kernel, chunk: int) -> tuple[Kernel, Kernel]:
    """Return a kernel that folds each `chunk` steps of the outermost axis, and one that merges its totals."""
    assert kernel.fold is not None
    outer, *inner = kernel.fold.axes
    part, within = Axis("part", -(-outer.size // chunk)), Axis(outer.name, chunk)
    step = Index.of(part) * chunk + Index.of(within)
    fold = kernel.substitute({outer: step}).fold
    assert fold is not None
    ragged = [Guard(step, outer.size)] if outer.size % chunk else []
    fold = replace(fold, axes=(within, *inner) if chunk > 1 else tuple(inner), guards=(*fold.guards, *ragged))

    dtype, axes = fold.start.dtype, (part, *kernel.axes)
    totals = Buffer(tuple(axis.size for axis in axes), dtype)
    first = Kernel(f"{kernel.name}_parts", axes, ((Element(totals, position(axes)), total(dtype)),), fold)

    each = Axis("r0", part.size)
    merged = fold.merge(total(dtype), Element(totals, position((each, *kernel.axes))).load())
    return first, replace(kernel, fold=Fold((each,), (), fold.start, merged, fold.merge))
