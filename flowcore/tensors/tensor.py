"""A tensor is a value, in memory or in a trace, together with its place in autograd."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from flowcore import dtypes
from flowcore.devices import CPU, Device
from flowcore.dtypes import DType, Number, Shape
from flowcore.ops import pointwise, sources
from flowcore.ops.record import Op
from flowcore.runtime import dispatch, trace
from flowcore.runtime.array import Array, HostArray, is_dense
from flowcore.runtime.dispatch import Value
from flowcore.tensors import arithmetic, autograd, reductions, shapes
from flowcore.tensors.autograd import Pullback, Step


def _converter(dtype: DType) -> Callable[[Tensor], Tensor]:
    return lambda tensor: tensor.to(dtype)


class Tensor:
    """Made by `flow.tensor`, `flow.as_tensor`, `flow.zeros` and the like."""

    __array_priority__ = 100  # `array + tensor` is then ours to compute, and keeps its gradient.

    grad_fn: Step | None = None
    _requires_grad = False
    _grad: Tensor | None = None
    _viewed_at: int | None = None
    """For a view, its storage's count of recorded writes when it was taken."""

    def __init__(self, value: Value) -> None:
        if not isinstance(value, Array | trace.Lazy):
            raise TypeError(f"Tensor() does not take a {type(value).__name__}: use flow.tensor(data)")
        self._value = value

    @property
    def shape(self) -> Shape:
        return self._value.shape

    @property
    def dtype(self) -> DType:
        return self._value.dtype

    @property
    def device(self) -> Device:
        return self._value.device

    @property
    def ndim(self) -> int:
        return len(self._value.shape)

    @property
    def is_lazy(self) -> bool:
        return isinstance(self._value, trace.Lazy)

    # Applying ops

    def apply(self, op: Op, *others: Tensor, **attrs: Any) -> Tensor:
        """Apply a primitive to this tensor and `others`, and record it for the backward pass."""
        operands = (self, *others)
        values = [operand._read() for operand in operands]
        result = self._wrap(dispatch.apply(op, values, attrs))
        if result._value.storage is values[0].storage:
            result._viewed_at = values[0].storage.recorded_writes
        return result._record(op.name, partial(_pull_back_op, op, attrs), operands)

    def _record(self, name: str, pullback: Pullback, operands: Sequence[Tensor]) -> Tensor:
        """Note that this new tensor was computed from `operands`, if they want a gradient."""
        if autograd.mode.recording and self.dtype.kind == "f":
            for operand in operands:
                operand._check_view()
            if any(operand._requires_grad for operand in operands):
                self.grad_fn, self._requires_grad = Step(name, pullback, self, operands), True
        return self

    def _read(self) -> Value:
        """The value for an op: lazy under a trace, an array otherwise."""
        value, active = self._value, trace.state.trace
        if isinstance(value, trace.Lazy):
            if value.trace is not active:
                raise RuntimeError("this tensor is left over from a graph's build: return it from build instead")
            self._check_view()
        elif active is not None and isinstance(value, Array):
            return active.capture(self, value)
        return value

    def _check_view(self) -> None:
        if self._viewed_at is not None and self._viewed_at != self._value.storage.recorded_writes:
            raise RuntimeError(
                "this view was taken before its base was changed in place, which autograd and graphs "
                "cannot follow. Take the view after the change"
            )

    @staticmethod
    def _wrap(value: Value) -> Tensor:
        tensor = Tensor.__new__(Tensor)
        tensor._value = value
        return tensor

    def _operand(self, data: Any, dtype: DType | None = None) -> Tensor:
        """A number, or a NumPy or DLPack array, as a tensor that can be used with this one."""
        if isinstance(data, Tensor):
            return data
        if type(data) in dtypes.OF_NUMBER:
            return self._source(sources.full, CPU, shape=(), value=data, dtype=dtype or dtypes.OF_NUMBER[type(data)])
        return self._wrap(HostArray.of(data)).to(self.device)

    @staticmethod
    def _source(op: Op, device: Device, **attrs: Any) -> Tensor:
        return Tensor._wrap(dispatch.apply(op, (), attrs, device))

    def _owning(self) -> Tensor:
        """Say that this is a view only of a temporary, so it can be written like any result."""
        self._viewed_at = None
        return self

    # Writing

    def copy_(self, source: Any) -> Self:
        """Overwrite the elements. Every in-place method ends here."""
        source = self._operand(source, self.dtype).to(self.dtype)
        if source.shape != self.shape:
            source = source.expand(self.shape)
        recording = autograd.mode.recording and (self._requires_grad or source._requires_grad)
        if recording and self._requires_grad and self.grad_fn is None:
            raise RuntimeError("cannot write to a leaf that requires grad: do it under flow.no_grad()")
        followed = recording or trace.state.trace is not None
        if followed and self._viewed_at is not None:
            raise RuntimeError("autograd and graphs cannot write through a view: clone() it, or use flow.where")
        if recording:
            source = source.to(self.device).clone()
            self.grad_fn, self._requires_grad = source.grad_fn, source._requires_grad
        target = self._read()
        dispatch.write(target, source._read())
        target.storage.recorded_writes += followed
        return self

    def fill_(self, value: Number) -> Self:
        return self.copy_(value)

    def zero_(self) -> Self:
        return self.copy_(0)

    def __setitem__(self, key: Any, value: Any) -> None:
        self[key].copy_(value)

    # Autograd

    @property
    def requires_grad(self) -> bool:
        return self._requires_grad

    @requires_grad.setter
    def requires_grad(self, wanted: bool) -> None:
        if wanted and self.dtype.kind != "f":
            raise RuntimeError(f"only a floating-point tensor can require grad, and this one is {self.dtype}")
        if self.grad_fn is not None and not wanted:
            raise RuntimeError("only a leaf can stop requiring grad: use detach()")
        self._requires_grad = wanted

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        self.requires_grad = requires_grad
        return self

    @property
    def grad(self) -> Tensor | None:
        return self._grad if trace.state.trace is None else trace.state.trace.gradients.get(self)

    @grad.setter
    def grad(self, gradient: Tensor | None) -> None:
        if gradient is not None and (gradient.shape, gradient.dtype) != (self.shape, self.dtype):
            raise RuntimeError(f"grad must be {self.dtype} {self.shape}, got {gradient.dtype} {gradient.shape}")
        if trace.state.trace is None:
            self._grad = gradient
        else:
            trace.state.trace.gradients[self] = gradient

    def backward(self, gradient: Any = None, retain_graph: bool = False) -> None:
        """Add to `.grad` of every leaf that this tensor was computed from."""
        if not self._requires_grad:
            raise RuntimeError("backward: this tensor was not computed from any that requires grad, or under no_grad")
        if gradient is None and self.numel() != 1:
            raise RuntimeError(f"backward: expected one element, got shape {self.shape}. Take a mean() or sum()")
        cotangent = self.new_ones(self.shape) if gradient is None else self._operand(gradient).to(self.dtype)
        if cotangent.shape != self.shape:
            raise RuntimeError(f"backward: expected a gradient of shape {self.shape}, got {cotangent.shape}")
        with autograd.no_grad():
            for leaf, found in autograd.gradients(self, cotangent, retain_graph).items():
                leaf.grad = found.to(leaf.device).clone() if leaf.grad is None else leaf.grad.add_(found)

    def detach(self) -> Tensor:
        alias = self._wrap(self._read())
        alias._viewed_at = self._viewed_at if trace.state.trace and self._value is alias._value else None
        return alias

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, other: Tensor) -> None:
        if trace.state.trace is None:
            self._value, self._viewed_at = self._operand(other)._read(), None
        elif other._read() is not self._read():
            raise RuntimeError("a graph cannot assign to .data: write with .data.copy_(...) instead")

    # Converting

    def to(self, *targets: Any, device: Any = None, dtype: Any = None, non_blocking: bool = False) -> Tensor:
        """`targets` are a device, a dtype, or a tensor to take both from. Copies always finish at once."""
        for target in targets:
            if isinstance(target, Tensor):
                device, dtype = target.device, target.dtype
            elif isinstance(target, str | Device):
                device = target
            elif not isinstance(target, bool | None):
                dtype = target
        result = self
        if dtype is not None and self.dtype != dtype:
            result = result.apply(pointwise.cast, dtype=dtypes.checked(dtype))
        if device is not None and (device := Device(device)) is not self.device:
            moved = self._wrap(dispatch.move(result._read(), device))
            result = moved._record("to", lambda wanted, g, y, x: [g.to(x.device)], [result])
        return result

    def type(self, dtype: DType) -> Tensor:
        return self.to(dtype=dtype)

    def cpu(self) -> Tensor:
        return self.to(CPU)

    def cuda(self) -> Tensor:
        return self.to("cuda")

    def clone(self) -> Tensor:
        return self.apply(pointwise.copy)

    def contiguous(self) -> Tensor:
        value = self._read()
        strides = value.node.strides if isinstance(value, trace.Lazy) else value.spec.strides
        return self if strides is None or is_dense(self.shape, strides) else self.clone()

    def new_full(self, size: Sequence[int], fill_value: Number) -> Tensor:
        return self._source(sources.full, self.device, shape=tuple(size), value=fill_value, dtype=self.dtype)

    def new_ones(self, size: Sequence[int]) -> Tensor:
        return self.new_full(size, 1)

    # Reading values

    def numpy(self) -> NDArray[Any]:
        """The values: shared with a tensor on the CPU, and a copy of them from a GPU."""
        return self._concrete(".numpy()")

    def item(self) -> Any:
        return self._single(".item()")

    def tolist(self) -> Any:
        return self._concrete(".tolist()").tolist()

    def _concrete(self, action: str) -> NDArray[Any]:
        value = self._read()
        if isinstance(value, trace.Lazy):
            raise AssertionError(
                f"{action} is not allowed in nn.Graph.build, where tensors have no values yet. "
                "Return the tensor from build and read it outside"
            )
        return value.numpy()

    def _single(self, action: str) -> Any:
        values = self._concrete(action)
        if values.size != 1:
            raise RuntimeError(f"{action} needs a tensor with one element, got shape {self.shape}")
        return values.item()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        return np.array(self._concrete("np.asarray"), dtype, copy=copy)

    def __dlpack__(self, **options: Any) -> Any:
        return self._concrete("DLPack export").__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return np.empty(0).__dlpack_device__()  # From a GPU, the export is a copy on the host.

    def __bool__(self) -> bool:
        return bool(self._single("`if tensor:`"))

    def __int__(self) -> int:
        return int(self._single("int()"))

    def __float__(self) -> float:
        return float(self._single("float()"))

    def __index__(self) -> int:
        if self.dtype.kind == "f" or self.numel() != 1:
            raise TypeError(f"only a tensor of one integer is an index, and this is {self.dtype} {self.shape}")
        return int(self)

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("a 0-d tensor has no len() and cannot be iterated: use .item()")
        return self.shape[0]

    def __iter__(self) -> Iterator[Tensor]:
        return map(self.__getitem__, range(len(self)))

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if spec or not (self.shape or trace.state.trace) else repr(self)

    def __repr__(self) -> str:
        if isinstance(self._value, trace.Lazy):
            return f"tensor(..., size={self.shape}, dtype={self.dtype}, is_lazy='True')"
        parts = [np.array2string(self._value.numpy(), precision=4, separator=", ", prefix="tensor(")]
        parts += [f"device='{self.device}'"] * (self.device is not CPU)
        parts += [f"dtype={self.dtype}"] * (self.dtype not in dtypes.OF_NUMBER.values())
        parts += [f"grad_fn={self.grad_fn}" if self.grad_fn else "requires_grad=True"] * self._requires_grad
        return f"tensor({', '.join(parts)})"

    def __getstate__(self) -> tuple[NDArray[Any], Device, bool]:
        return self._concrete("pickling"), self.device, self._requires_grad

    def __setstate__(self, saved: tuple[NDArray[Any], Device, bool]) -> None:
        values, device, self._requires_grad = saved
        self._value = HostArray.of(values).to(device)

    __hash__ = object.__hash__

    add = __add__ = __radd__ = arithmetic.add
    sub = __sub__ = arithmetic.sub
    mul = __mul__ = __rmul__ = arithmetic.mul
    div = __truediv__ = arithmetic.div
    pow = __pow__ = arithmetic.power
    matmul = __matmul__ = arithmetic.matmul
    neg = __neg__ = arithmetic.neg
    abs = __abs__ = arithmetic.absolute
    __rsub__ = arithmetic.reflected(arithmetic.sub)
    __rtruediv__ = arithmetic.reflected(arithmetic.div)
    __rmatmul__ = arithmetic.reflected(arithmetic.matmul)
    add_ = __iadd__ = arithmetic.in_place(arithmetic.add)
    sub_ = __isub__ = arithmetic.in_place(arithmetic.sub)
    mul_ = __imul__ = arithmetic.in_place(arithmetic.mul)
    div_ = __itruediv__ = arithmetic.in_place(arithmetic.div)
    relu_ = arithmetic.in_place(arithmetic.relu)
    exp, log, sqrt, relu = arithmetic.exp, arithmetic.log, arithmetic.sqrt, arithmetic.relu
    maximum, minimum = arithmetic.maximum, arithmetic.minimum
    where, masked_fill, isnan = arithmetic.where, arithmetic.masked_fill, arithmetic.isnan

    eq = __eq__ = arithmetic.eq  # type: ignore[assignment]
    ne = __ne__ = arithmetic.ne  # type: ignore[assignment]
    lt = __lt__ = arithmetic.lt
    le = __le__ = arithmetic.le
    gt = __gt__ = arithmetic.gt
    ge = __ge__ = arithmetic.ge
    __and__ = __rand__ = arithmetic.bitwise_and
    __or__ = __ror__ = arithmetic.bitwise_or
    __xor__ = __rxor__ = arithmetic.bitwise_xor
    __invert__ = arithmetic.invert

    size, dim, numel = shapes.size, shapes.dim, shapes.numel
    reshape, view, view_as, flatten = shapes.reshape, shapes.view, shapes.view_as, shapes.flatten
    squeeze, unsqueeze, expand, unfold = shapes.squeeze, shapes.unsqueeze, shapes.expand, shapes.unfold
    permute, transpose, t = shapes.permute, shapes.transpose, shapes.t
    T, mT = property(shapes.t), property(shapes.matrix_transpose)
    __getitem__ = shapes.select

    sum, mean, sum_to_size = reductions.total, reductions.mean, reductions.sum_to_size
    amax, amin, argmax = reductions.amax, reductions.amin, reductions.argmax
    max, any, all = reductions.largest, reductions.any_true, reductions.all_true

    float, double = _converter(dtypes.float32), _converter(dtypes.float64)
    int, long, bool = _converter(dtypes.int32), _converter(dtypes.int64), _converter(dtypes.bool_)


def _pull_back_op(op: Op, attrs: dict[str, Any], wanted: Sequence[bool], *tensors: Tensor) -> list[Tensor | None]:
    rules = zip(op.gradients, wanted, strict=True)
    return [rule(*tensors, **attrs) if rule and wants else None for rule, wants in rules]
