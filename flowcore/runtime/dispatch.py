"""The one interception point: an op adds a node to the trace, computes in NumPy, or runs a small plan."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from flowcore.compiler.kernel import Layout
from flowcore.devices import CPU, Device
from flowcore.ir import make_node
from flowcore.ops import pointwise, sources, views
from flowcore.ops.record import Family, Op
from flowcore.runtime.array import Array, GpuArray, HostArray, Spec, is_dense
from flowcore.runtime.executable import Executable, check_writeable
from flowcore.runtime.trace import Lazy, Trace, state
from flowcore.symbolic.index import make_axes, position

type Value = Array | Lazy

CACHED_PLANS = 1024
FILLED_ON_HOST = 1 << 14
"""A GPU array of more elements is filled with one number by a kernel, which is worth compiling."""


def apply(op: Op, values: Sequence[Any], attrs: dict[str, Any], device: Device = CPU) -> Value:
    """`values` are all lazy under a trace, and all arrays otherwise. `device` is for an op with no operands."""
    if values:
        device = common_device(op.name, values)
    if (trace := state.trace) is not None:
        node = make_node(op, *[value.node for value in values], **attrs)
        return Lazy(trace, node, device, values[0].storage if op.family is Family.VIEW else None)
    shape = op.shape(*[value.shape for value in values], **attrs)
    if op is sources.full and device is not CPU:
        filled, number = GpuArray.empty(shape, attrs["dtype"], device), apply(op, (), {**attrs, "shape": ()})
        write(filled, apply(views.expand, [number], {"shape": shape}))
        return filled
    if (device is CPU and not op.slow_in_numpy) or op.family is Family.SOURCE:
        with np.errstate(all="ignore"):
            result = np.asarray(op.numpy(*[value.values for value in values], **attrs))
        is_view = op.family is Family.VIEW and (not result.size or np.may_share_memory(result, values[0].values))
        return HostArray(result, values[0].storage if is_view else None).to(device)
    if op.family is Family.VIEW and (view := _gpu_view(op, values[0], shape, attrs)):
        return view
    return _plan(op, tuple([value.spec for value in values]), tuple(attrs.items())).run(values)[0]


def move(value: Value, device: Device) -> Value:
    """Under a trace this only relabels: the plan copies what it needs to its own device, and results back."""
    return Lazy(value.trace, value.node, device) if isinstance(value, Lazy) else value.to(device)


def write(target: Any, source: Any) -> None:
    """Copy `source` into `target`. They have one shape and dtype, and may overlap."""
    check_writeable(target)
    target.storage.version += 1
    if isinstance(target, Lazy):
        target.trace.write(target, source.node)
    elif isinstance(target, HostArray):
        np.copyto(target.values, source.numpy())
    elif source.device is CPU and not any(source.spec.strides) and source.values.size > FILLED_ON_HOST:
        number = HostArray(np.array(source.values.flat[0])).to(target.device)
        _copy_plan(target.spec, number.spec).run([target, number])
    elif source.device is CPU and is_dense(target.shape, target.spec.strides):
        target.upload(source.values)
    else:
        source = apply(pointwise.copy, [source], {}) if source.storage is target.storage else source.to(target.device)
        _copy_plan(target.spec, source.spec).run([target, source])


def common_device(name: str, values: Sequence[Any]) -> Device:
    """A 0-d value on the CPU goes with any device."""
    devices = {value.device for value in values if value.shape or value.device is not CPU}
    if len(devices) > 1:
        listed = " and ".join(sorted(map(str, devices)))
        raise RuntimeError(f"{name}: expected tensors on one device, got {listed}. Move them with .to(device)")
    return devices.pop() if devices else CPU


def _gpu_view(op: Op, array: GpuArray, shape: tuple[int, ...], attrs: dict[str, Any]) -> GpuArray | None:
    """Read the view's strides off its index map. There are none if a reshape needs a copy."""
    if 0 in shape:
        return GpuArray(array.storage, array.address, array.spec._replace(shape=shape, strides=(0,) * len(shape)))
    axes = make_axes("i", shape)
    (source,) = op.access(position(axes), array.shape, **attrs).positions
    offset = Layout(array.shape, array.spec.strides).offset(source)
    if offset.divisions:
        return None
    spec = array.spec._replace(shape=shape, strides=tuple(offset.terms.get(axis, 0) for axis in axes))
    writeable = array.writeable and op not in (views.expand, views.unfold)
    return GpuArray(array.storage, array.address + offset.constant * array.dtype.itemsize, spec, writeable)


@lru_cache(CACHED_PLANS)
def _plan(op: Op, specs: tuple[Spec, ...], attrs: tuple[tuple[str, Any], ...]) -> Executable:
    trace = Trace(op.name)
    node = make_node(op, *[trace.argument(spec).node for spec in specs], **dict(attrs))
    return Executable(trace, [Lazy(trace, node, trace.device)])


@lru_cache(CACHED_PLANS)
def _copy_plan(target: Spec, source: Spec) -> Executable:
    trace = Trace("copy")
    trace.write(trace.argument(target), make_node(views.expand, trace.argument(source).node, shape=target.shape))
    return Executable(trace, [], guarded=False)
