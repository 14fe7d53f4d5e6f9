"""Notices when the Python state that a trace depends on has changed, so that its plan is not used stale.

Starting from a graph, it follows every attribute, global and closure variable whose name the reachable
code loads, and remembers the values. Checking them again is a few passes in C.
"""

import dis
import operator
import pickle
import random
import site
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import lru_cache, partial
from itertools import chain
from types import BuiltinMethodType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from flowcore.nn.module import Module, Parameter
from flowcore.tensors.hooks import LeafHook
from flowcore.tensors.tensor import Tensor

_PLAIN = (bool, int, float, str, bytes, type(None))
_LIBRARIES = {*sys.stdlib_module_names, "numpy", "flowcore"}
_INSTALLED = (*site.getsitepackages(), site.getusersitepackages())


class Watch:
    def __init__(self, root: object, *entries: str) -> None:
        """Watch what calling the methods `entries` of `root` may read."""
        self._names = set(entries)
        known = -1
        # A name found late may apply to an object seen early.
        while known < len(self._names):
            known = len(self._names)
            self._probes: dict[Any, tuple[list[Any], list[str]]] = {}  # By the function that reads: owners and names.
            self._sized: list[Any] = []
            self._contents: list[Any] = []
            self._generators: list[Any] = []
            self._seen: dict[int, object] = {}
            self._instance_types: set[type] = set()
            self._explore(root)
        self._probe(getattr, LeafHook, "tensor_hooks_edited")
        self._saved, self._sizes = [*self._values()], [*map(len, self._sized)]
        self._drawn = pickle.dumps(self._generators)

    def holds(self) -> bool:
        if [*map(len, self._sized)] != self._sizes:
            return False
        if not all(map(operator.is_, self._values(), self._saved)):
            if not all(map(_same, now := [*self._values()], self._saved)):
                return False
            self._saved = now  # So that the next check is a quick one again.
        return True

    def changed_names(self) -> list[str]:
        names = [name for _, names in self._probes.values() for name in names]
        return [name for name, *both in zip(names, self._values(), self._saved, strict=False) if not _same(*both)]

    def tensors(self) -> list[Tensor]:
        return [value for value in self._seen.values() if isinstance(value, Tensor)]

    def has_drawn(self) -> bool:
        """Whether a random generator within reach has moved on."""
        return pickle.dumps(self._generators) != self._drawn

    def _values(self) -> Iterator[Any]:
        return chain(
            *[map(read, *columns) for read, columns in self._probes.items()], chain.from_iterable(self._contents)
        )

    def _probe(self, read: Callable[[Any, str], Any], owner: object, name: str) -> None:
        owners, names = self._probes.setdefault(read, ([], []))
        owners.append(owner)
        names.append(name)

    def _explore(self, root: object) -> None:
        waiting = [root]
        while waiting:
            value = waiting.pop()
            if not isinstance(value, _PLAIN) and id(value) not in self._seen:
                self._seen[id(value)] = value
                waiting += self._parts(value)

    def _parts(self, value: Any) -> Iterator[Any]:
        if isinstance(value, Tensor):
            self._probe(getattr, value, "_requires_grad")
            yield from (hook.function for hook in value._hooks)
        elif isinstance(value, tuple | frozenset):
            yield from value
        elif isinstance(value, list | set | dict | deque):
            views: list[Any] = [value.keys(), value.values()] if isinstance(value, dict) else [value]
            self._contents += views
            self._sized.append(value)
            yield from views[-1]
        elif isinstance(value, FunctionType):
            yield from self._function_parts(value)
        elif isinstance(value, MethodType | BuiltinMethodType):
            yield from (getattr(value, "__func__", None), value.__self__)
        elif isinstance(value, partial):
            yield from (value.func, value.args, value.keywords)
        elif isinstance(value, property | staticmethod | classmethod):
            yield value.fget if isinstance(value, property) else value.__func__
        elif isinstance(value, type):
            yield from self._class_parts(value, constructed=True)
        elif type(value) in (random.Random, np.random.Generator, np.random.RandomState):
            self._generators.append(value)
        elif value is random or value is np.random or (value is np and "random" in self._names):
            yield random.random if value is random else np.random.random
        elif isinstance(value, ModuleType) and value.__name__ == "torch":
            self._generators.append(value.default_generator)
        elif not (isinstance(value, ModuleType) and (_is_library(value.__name__) or _is_installed(value))):
            yield from self._object_parts(value)

    def _function_parts(self, function: FunctionType) -> Iterator[Any]:
        attributes, variables = _loaded_names(function.__code__)
        self._names |= attributes
        yield from (function.__defaults__, function.__kwdefaults__)
        for cell in function.__closure__ or ():
            with suppress(ValueError):  # Not assigned yet.
                yield cell.cell_contents
                self._probe(getattr, cell, "cell_contents")
        if not _is_library(function.__globals__.get("__name__", "")):
            yield from self._entries(function.__globals__, variables & function.__globals__.keys())

    def _class_parts(self, kind: type, constructed: bool = False) -> Iterator[Any]:
        for base in kind.__mro__:
            own = vars(base)
            if not _is_library(base.__module__):
                # Operators and calls reach their methods by no name.
                special = {name for name in own if name.startswith("__") and isinstance(own[name], FunctionType)}
                if not constructed:
                    special.discard("__init__")
                yield from self._entries(own, (self._names & own.keys()) | special)
            elif issubclass(base, Module):
                yield from (own[name] for name in {"__call__", *self._names} & own.keys())

    def _object_parts(self, value: object) -> Iterator[Any]:
        if type(value) not in self._instance_types:
            self._instance_types.add(type(value))
            yield from self._class_parts(type(value))
        for name in self._names.intersection(getattr(type(value), "__slots__", ())):
            if hasattr(value, name):
                self._probe(getattr, value, name)
                yield getattr(value, name)
        own = getattr(value, "__dict__", None)
        if isinstance(own, dict):
            # Containers reach their layers by no name, and a new attribute may be one that the code looks for.
            # `isinstance` would ask each attribute for its `__class__`, which sets off lazy and deprecated ones.
            layers = {name for name, part in own.items() if issubclass(type(part), Module | Parameter)}
            self._sized.append(own)
            yield from self._entries(own, self._names & own.keys() | layers)

    def _entries(self, namespace: Mapping[str, Any], names: Iterable[str]) -> Iterator[Any]:
        for name in names:
            self._probe(type(namespace).get, namespace, name)
            yield namespace[name]


def _is_library(module: str) -> bool:
    return module.partition(".")[0] in _LIBRARIES


def _is_installed(module: ModuleType) -> bool:
    """Going through such a module would take seconds. A model that is defined in one is still reached by its class."""
    return (vars(module).get("__file__") or "").startswith(_INSTALLED)


@lru_cache(4096)
def _loaded_names(code: CodeType) -> tuple[frozenset[str], frozenset[str]]:
    """The attributes and the globals that `code` may load. Its strings count too, because of getattr."""
    attributes = {constant for constant in code.co_consts if isinstance(constant, str) and constant.isidentifier()}
    variables = set()
    for instruction in dis.get_instructions(code):
        if instruction.opname in ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR"):
            attributes.add(instruction.argval)
        elif instruction.opname == "LOAD_GLOBAL":
            variables.add(instruction.argval)
    for inner in [_loaded_names(constant) for constant in code.co_consts if isinstance(constant, CodeType)]:
        attributes |= inner[0]
        variables |= inner[1]
    return frozenset(attributes), frozenset(variables)


def _same(a: Any, b: Any) -> bool:
    if a is b or type(a) is not type(b):
        return a is b
    if isinstance(a, Tensor):  # What a trace has left behind cannot be read by the next.
        return bool(a.is_lazy and b.is_lazy)
    if isinstance(a, tuple):
        return len(a) == len(b) and all(map(_same, a, b))
    return isinstance(a, _PLAIN) and bool(a == b)
