"""A tensor is a value, in memory or in a trace, together with its place in autograd."""

from __future__ import annotations

import math
from collections.abc import Container, Iterator, Sequence
from functools import partial
from typing import Any, Self

from numpy.typing import NDArray

from flowcore import dtypes
from flowcore.devices import CPU, Device
from flowcore.dtypes import DType, Number, Shape
from flowcore.ops import pointwise, sources
from flowcore.ops.record import Op
from flowcore.runtime import dispatch, trace
from flowcore.runtime.array import Array, HostArray, Storage, is_dense
from flowcore.runtime.dispatch import Value
from flowcore.tensors import autograd, hooks, reading
from flowcore.tensors.autograd import Pullback, Step
from flowcore.tensors.methods import Methods
from flowcore.tensors.shapes import sizes


class Tensor(Methods):
    """Made by `flow.tensor`, `flow.as_tensor`, `flow.zeros` and the like."""

    __array_priority__ = 100  # `array + tensor` is then ours to compute, and keeps its gradient.

    grad_fn: Step | None = None
    _requires_grad = False
    _grad: Tensor | None = None
    _hooks: tuple[hooks.Hook, ...] = ()
    _viewed_at: int | None = None
    """For a view, its storage's count of recorded writes when it was taken."""

    def __init__(self, *given: Any) -> None:
        """Wraps a value of the runtime. Given data or sizes, it is `FloatTensor`."""
        if not (given and isinstance(given[0], Array | trace.Lazy)):
            from flowcore.tensors.creation import TensorType  # It needs the finished class.

            given = (TensorType(dtypes.float32)(*given)._value,)
        self._value: Value = given[0]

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

    @property
    def is_cuda(self) -> bool:
        return self.device is not CPU

    def is_floating_point(self) -> bool:
        return dtypes.is_float(self._value.dtype)

    def element_size(self) -> int:
        return self.dtype.itemsize

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("a 0-d tensor has no len() and cannot be iterated: use .item()")
        return self.shape[0]

    def __iter__(self) -> Iterator[Tensor]:
        return map(self.__getitem__, range(len(self)))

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
        if autograd.mode.recording and self.is_floating_point():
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

    @staticmethod
    def _places(shape: Shape, device: Device) -> Tensor:
        """The elements of `shape`, numbered in order."""
        dtype = dtypes.int32 if math.prod(shape) < 2**30 else dtypes.int64
        return Tensor._source(sources.iota, device, size=math.prod(shape), dtype=dtype).reshape(shape)

    def _places_along(self, dims: Sequence[int]) -> Tensor:
        """Numbers the elements along `dims`, in a shape that broadcasts with this tensor."""
        return self._places(tuple(size if d in dims else 1 for d, size in enumerate(self.shape)), self.device)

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
        followed = self._follows_write(source)
        if followed and self._viewed_at is not None:
            raise RuntimeError("autograd and graphs cannot write through a view: write x[0] = x[0] + 1")
        if recording:
            written = self._wrap(source._read())._record("copy_", lambda _, g, y, x: [g.to(x.device)], [source])
            self.grad_fn, self._requires_grad = written.grad_fn, written._requires_grad
        target = self._read()
        dispatch.write(target, source._read())
        target.storage.recorded_writes += followed
        return self

    def fill_(self, value: Number) -> Self:
        return self.copy_(value)

    def zero_(self) -> Self:
        return self.copy_(0)

    def _follows_write(self, source: Tensor) -> bool:
        """Whether autograd or a trace has to know of a write, which must then be to a whole tensor."""
        recording = autograd.mode.recording and (self._requires_grad or source._requires_grad)
        return recording or trace.state.trace is not None

    # Autograd

    @property
    def requires_grad(self) -> bool:
        return self._requires_grad

    @requires_grad.setter
    def requires_grad(self, wanted: bool) -> None:
        if wanted and not self.is_floating_point():
            raise RuntimeError(f"only a floating-point tensor can require grad, and this one is {self.dtype}")
        if self.grad_fn is not None and not wanted:
            raise RuntimeError("only a leaf can stop requiring grad: use detach()")
        self._requires_grad = wanted

    @property
    def is_leaf(self) -> bool:
        return self.grad_fn is None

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
        cotangent = autograd.first_cotangent("backward", self, gradient)
        with autograd.no_grad():
            scale = trace.state.trace and trace.state.trace.loss_scale
            cotangent = cotangent if scale is None else (cotangent * scale).to(self.dtype)
            taken = {cotangent._value.storage}
            for leaf, found in autograd.gradients(self, cotangent, retain_graph).items():
                found = found if scale is None else (found / scale).to(leaf.dtype)
                if leaf.grad is not None:
                    leaf.grad.add_(found)
                elif found._is_spare(taken) and found.device is leaf.device:
                    leaf.grad = found
                else:
                    leaf.grad = found.to(leaf.device).clone()
                taken.add(found._value.storage)

    register_hook = hooks.register_hook

    def _is_spare(self, taken: Container[Storage]) -> bool:
        """Whether this gradient is a plain new array, which a leaf can keep without a copy."""
        value = self._value
        is_whole = isinstance(value, Array) and self._viewed_at is None and value.storage not in taken
        return is_whole and value.writeable and self.is_contiguous()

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

    def to(
        self,
        *targets: Any,
        device: Any = None,
        dtype: Any = None,
        non_blocking: bool = False,
        memory_format: Any = None,
    ) -> Tensor:
        """`targets` are a device, a dtype, or a tensor to take both from. The last two options have no effect."""
        for target in targets:
            if isinstance(target, Tensor):
                device, dtype = target.device, target.dtype
            elif isinstance(target, str | Device):
                device = target
            elif not isinstance(target, bool | None):
                dtype = target
        result = self
        if dtype is not None and dtype is not self.dtype and self.dtype != (dtype := dtypes.checked(dtype)):
            result = result.apply(pointwise.cast, dtype=dtype)
        if device is not None and (device := Device(device)) is not self.device:
            moved = self._wrap(dispatch.move(result._read(), device))
            result = moved._record("to", lambda wanted, g, y, x: [g.to(x.device)], [result])
        return result

    def type(self, dtype: DType) -> Tensor:
        return self.to(dtype=dtype)

    def type_as(self, other: Tensor) -> Tensor:
        return self.to(other)

    def cpu(self) -> Tensor:
        return self.to(CPU)

    def cuda(self, device: int | None = None, non_blocking: bool = False) -> Tensor:
        return self.to(Device("cuda", device))

    def clone(self) -> Tensor:
        return self.apply(pointwise.copy)

    def is_contiguous(self) -> bool:
        value = self._read()
        strides = value.node.strides if isinstance(value, trace.Lazy) else value.spec.strides
        return strides is None or is_dense(self.shape, strides)

    def contiguous(self, memory_format: Any = None) -> Tensor:
        return self if self.is_contiguous() else self.clone()

    def new_full(self, size: Sequence[int], fill_value: Number, *, dtype: Any = None, device: Any = None) -> Tensor:
        device, dtype = Device(device) if device else self.device, dtypes.checked(dtype or self.dtype)
        return self._source(sources.full, device, shape=tuple(size), value=fill_value, dtype=dtype)

    def new_ones(self, *size: Any, **options: Any) -> Tensor:
        return self.new_full(sizes(size), 1, **options)

    def new_zeros(self, *size: Any, **options: Any) -> Tensor:
        return self.new_full(sizes(size), 0, **options)

    # Leaving the engine

    numpy, item, tolist = reading.numpy, reading.item, reading.tolist
    __array__, __dlpack__, __dlpack_device__ = reading.as_array, reading.dlpack, reading.dlpack_device
    __cuda_array_interface__ = property(reading.cuda_array_interface)
    __bool__, __int__, __float__, __index__ = reading.as_bool, reading.as_int, reading.as_float, reading.as_index
    __format__, __repr__ = reading.formatted, reading.described

    def __getstate__(self) -> tuple[NDArray[Any], Device, bool]:
        return reading.concrete(self, "pickling"), self.device, self._requires_grad

    def __setstate__(self, saved: tuple[NDArray[Any], Device, bool]) -> None:
        values, device, self._requires_grad = saved
        self._value = HostArray.of(values).to(device)


def _pull_back_op(op: Op, attrs: dict[str, Any], wanted: Sequence[bool], *tensors: Tensor) -> list[Tensor | None]:
    rules = zip(op.gradients, wanted, strict=True)
    return [rule(*tensors, **attrs) if rule and wants else None for rule, wants in rules]
