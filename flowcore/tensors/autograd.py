"""Reverse-mode differentiation. It runs on tensors, so the same pass is computed eagerly or traced."""

from __future__ import annotations

import inspect
import threading
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import wraps
from typing import TYPE_CHECKING, Any, NoReturn

from flowcore.ordering import reachable
from flowcore.runtime import trace
from flowcore.runtime.dispatch import Value
from flowcore.tensors.hooks import Hook, hooked

if TYPE_CHECKING:
    from flowcore.tensors.tensor import Tensor


Pullback = Callable[..., Sequence["Tensor | None"]]
"""(which operands want a gradient, cotangent, result, *operands) to a gradient for each operand."""


class _Mode(threading.local):
    recording = True


mode = _Mode()


def is_grad_enabled() -> bool:
    return mode.recording


class _Switch:
    """A context manager, or a decorator of functions, that turns recording on or off."""

    enabled: bool

    def __init__(self) -> None:
        self._outer: list[bool] = []

    def __enter__(self) -> None:
        self._outer.append(mode.recording)
        mode.recording = self.enabled

    def __exit__(self, *error: object) -> None:
        mode.recording = self._outer.pop()

    def __call__[**P, R](self, function: Callable[P, R]) -> Callable[P, R]:
        if inspect.isgeneratorfunction(function):
            raise TypeError(f"{type(self).__name__} cannot decorate a generator: use `with` between its yields")

        @wraps(function)
        def switched(*args: P.args, **kwargs: P.kwargs) -> R:
            with type(self)():
                return function(*args, **kwargs)

        return switched


class no_grad(_Switch):
    enabled = False


class enable_grad(_Switch):
    enabled = True


inference_mode = no_grad


class set_grad_enabled:
    """Takes effect at once, and as a context manager ends with its block."""

    def __init__(self, enabled: bool) -> None:
        self._outer, mode.recording = mode.recording, bool(enabled)

    def __enter__(self) -> None:
        return

    def __exit__(self, *error: object) -> None:
        mode.recording = self._outer


class Step:
    """How one tensor was computed: its `grad_fn`."""

    _hooks: tuple[Hook, ...] = ()

    def __init__(self, name: str, pullback: Pullback, result: Tensor, operands: Sequence[Tensor]) -> None:
        self.name, self.pullback, self.trace = name, pullback, trace.state.trace
        self.sources = [(operand.grad_fn or operand) if operand.requires_grad else None for operand in operands]
        # Values and not tensors, so that the result does not refer to itself.
        values = [tensor._read() for tensor in (result, *operands)]
        self.saved: list[tuple[Value, int]] | None = [(value, value.storage.version) for value in values]

    def __repr__(self) -> str:
        return f"<{self.name}>"


def gradients(
    root: Tensor, cotangent: Tensor, retain_graph: bool = False, kept: Collection[Step | None] = ()
) -> dict[Any, Tensor]:
    """Return the gradient of each leaf that `root` was computed from, and of the result of each of the `kept` steps."""
    start = root.grad_fn or root
    pending: dict[Any, Tensor] = {start: cotangent}
    order = reachable([start], lambda s: [x for x in s.sources if x is not None] if isinstance(s, Step) else ())
    with no_grad():
        for step in reversed(order):
            if step not in pending:
                continue
            for hook in step._hooks:
                pending[step] = hooked(hook, pending[step])
            if not isinstance(step, Step):
                continue
            result, *operands = [root._wrap(value) for value in _recall(step, retain_graph)]
            wanted = tuple(source is not None for source in step.sources)
            found = step.pullback(wanted, pending[step] if step in kept else pending.pop(step), result, *operands)
            for source, operand, gradient in zip(step.sources, operands, found, strict=True):
                if source is not None and gradient is not None:
                    if (gradient.shape, gradient.dtype) != (operand.shape, operand.dtype):
                        gradient = gradient.sum_to_size(operand.shape).to(operand.dtype)
                    pending[source] = pending[source] + gradient if source in pending else gradient
    return pending


def first_cotangent(name: str, root: Tensor, gradient: Any) -> Tensor:
    """What a backward pass from `root` starts with, if the caller gave it `gradient`."""
    if not root.requires_grad:
        raise RuntimeError(f"{name}: this tensor was not computed from any that requires grad, or under no_grad")
    if gradient is None and root.numel() != 1:
        raise RuntimeError(f"{name}: expected one element, got shape {root.shape}. Take a mean() or sum()")
    cotangent = root.new_ones(root.shape) if gradient is None else root._operand(gradient).to(root.dtype)
    if cotangent.shape != root.shape:
        raise RuntimeError(f"{name}: expected a gradient of shape {root.shape}, got {cotangent.shape}")
    return cotangent


def clear_gradients(leaves: Iterable[Tensor], set_to_none: bool) -> None:
    for leaf in leaves:
        leaf.grad = None if set_to_none or leaf.grad is None else leaf.grad.zero_()


def _recall(step: Step, retain_graph: bool) -> list[Any]:
    if step.trace is not trace.state.trace:
        raise RuntimeError(f"backward: {step.name} was computed outside the graph. Compute it in build, or detach() it")
    if step.saved is None:
        raise RuntimeError(
            f"backward: {step.name} has been through a backward pass already, which freed its operands. "
            "Run the forward pass again, or pass retain_graph=True the first time"
        )
    saved, step.saved = step.saved, step.saved if retain_graph else None
    return [value if value.storage.version == then else _Overwritten(step.name, value) for value, then in saved]


class _Overwritten:
    """Stands in for a saved value that has since changed. Most gradients never look past its shape."""

    def __init__(self, name: str, value: Value) -> None:
        self.name, self.shape, self.dtype, self.device = name, value.shape, value.dtype, value.device

    def __getattr__(self, attribute: str) -> NoReturn:
        raise RuntimeError(
            f"backward: the gradient of {self.name} needs a tensor of shape {self.shape} that has since been "
            "changed in place. Use the out-of-place op, or call backward() before the change"
        )
