"""A module's parameters, buffers and children are its plain attributes, in the order they were assigned."""

from __future__ import annotations

import textwrap
from collections.abc import Callable, Iterator, Mapping
from functools import reduce
from types import MappingProxyType
from typing import Any, NamedTuple, Self

from flowcore import dtypes
from flowcore.devices import Device
from flowcore.runtime import trace
from flowcore.tensors.autograd import clear_gradients, no_grad
from flowcore.tensors.creation import as_tensor
from flowcore.tensors.hooks import Hook
from flowcore.tensors.tensor import Tensor


class Parameter(Tensor):
    """A tensor that a module trains. It shares the memory of `data`."""

    def __init__(self, data: Any = None, requires_grad: bool = True) -> None:
        if trace.state.trace is not None:
            raise RuntimeError("a Parameter cannot be made in build or forward: make layers in __init__")
        super().__init__(as_tensor([] if data is None else data)._read())
        self.requires_grad = requires_grad

    def __repr__(self) -> str:
        return f"Parameter containing:\n{super().__repr__()}"


class IncompatibleKeys(NamedTuple):
    missing_keys: list[str]
    unexpected_keys: list[str]

    def __repr__(self) -> str:
        if not any(self):
            return "<All keys matched successfully>"
        return f"IncompatibleKeys(missing_keys={self.missing_keys}, unexpected_keys={self.unexpected_keys})"


class Module:
    _pre_hooks: tuple[Hook, ...] = ()
    _post_hooks: tuple[Hook, ...] = ()
    _optional_state: tuple[str, ...] = ()
    """Buffers that a state dict may lack."""

    def __init__(self) -> None:
        self.training = True
        self._buffers: dict[str, bool] = {}
        """Whether each buffer belongs in the state dict."""

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError(f"{type(self).__name__} has no forward method")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        observer = trace.state.observer
        return self._call(*args, **kwargs) if observer is None else observer(self, args, kwargs)

    def _call(self, /, *args: Any, **kwargs: Any) -> Any:
        for hook in self._pre_hooks:
            if hook.with_kwargs:
                args, kwargs = hook.function(self, args, kwargs) or (args, kwargs)
            elif (replaced := hook.function(self, args)) is not None:
                args = replaced if isinstance(replaced, tuple) else (replaced,)
        output = self.forward(*args, **kwargs)
        for hook in self._post_hooks:
            replaced = hook.function(self, args, *([kwargs] if hook.with_kwargs else []), output)
            output = output if replaced is None else replaced
        return output

    def register_forward_pre_hook(
        self, hook: Callable[..., Any], *, prepend: bool = False, with_kwargs: bool = False
    ) -> Hook:
        """Call `hook(module, args)` before `forward`. What it returns, unless None, replaces the arguments."""
        return Hook(self, "_pre_hooks", hook, with_kwargs, prepend)

    def register_forward_hook(
        self, hook: Callable[..., Any], *, prepend: bool = False, with_kwargs: bool = False
    ) -> Hook:
        """Call `hook(module, args, output)` after `forward`. What it returns, unless None, replaces the output."""
        return Hook(self, "_post_hooks", hook, with_kwargs, prepend)

    # Attributes

    def __setattr__(self, name: str, value: Any) -> None:
        own = vars(self)
        if isinstance(value, Module | Parameter) and "_buffers" not in own:
            raise AttributeError(f"call super().__init__() before assigning {type(self).__name__}.{name}")
        old, active, is_buffer = own.get(name), trace.state.trace, name in own.get("_buffers", ())
        if isinstance(old, Parameter) and not isinstance(value, Parameter | None):
            raise TypeError(f"{name} is a parameter: assign an nn.Parameter, or copy_() into it under no_grad")
        if isinstance(old, Module):
            _check_module(value)
        if active and isinstance(old, Tensor) and value is not old and (is_buffer or old in active.captures):
            raise RuntimeError(f"a graph cannot replace the tensor {name!r}: write to it with self.{name}.copy_(...)")
        if is_buffer and isinstance(value, Module | Parameter):
            del self._buffers[name]
        elif is_buffer and value is not None:
            value = as_tensor(value)
        super().__setattr__(name, value)

    def __delattr__(self, name: str) -> None:
        super().__delattr__(name)
        self._buffers.pop(name, None)

    def add_module(self, name: str, module: Module | None) -> None:
        _check_module(module)
        self._check_name(name, Module)
        setattr(self, name, module)

    register_module = add_module

    def register_parameter(self, name: str, param: Parameter | None) -> None:
        if not isinstance(param, Parameter | None):
            raise TypeError(f"register_parameter: expected an nn.Parameter or None, got a {type(param).__name__}")
        self._check_name(name, Parameter)
        setattr(self, name, param)

    def register_buffer(self, name: str, tensor: Tensor | None, persistent: bool = True) -> None:
        """Keep a tensor that moves and is saved with the module, but is not trained."""
        self._check_name(name, Tensor)
        self._buffers[name] = persistent
        setattr(self, name, tensor.detach() if isinstance(tensor, Parameter) else tensor)

    def get_submodule(self, target: str) -> Module:
        """`target` is a dotted path, such as "layer1.0.conv1"."""
        return self._find(target, Module) if target else self

    def get_parameter(self, target: str) -> Parameter:
        return self._find(target, Parameter)

    def get_buffer(self, target: str) -> Tensor:
        return self._find(target, Tensor)

    # Walking

    def named_children(self) -> Iterator[tuple[str, Module]]:
        return _once(self._attributes(Module))

    def named_modules(self, prefix: str = "", remove_duplicate: bool = True) -> Iterator[tuple[str, Module]]:
        found: list[tuple[str, Module]] = [(prefix, self)]
        for name, child in self._attributes(Module):
            found += child.named_modules(_join(prefix, name), remove_duplicate)
        return _once(found, remove_duplicate)

    def named_parameters(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Parameter]]:
        return _once(self._collect(lambda module: module._attributes(Parameter), prefix, recurse), remove_duplicate)

    def named_buffers(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Tensor]]:
        return _once(self._collect(Module._own_buffers, prefix, recurse), remove_duplicate)

    def children(self) -> Iterator[Module]:
        return (child for _, child in self.named_children())

    def modules(self) -> Iterator[Module]:
        return (module for _, module in self.named_modules())

    def parameters(self, recurse: bool = True) -> Iterator[Parameter]:
        return (parameter for _, parameter in self.named_parameters(recurse=recurse))

    def buffers(self, recurse: bool = True) -> Iterator[Tensor]:
        return (buffer for _, buffer in self.named_buffers(recurse=recurse))

    def apply(self, fn: Callable[[Module], object]) -> Self:
        for child in self.children():
            child.apply(fn)
        fn(self)
        return self

    # State

    def state_dict(self, *, prefix: str = "", keep_vars: bool = False) -> dict[str, Tensor]:
        """The parameters and buffers under PyTorch's keys. They share the module's memory."""

        def saved(module: Module) -> list[tuple[str, Tensor]]:
            return [*module._attributes(Parameter), *[b for b in module._own_buffers() if module._buffers[b[0]]]]

        return {prefix + name: tensor if keep_vars else tensor.detach() for name, tensor in self._collect(saved)}

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True) -> IncompatibleKeys:
        """Copy in tensors or arrays, torch's included. If any does not fit, nothing is changed."""
        if not isinstance(state_dict, Mapping):
            raise TypeError(f"load_state_dict: expected a dict, as flow.load gives, got a {type(state_dict).__name__}")
        own = self.state_dict()
        given = {name: as_tensor(value) for name, value in state_dict.items() if name in own}
        optional = dict(self._collect(lambda module: [(name, None) for name in module._optional_state]))
        keys = IncompatibleKeys(
            [k for k in own if k not in given and k not in optional], [k for k in state_dict if k not in own]
        )
        problems = [
            f"{k} has shape {v.shape}, expected {own[k].shape}" for k, v in given.items() if v.shape != own[k].shape
        ]
        if strict:
            named = zip(("missing", "unexpected"), keys, strict=True)
            problems += [f"{kind} keys: {', '.join(map(str, names))}" for kind, names in named if names]
        if problems:
            raise RuntimeError(f"cannot load the state of {type(self).__name__}: {'; '.join(problems)}")
        with no_grad():
            for name, value in given.items():
                own[name].copy_(value)
        return keys

    def train(self, mode: bool = True) -> Self:
        if not isinstance(mode, bool):
            raise ValueError(f"train: expected True or False, got a {type(mode).__name__}. It only sets the mode")
        self.training = mode
        for child in self.children():
            child.train(mode)
        return self

    def eval(self) -> Self:
        return self.train(False)

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        for parameter in self.parameters():
            parameter.requires_grad = requires_grad
        return self

    def zero_grad(self, set_to_none: bool = True) -> None:
        clear_gradients(self.parameters(), set_to_none)

    # Converting

    def to(self, *args: Any, **kwargs: Any) -> Self:
        """Move or convert in place, as `Tensor.to`. Integer buffers keep their dtype."""
        for tensor in (*self.parameters(), *self.buffers()):
            moved = tensor.detach().to(*args, **kwargs)
            if tensor.is_floating_point() and not moved.is_floating_point():
                raise TypeError(f"a module converts only to a floating-point dtype, got {moved.dtype}")
            tensor.data = moved if tensor.is_floating_point() else tensor.to(moved.device)
            tensor.grad = None if tensor.grad is None else tensor.grad.to(tensor)
        return self

    def cpu(self) -> Self:
        return self.to("cpu")

    def cuda(self, device: int | Device | None = None) -> Self:
        return self.to(device if isinstance(device, Device) else Device("cuda", device))

    def half(self) -> Self:
        return self.to(dtypes.float16)

    def bfloat16(self) -> Self:
        return self.to(dtypes.bfloat16)

    def double(self) -> Self:
        return self.to(dtypes.float64)

    def float(self) -> Self:
        return self.to(dtypes.float32)

    # Printing

    def extra_repr(self) -> str:
        return ""

    def __repr__(self) -> str:
        own, children = self.extra_repr().splitlines(), self._describe_children()
        if len(own) <= 1 and not children:
            return f"{type(self).__name__}({''.join(own)})"
        inside = textwrap.indent("\n".join(own + children), "  ")
        return f"{type(self).__name__}(\n{inside}\n)"

    def _settings(self, *names: str) -> str:
        return ", ".join(f"{name}={getattr(self, name)}" for name in names)

    def _describe_children(self) -> list[str]:
        return [f"({name}): {child!r}" for name, child in self._attributes(Module)]

    @property
    def _modules(self) -> Mapping[str, Module]:
        """Private in PyTorch too, but many scripts read it."""
        return MappingProxyType(dict(self._attributes(Module)))

    def _attributes[T](self, kind: type[T]) -> list[tuple[str, T]]:
        return [(name, value) for name, value in vars(self).items() if isinstance(value, kind)]

    def _own_buffers(self) -> list[tuple[str, Tensor]]:
        return [(name, tensor) for name, tensor in self._attributes(Tensor) if name in self._buffers]

    def _collect[T](
        self, own: Callable[[Module], list[tuple[str, T]]], prefix: str = "", recurse: bool = True
    ) -> list[tuple[str, T]]:
        modules = self.named_modules(prefix, remove_duplicate=False) if recurse else [(prefix, self)]
        return [(_join(path, name), value) for path, module in modules for name, value in own(module)]

    def _find[T](self, target: str, kind: type[T]) -> T:
        found = reduce(getattr, target.split("."), self)
        if not isinstance(found, kind):
            raise AttributeError(f"{target} is a {type(found).__name__}, and not a {kind.__name__}")
        return found

    def _check_name(self, name: str, kind: type) -> None:
        if "_buffers" not in vars(self):
            raise AttributeError(f"call super().__init__() before registering {type(self).__name__}.{name}")
        if not isinstance(name, str) or not name or "." in name:
            raise KeyError(f"expected a name that is a string with no dot, got {name!r}")
        if not isinstance(getattr(self, name, None), kind | None):
            raise KeyError(f"{type(self).__name__} has an attribute {name!r} already: choose another name")


def _check_module(module: object) -> None:
    if not isinstance(module, Module | None):
        raise TypeError(f"expected a Module, got {not_a_module(module)}")


def not_a_module(value: object) -> str:
    """Say what was given in place of a module, and what to do about it."""
    if isinstance(value, type):
        return f"{value!r}. A layer is made by calling its class"
    if isinstance(value, list | tuple):
        return f"a {type(value).__name__}. Unpack it, as in nn.Sequential(*layers)"
    return f"a {type(value).__module__}.{type(value).__name__}. Use a subclass of flowcore.nn.Module"


def _join(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name


def _once[T](named: list[tuple[str, T]], remove_duplicate: bool = True) -> Iterator[tuple[str, T]]:
    """Something shared goes by its first name."""
    first: dict[int, tuple[str, T]] = {}
    for name, value in named:
        first.setdefault(id(value), (name, value))
    return iter(first.values() if remove_duplicate else named)
