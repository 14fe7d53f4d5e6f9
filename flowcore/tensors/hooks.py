"""A hook is a function that a module or a tensor calls, until `remove()` or the end of a `with` block.

The owner keeps them in a tuple, so a hook can remove itself, and a graph has nothing to watch where there are none.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar, Self

if TYPE_CHECKING:
    from flowcore.tensors.tensor import Tensor


class Hook:
    def __init__(
        self, owner: object, place: str, function: Callable[..., Any], with_kwargs: bool = False, prepend: bool = False
    ) -> None:
        if not callable(function):
            raise TypeError(f"a hook must be a function, got {function!r}")
        self._owner, self._place, self.function, self.with_kwargs = owner, place, function, with_kwargs
        others = getattr(owner, place)
        self._store((self, *others) if prepend else (*others, self))

    def remove(self) -> None:
        self._store(tuple(hook for hook in getattr(self._owner, self._place) if hook is not self))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.remove()

    def _store(self, hooks: tuple[Hook, ...]) -> None:
        setattr(self._owner, self._place, hooks)


class LeafHook(Hook):
    """On a tensor that a plan may have captured."""

    tensor_hooks_edited: ClassVar[int] = 0
    """Graphs watch this one count, which costs a call less than looking at every parameter."""

    def _store(self, hooks: tuple[Hook, ...]) -> None:
        super()._store(hooks)
        LeafHook.tensor_hooks_edited += 1


def register_hook(tensor: Tensor, hook: Callable[[Tensor], Tensor | None]) -> Hook:
    """Call `hook(gradient)` in each backward pass. What it returns, unless None, replaces the gradient."""
    if not tensor.requires_grad:
        raise RuntimeError("register_hook: this tensor was not computed from any that requires grad, or under no_grad")
    return (Hook if tensor.grad_fn or tensor.is_lazy else LeafHook)(tensor.grad_fn or tensor, "_hooks", hook)


def hooked(hook: Hook, gradient: Tensor) -> Tensor:
    """Copies go in and out: other tensors may share this gradient, and a hook may keep or change its own."""
    given = gradient.clone()
    result = given if (replaced := hook.function(given)) is None else given._operand(replaced)
    if (result.shape, result.dtype) != (gradient.shape, gradient.dtype):
        raise RuntimeError(
            f"backward: a hook must return None or a {gradient.dtype} {gradient.shape} gradient, "
            f"got {result.dtype} {result.shape}"
        )
    return result.clone()
