"""A module's parameters, buffers and children are its plain attributes, in the order they were assigned."""

from __future__ import annotations

import textwrap
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, Self, TypeVar

from flowcore.runtime import trace
from flowcore.tensors.autograd import clear_gradients, no_grad
from flowcore.tensors.creation import as_tensor
from flowcore.tensors.tensor import Tensor

T = TypeVar("T")


class Parameter(Tensor):
    """A tensor that a module trains. It shares the memory of `data`."""

    def __init__(self, data: Any, requires_grad: bool = True) -> None:
        if trace.state.trace is not None:
            raise RuntimeError("a Parameter cannot be made in build or forward: make layers in __init__")
        super().__init__(as_tensor(data)._read())
        self.requires_grad = requires_grad


class IncompatibleKeys(NamedTuple):
    missing_keys: list[str]
    unexpected_keys: list[str]


class Module:
    def __init__(self) -> None:
        self.training = True
        self._buffers: dict[str, bool] = {}
        """Whether each buffer belongs in the state dict."""

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError(f"{type(self).__name__} has no forward method")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.forward(*args, **kwargs)

    def __setattr__(self, name: str, value: Any) -> None:
        if isinstance(value, Module | Parameter) and "_buffers" not in vars(self):
            raise AttributeError(f"call super().__init__() before assigning {type(self).__name__}.{name}")
        if isinstance(vars(self).get(name), Parameter) and not isinstance(value, Parameter | None):
            raise TypeError(f"{name} is a parameter: assign an nn.Parameter, or copy_() into it under no_grad")
        old, active = vars(self).get(name), trace.state.trace
        is_replaced = isinstance(old, Tensor) and value is not old
        if active and is_replaced and (name in self._buffers or old in active.captures):
            raise RuntimeError(f"a graph cannot replace the tensor {name!r}: write to it with self.{name}.copy_(...)")
        super().__setattr__(name, value)

    def add_module(self, name: str, module: Module) -> None:
        if not isinstance(module, Module):
            raise TypeError(f"expected a Module, got {module!r}. A layer is made by calling its class")
        setattr(self, name, module)

    def register_buffer(self, name: str, tensor: Tensor | None, persistent: bool = True) -> None:
        """Keep a tensor that moves and is saved with the module, but is not trained."""
        self._buffers[name] = persistent
        setattr(self, name, None if tensor is None else as_tensor(tensor))

    def named_children(self) -> Iterator[tuple[str, Module]]:
        return _once(self._attributes(Module))

    def named_modules(self, prefix: str = "", remove_duplicate: bool = True) -> Iterator[tuple[str, Module]]:
        found: list[tuple[str, Module]] = [(prefix, self)]
        for name, child in self._attributes(Module):
            found += child.named_modules(_join(prefix, name), remove_duplicate)
        return _once(found) if remove_duplicate else iter(found)

    def named_parameters(self) -> Iterator[tuple[str, Parameter]]:
        return _once(self._collect(lambda module: module._attributes(Parameter)))

    def named_buffers(self) -> Iterator[tuple[str, Tensor]]:
        return _once(self._collect(lambda module: module._own_buffers()))

    def children(self) -> Iterator[Module]:
        return (child for _, child in self.named_children())

    def modules(self) -> Iterator[Module]:
        return (module for _, module in self.named_modules())

    def parameters(self) -> Iterator[Parameter]:
        return (parameter for _, parameter in self.named_parameters())

    def buffers(self) -> Iterator[Tensor]:
        return (buffer for _, buffer in self.named_buffers())

    def state_dict(self) -> dict[str, Tensor]:
        """The parameters and buffers under PyTorch's keys. They share the module's memory."""

        def saved(module: Module) -> list[tuple[str, Tensor]]:
            return [*module._attributes(Parameter), *[b for b in module._own_buffers() if module._buffers[b[0]]]]

        return {name: tensor.detach() for name, tensor in self._collect(saved)}

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True) -> IncompatibleKeys:
        """Copy in tensors or arrays, torch's included. If any does not fit, nothing is changed."""
        own = self.state_dict()
        given = {name: as_tensor(value) for name, value in state_dict.items() if name in own}
        keys = IncompatibleKeys([k for k in own if k not in given], [k for k in state_dict if k not in own])
        problems = [
            f"{k} has shape {v.shape}, expected {own[k].shape}" for k, v in given.items() if v.shape != own[k].shape
        ]
        if strict:
            problems += [
                f"{kind} keys: {', '.join(names)}"
                for kind, names in zip(("missing", "unexpected"), keys, strict=True)
                if names
            ]
        if problems:
            raise RuntimeError(f"cannot load the state of {type(self).__name__}: {'; '.join(problems)}")
        with no_grad():
            for name, value in given.items():
                own[name].copy_(value)
        return keys

    def train(self, mode: bool = True) -> Self:
        self.training = mode
        for child in self.children():
            child.train(mode)
        return self

    def eval(self) -> Self:
        return self.train(False)

    def apply(self, function: Callable[[Module], object]) -> Self:
        for child in self.children():
            child.apply(function)
        function(self)
        return self

    def to(self, *args: Any, **kwargs: Any) -> Self:
        """Move or convert in place, as `Tensor.to`. Integer buffers keep their dtype."""
        for tensor in (*self.parameters(), *self.buffers()):
            moved = tensor.detach().to(*args, **kwargs)
            tensor.data = moved if tensor.dtype.kind == "f" else tensor.to(moved.device)
            tensor.grad = None if tensor.grad is None else tensor.grad.to(tensor)
        return self

    def cpu(self) -> Self:
        return self.to("cpu")

    def cuda(self) -> Self:
        return self.to("cuda")

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        for parameter in self.parameters():
            parameter.requires_grad = requires_grad
        return self

    def zero_grad(self, set_to_none: bool = True) -> None:
        clear_gradients(self.parameters(), set_to_none)

    def extra_repr(self) -> str:
        return ""

    def __repr__(self) -> str:
        children = "".join(f"({name}): {child!r}\n" for name, child in self._attributes(Module))
        inside = "\n" + textwrap.indent(children, "  ") if children else self.extra_repr()
        return f"{type(self).__name__}({inside})"

    def _attributes(self, kind: type[T]) -> list[tuple[str, T]]:
        return [(name, value) for name, value in vars(self).items() if isinstance(value, kind)]

    def _own_buffers(self) -> list[tuple[str, Tensor]]:
        return [(name, tensor) for name, tensor in self._attributes(Tensor) if name in self._buffers]

    def _collect(self, own: Callable[[Module], list[tuple[str, T]]]) -> list[tuple[str, T]]:
        modules = self.named_modules(remove_duplicate=False)
        return [(_join(path, name), value) for path, module in modules for name, value in own(module)]


def _join(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name


def _once(named: list[tuple[str, T]]) -> Iterator[tuple[str, T]]:
    """Something shared goes by its first name."""
    first: dict[int, tuple[str, T]] = {}
    for name, value in named:
        first.setdefault(id(value), (name, value))
    return iter(first.values())
