"""Notices when the Python state that a trace depends on has changed, so that no plan is silently stale.

Starting from a graph, it follows every attribute, global and closure variable whose name the reachable
code loads, and remembers the values. Checking them again is a few passes in C.
"""

import dis
import operator
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache, partial
from itertools import chain, starmap
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from flowcore.nn.module import Module, Parameter
from flowcore.tensors.tensor import Tensor

_PLAIN = (bool, int, float, str, bytes, type(None))
_LIBRARIES = {*sys.stdlib_module_names, "numpy", "flowcore"}


class Watch:
    def __init__(self, root: object, entry: str) -> None:
        """Watch what calling the method `entry` of `root` may read."""
        self._names = {entry, "__call__", "__getitem__"}
        known = 0
        # A name found late may apply to an object seen early.
        while known < len(self._names):
            known = len(self._names)
            self._items: list[tuple[dict[str, Any], str]] = []
            self._attributes: list[tuple[object, str]] = []
            self._contents: list[Any] = []
            self._sized: list[Any] = []
            self._seen: dict[int, object] = {}
            self._explore(root)
        self._saved = self._values()

    def holds(self) -> bool:
        now = self._values()
        if len(now) != len(self._saved):
            return False
        return all(map(operator.is_, now, self._saved)) or all(map(_same, now, self._saved))

    def _values(self) -> list[Any]:
        return [
            *starmap(dict.get, self._items),
            *starmap(getattr, self._attributes),
            *map(len, self._sized),
            *chain.from_iterable(self._contents),
        ]

    def _explore(self, root: object) -> None:
        waiting = [root]
        while waiting:
            value = waiting.pop()
            if not isinstance(value, _PLAIN) and id(value) not in self._seen:
                self._seen[id(value)] = value
                waiting += self._parts(value)

    def _parts(self, value: Any) -> Iterator[Any]:
        if isinstance(value, Tensor):
            self._attributes.append((value, "_requires_grad"))
        elif isinstance(value, tuple | frozenset):
            yield from value
        elif isinstance(value, list | set | dict):
            views: list[Any] = [value.keys(), value.values()] if isinstance(value, dict) else [value]
            self._contents += views
            self._sized.append(value)
            yield from views[-1]
        elif isinstance(value, FunctionType):
            yield from self._function_parts(value)
        elif isinstance(value, MethodType):
            yield from (value.__func__, value.__self__)
        elif isinstance(value, partial):
            yield from (value.func, value.args, value.keywords)
        elif isinstance(value, property | staticmethod | classmethod):
            yield value.fget if isinstance(value, property) else value.__func__
        elif isinstance(value, type):
            yield from self._class_parts(value)
        elif not (isinstance(value, ModuleType) and _is_library(value.__name__)):
            yield from self._object_parts(value)

    def _function_parts(self, function: FunctionType) -> Iterator[Any]:
        attributes, variables = _loaded_names(function.__code__)
        self._names |= attributes
        yield from (function.__defaults__, function.__kwdefaults__)
        for cell in function.__closure__ or ():
            with suppress(ValueError):  # Not assigned yet.
                yield cell.cell_contents
                self._attributes.append((cell, "cell_contents"))
        if not _is_library(function.__globals__.get("__name__", "")):
            yield from self._entries(function.__globals__, variables & function.__globals__.keys())

    def _class_parts(self, kind: type) -> Iterator[Any]:
        for base in kind.__mro__:
            if not _is_library(base.__module__) or issubclass(base, Module):
                for name in self._names & vars(base).keys():
                    yield vars(base)[name]
                    if isinstance(vars(base)[name], (*_PLAIN, tuple)):
                        self._attributes.append((kind, name))

    def _object_parts(self, value: object) -> Iterator[Any]:
        yield type(value)
        for name in self._names.intersection(getattr(type(value), "__slots__", ())):
            if hasattr(value, name):
                self._attributes.append((value, name))
                yield getattr(value, name)
        own = getattr(value, "__dict__", None)
        if not isinstance(own, dict):
            return
        # An attribute of the class can be shadowed later.
        names = {name for name in self._names if name in own or isinstance(getattr(type(value), name, ...), _PLAIN)}
        if isinstance(value, Module):
            # Containers reach their layers by no name.
            names |= {name for name, part in own.items() if isinstance(part, Module | Parameter)}
            self._sized.append(own)
        yield from self._entries(own, names)

    def _entries(self, namespace: dict[str, Any], names: set[str] | frozenset[str]) -> list[Any]:
        self._items += [(namespace, name) for name in names]
        return [namespace.get(name) for name in names]


def _is_library(module: str) -> bool:
    return module.partition(".")[0] in _LIBRARIES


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
    if isinstance(a, tuple):
        return len(a) == len(b) and all(map(_same, a, b))
    return isinstance(a, _PLAIN) and bool(a == b)
