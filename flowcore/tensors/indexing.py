"""Reading and writing by index. Integers and slices give views; tensors of indices gather and scatter."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from flowcore import dtypes
from flowcore.devices import CPU
from flowcore.dtypes import Shape
from flowcore.ops import indexed, pointwise, views
from flowcore.runtime import trace
from flowcore.symbolic.index import row_major, with_item
from flowcore.tensors.shapes import dimension

if TYPE_CHECKING:
    from flowcore.tensors.tensor import Tensor


def check_range(index: Tensor, low: int, high: int, message: str) -> None:
    """Raise IndexError unless low <= index < high, with the culprit in `message`. A plan does so when it has run."""
    if not index.numel():
        return
    if not high:
        raise IndexError(message.format(0))
    if index.is_cuda and trace.state.trace is None:  # As a plan, so that the host does not wait for the answer.
        from flowcore.tensors.fusion import fused

        fused(check_range)(index, low, high, message)
        return
    least, most = index.amin().long(), index.amax().long()
    culprit = most.where(most >= high, least.where(least < low, 0))
    if isinstance(value := culprit._read(), trace.Lazy):
        value.trace.check(value, message)
    elif culprit:
        raise IndexError(message.format(culprit.item()))


def _indices(input: Tensor, given: Any, dim: int, wraps: bool = False) -> Tensor:
    index, size = input._operand(given), input.shape[dim]
    if index.dtype.kind not in "iu":
        raise TypeError(f"expected integer indices, got {index.dtype}. Convert with .long()")
    check_range(index, -size * wraps, size, f"index {{}} is out of range for dimension {dim}, which has size {size}")
    index = index.to(input.device, dtypes.int64)
    return index.where(index >= 0, index + size) if wraps else index


def _cut_to(input: Tensor, index: Tensor, name: str, but: int | None = None) -> Tensor:
    """The corner of `input` that has the shape of `index` in every dimension `but` one."""
    if input.ndim != index.ndim or any(index.shape[d] > input.shape[d] for d in range(input.ndim) if d != but):
        raise RuntimeError(f"{name}: indices of shape {index.shape} do not fit in a tensor of shape {input.shape}")
    return input[tuple(slice(None if d == but else size) for d, size in enumerate(index.shape))]


def gather(input: Tensor, dim: int, index: Any) -> Tensor:
    dim = dimension(dim, input.ndim)
    index = _indices(input, index, dim)
    return _cut_to(input, index, "gather", dim).apply(indexed.gather, index, dim=dim)


def index_select(input: Tensor, dim: int, index: Any) -> Tensor:
    dim = dimension(dim, input.ndim)
    index = _indices(input, index, dim).reshape(with_item((1,) * input.ndim, dim, -1))
    return input.apply(indexed.gather, index, dim=dim)


def scatter(input: Tensor, dim: int, index: Any, src: Any = None, *, value: Any = None) -> Tensor:
    return _scatter_by(input, dim, index, value if src is None else src, False)


def scatter_add(input: Tensor, dim: int, index: Any, src: Any) -> Tensor:
    return _scatter_by(input, dim, index, src, True)


def _scatter_by(input: Tensor, dim: int, index: Any, source: Any, add: bool) -> Tensor:
    dim = dimension(dim, input.ndim)
    index, source = _indices(input, index, dim), input._operand(source, input.dtype).to(input)
    index = index.reshape(1) if input.ndim == 1 and not index.ndim else index
    source = _cut_to(source, index, "scatter") if source.ndim else source.expand(index.shape)
    if _cut_to(input, index, "scatter", dim).shape != input.shape:
        raise RuntimeError(f"scatter: indices {index.shape} must span {input.shape} in every dimension but {dim}")
    return input.apply(indexed.scatter, index, source, dim=dim, add=add) if index.numel() else input.clone()


def one_hot(tensor: Tensor, num_classes: int = -1) -> Tensor:
    classes = int(tensor.amax()) + 1 if num_classes < 0 else num_classes
    if tensor.dtype.kind not in "iu":
        raise TypeError(f"one_hot: expected integer class numbers, got {tensor.dtype}. Convert with .long()")
    check_range(tensor, 0, classes, f"label {{}} is not one of the {classes} classes")
    return (tensor.unsqueeze(-1) == tensor._places((classes,), tensor.device)).long()


def nonzero(input: Tensor, *, as_tuple: bool = False) -> Any:
    if trace.state.trace is not None:
        raise RuntimeError(
            "a graph cannot select by a mask, since the size of the result would depend on the values. "
            "Keep the shape: use flow.where, or multiply by the mask"
        )
    places = input._operand(np.argwhere(input.numpy()).astype(dtypes.int64))
    return places.unbind(1) if as_tuple else places


def masked_select(input: Tensor, mask: Any) -> Tensor:
    """Unlike `input[mask]`, it broadcasts the two."""
    mask = input._operand(mask)
    if not _is_mask(mask):
        raise TypeError(f"masked_select: expected a bool mask, got {mask.dtype}. Compare it with something")
    shape = pointwise.broadcast_shape("masked_select", input.shape, mask.shape)
    return get_item(input.expand(shape).flatten(), mask.expand(shape).flatten())


def get_item(input: Tensor, key: Any) -> Tensor:
    parsed = _Key(input, key)
    view = parsed.view(input)
    if not parsed.picks:
        return view
    picks = _Picks(view, parsed.picks)
    return picks.rows.apply(indexed.gather, picks.index, dim=picks.dim).reshape(picks.shape)._owning()


def set_item(input: Tensor, key: Any, value: Any) -> None:
    value = input._operand(value, input.dtype).to(input.dtype)
    if getattr(key, "dtype", None) == dtypes.bool_ and key.shape == input.shape[: key.ndim] and not value.ndim:
        mask = input._operand(key).reshape(key.shape + (1,) * (input.ndim - key.ndim))
        input.copy_(value.where(mask, input))
        return
    parsed = _Key(input, key)
    view, followed = parsed.view(input), input._follows_write(value)
    if parsed.picks:
        picks = _Picks(view, parsed.picks)
        value = _fitted(value, picks.shape)
        if input.device is CPU and not followed:  # Takes no longer than what is written.
            view.numpy()[picks.numpy_key] = value.numpy()
            view._value.storage.version += 1
            return
        value = picks.scatter(value)
    value = _fitted(value, view.shape)
    if followed:
        input.copy_(parsed.overlay(input, value.to(input.device)))
    else:
        view.copy_(value)


def _fitted(value: Tensor, shape: Shape) -> Tensor:
    extra = max(0, value.ndim - len(shape))
    return (value.reshape(value.shape[extra:]) if extra else value).expand(shape)


class _Key:
    """A key taken apart: what it keeps of each dimension, and the tensors that then index the view."""

    def __init__(self, input: Tensor, key: Any) -> None:
        keys = [_typed(input, k) for k in (key if isinstance(key, tuple) else [key])]
        rest = input.ndim - sum(k.ndim if _is_mask(k) else k is not None and k is not Ellipsis for k in keys)
        gaps = [place for place, k in enumerate(keys) if k is Ellipsis]
        if rest < 0 or len(gaps) > 1:
            raise IndexError(f"too many indices for a tensor of shape {input.shape}")
        gap = gaps[0] if gaps else len(keys)
        keys[gap : gap + 1] = [slice(None)] * rest

        self.spans: list[range] = []
        self.shape: list[int] = []
        self.picks: dict[int, Tensor] = {}
        for k in keys:
            dim = len(self.spans)
            if k is None:
                self.shape.append(1)
            elif isinstance(k, int | slice):
                self.spans.append(_span(k, input.shape[dim], dim))
                self.shape += [len(self.spans[-1])] * isinstance(k, slice)
            elif _is_mask(k) and (not k.ndim or k.shape != input.shape[dim : dim + k.ndim]):
                raise IndexError(f"a mask of shape {k.shape} does not fit {input.shape} from dimension {dim} on")
            else:
                for dim, index in enumerate(nonzero(k, as_tuple=True) if _is_mask(k) else [k], len(self.spans)):
                    self.picks[len(self.shape)] = _indices(input, index, dim, wraps=True)
                    self.spans.append(range(input.shape[dim]))
                    self.shape.append(input.shape[dim])

    def view(self, input: Tensor) -> Tensor:
        for dim, span in enumerate(self.spans):
            if span != range(input.shape[dim]):
                input = input.apply(views.slice_, dim=dim, start=span.start, step=span.step, size=len(span))
        return input.reshape(self.shape)

    def overlay(self, input: Tensor, value: Tensor) -> Tensor:
        """A copy of `input` with `value` in place of the view."""
        value = value.reshape([len(span) for span in self.spans])
        covered = value.new_ones(value.shape, dtype=dtypes.bool_)
        for dim, span in enumerate(self.spans):
            if span != range(size := input.shape[dim]):
                place = {"dim": dim, "start": span.start, "step": span.step, "size": size, "value": 0}
                value, covered = value.apply(views.pad, **place), covered.apply(views.pad, **place)
        return value.where(covered, input)


class _Picks:
    """Indices for some dimensions of a tensor, as one `index` along `dim` of `rows`, where those are merged."""

    def __init__(self, input: Tensor, picks: dict[int, Tensor]) -> None:
        self.input, self.picks = input, picks
        dims, others = list(picks), [dim for dim in range(input.ndim) if dim not in picks]
        # NumPy's rule: the picked dimensions stay where they are if they are neighbours, and else go first.
        self.dim = dims[0] if dims[-1] - dims[0] < len(dims) else 0
        self.order = [*others[: self.dim], *dims, *others[self.dim :]]
        self.rows = input.permute(self.order).flatten(self.dim, self.dim + len(dims) - 1)
        *steps, _ = row_major([input.shape[dim] for dim in dims])
        *outer, index = picks.values()
        for part, step in zip(outer, steps, strict=True):
            index = index + part * step
        self.shape = (*self.rows.shape[: self.dim], *index.shape, *self.rows.shape[self.dim + 1 :])
        self.index = index.reshape(with_item((1,) * self.rows.ndim, self.dim, math.prod(index.shape)))

    @property
    def numpy_key(self) -> tuple[Any, ...]:
        return tuple(self.picks[dim].numpy() if dim in self.picks else slice(None) for dim in range(self.input.ndim))

    def scatter(self, value: Tensor) -> Tensor:
        """A copy of the input with `value` where the indices say."""
        source = value.to(self.rows.device).reshape(with_item(self.rows.shape, self.dim, self.index.numel()))
        rows = self.rows.apply(indexed.scatter, self.index, source, dim=self.dim, add=False)
        shape = [self.input.shape[dim] for dim in self.order]
        return rows.reshape(shape).permute(np.argsort(self.order).tolist()) if source.numel() else self.input


def _typed(input: Tensor, key: Any) -> Any:
    """One part of a key, as None, `...`, a slice, an int or a tensor."""
    if key is None or key is Ellipsis or isinstance(key, slice) or type(key) is int:
        return key
    if isinstance(key, Sequence) and not isinstance(key, str):
        key = np.array(key, None if len(key) else dtypes.int64)
    elif not (hasattr(key, "shape") or isinstance(key, bool)):
        raise IndexError(f"a tensor is indexed by integers, slices, None, ..., lists and tensors, got {key!r}")
    index = input._operand(key)
    is_known = (
        not index.ndim and index.dtype.kind in "iu" and (trace.state.trace is None or isinstance(key, np.generic))
    )
    return operator.index(key) if is_known else index


def _is_mask(key: Any) -> bool:
    return hasattr(key, "dtype") and key.dtype == dtypes.bool_


def _span(key: int | slice, size: int, dim: int) -> range:
    if isinstance(key, slice):
        span = range(size)[key]
        if span.step < 0:
            raise ValueError(f"a slice's step must be positive, got {span.step}: use flip")
        return span
    if not -size <= key < size:
        raise IndexError(f"index {key} is out of range for dimension {dim}, which has size {size}")
    return range(key % size, key % size + 1)
