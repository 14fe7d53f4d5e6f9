"""In eager mode a composite runs as one cached plan, and its backward pass as another."""

import inspect
from collections.abc import Callable, Sequence
from functools import lru_cache, partial, wraps
from typing import Any, NamedTuple, cast

import numpy as np

from flowcore import trees
from flowcore.devices import Device
from flowcore.runtime.array import Spec
from flowcore.runtime.dispatch import CACHED_PLANS, common_device
from flowcore.runtime.executable import Executable
from flowcore.runtime.trace import Lazy, Trace, state, tracing
from flowcore.tensors import autograd
from flowcore.tensors.creation import as_tensor, is_array
from flowcore.tensors.tensor import Tensor


class _Call(NamedTuple):
    """A call with its tensors taken out. Each other leaf is kept with its type, since 1 == 1.0 == True."""

    function: Callable[..., Any]
    structure: trees.Structure
    options: tuple[tuple[type, Any] | None, ...]

    def __call__(self, tensors: Sequence[Tensor]) -> Any:
        rest = iter(tensors)
        args, kwargs = trees.unflatten(self.structure, [next(rest) if o is None else o[1] for o in self.options])
        return self.function(*args, **kwargs)


def fused[**P, R: Tensor | None](function: Callable[P, R]) -> Callable[P, R]:
    """Decorate a function of tensors and hashable options, which uses no tensor but its arguments.

    It returns one tensor, or changes its arguments in place and returns None. Arrays are taken as tensors.
    """

    @wraps(function)
    def run(*args: P.args, **kwargs: P.kwargs) -> R:
        leaves, structure = trees.flatten((args, kwargs))
        device = common_device(function.__name__, [leaf for leaf in leaves if isinstance(leaf, Tensor)])
        leaves = [leaf if isinstance(leaf, Tensor) else _tensor_or_option(leaf, device) for leaf in leaves]
        tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        call = _Call(function, structure, tuple([None if isinstance(x, Tensor) else (type(x), x) for x in leaves]))
        try:
            if state.trace is not None:
                result = call(tensors)
                return cast(R, result if result is None else result._owning())
            results = _run(_forward(call, _specs(tensors)), tensors)
        except (AttributeError, TypeError):
            _check_tensors(function, args, kwargs)
            raise
        return cast(R, results[0]._record(function.__name__, partial(_pull_back, call), tensors) if results else None)

    return run


def _tensor_or_option(leaf: Any, device: Device) -> Any:
    """Another library's array is a tensor. A NumPy scalar is an option, such as a stride, and becomes a number."""
    if isinstance(leaf, np.generic):
        return leaf.item()
    return as_tensor(leaf, device=device) if hasattr(leaf, "__dlpack__") else leaf


def _check_tensors(function: Callable[..., Any], args: Any, kwargs: Any) -> None:
    """Explain a failure that came from passing something else for a tensor. A call that works pays nothing."""
    parameters = inspect.signature(function).parameters
    for name, value in [*zip(parameters, args, strict=False), *kwargs.items()]:
        if name in parameters and parameters[name].annotation is Tensor and not is_array(value):
            hint = "Use transforms.ToTensor()" if hasattr(value, "getpixel") else "Unpack it, or use flow.tensor"
            raise TypeError(
                f"{function.__name__.lstrip('_')}: expected a tensor as {name}, got {type(value).__name__}. {hint}"
            ) from None


def _specs(tensors: Sequence[Any]) -> tuple[Spec, ...]:
    return tuple([tensor._read().spec for tensor in tensors])


def _run(executable: Executable, tensors: Sequence[Any]) -> list[Tensor]:
    return [Tensor._wrap(array) for array in executable.run([tensor._value for tensor in tensors])]


def _compile(name: str, specs: Sequence[Spec], body: Callable[..., list[Tensor]]) -> Executable:
    trace = Trace(name)
    with tracing(trace), autograd.enable_grad():
        results = [cast(Lazy, result._read()) for result in body(*[Tensor(trace.argument(s)) for s in specs])]
    if trace.captures:
        raise RuntimeError(f"{name} is fused, and uses a tensor or array that it was not given: make that an argument")
    return Executable(trace, results)


@lru_cache(CACHED_PLANS)
def _forward(call: _Call, specs: tuple[Spec, ...]) -> Executable:
    def body(*tensors: Tensor) -> list[Tensor]:
        result = call(tensors)
        return [] if result is None else [result]

    return _compile(call.function.__name__, specs, body)


@lru_cache(CACHED_PLANS)
def _backward(call: _Call, wanted: tuple[bool, ...], specs: tuple[Spec, ...]) -> Executable:
    """Traces the forward pass again. The compiler keeps only the part that the gradients need."""

    def body(cotangent: Tensor, *tensors: Tensor) -> list[Tensor]:
        leaves = [tensor.requires_grad_() for tensor, wants in zip(tensors, wanted, strict=True) if wants]
        found = autograd.gradients(call(tensors), cotangent)
        cast(Trace, state.trace).checks.clear()
        return [found[leaf] if leaf in found else leaf.new_full(leaf.shape, 0) for leaf in leaves]

    return _compile(f"{call.function.__name__}_backward", specs, body)


def _pull_back(call: _Call, wanted: tuple[bool, ...], g: Tensor, _: Tensor, *tensors: Tensor) -> list[Tensor | None]:
    found = iter(_run(_backward(call, wanted, _specs([g, *tensors])), [g, *tensors]))
    return [next(found) if wants else None for wants in wanted]
