"""Lists and dicts of modules or parameters. The items are attributes, so they are found like any others."""

from __future__ import annotations

import itertools
from collections.abc import ItemsView, Iterable, Iterator, KeysView, Mapping, ValuesView
from typing import Any, Self, overload

from flowcore.nn.module import Module, Parameter, not_a_module


class _Container[T](Module):
    _kind: type[T]

    def __len__(self) -> int:
        return len(self._items())

    def extra_repr(self) -> str:
        held = self._attributes(Parameter) if self._kind is Parameter else []
        return "\n".join(f"({name}): Parameter containing: [{p.dtype} of shape {p.shape}]" for name, p in held)

    def _items(self) -> dict[str, T]:
        return dict(self._attributes(self._kind))

    def _put(self, name: str, item: Any) -> None:
        self._check_name(name, self._kind)
        setattr(self, name, self._accepted(item))

    def _accepted(self, item: Any) -> Any:
        if self._kind is Parameter:
            return item if isinstance(item, Parameter) else Parameter(item)
        if not isinstance(item, Module):
            raise TypeError(f"{type(self).__name__} holds modules, got {not_a_module(item)}")
        return item


class _List[T](_Container[T]):
    def __iter__(self) -> Iterator[T]:
        return iter(self._items().values())

    @overload
    def __getitem__(self, index: int) -> T: ...
    @overload
    def __getitem__(self, index: slice) -> Self: ...
    def __getitem__(self, index: int | slice) -> Any:
        chosen = list(self._items().items())[index]
        return self._part(dict(chosen)) if isinstance(chosen, list) else chosen[1]

    def __setitem__(self, index: int, item: T) -> None:
        self._put(list(self._items())[index], item)

    def __delitem__(self, index: int | slice) -> None:
        items = list(self)
        del items[index]
        self._renumber(items)

    def __add__(self, other: Iterable[T]) -> Self:
        joined: Self = self._part({})
        return joined.extend([*self, *other])

    def __iadd__(self, other: Iterable[T]) -> Self:
        return self.extend(other)

    def append(self, item: T) -> Self:
        return self.extend([item])

    def extend(self, items: Iterable[T]) -> Self:
        # A slice of a Sequential keeps its names, so the next number may be taken.
        names = (name for name in map(str, itertools.count(len(self))) if name not in vars(self))
        for item in [self._accepted(item) for item in items]:
            self._put(next(names), item)
        return self

    def insert(self, index: int, item: T) -> Self:
        items = list(self)
        items.insert(index, self._accepted(item))
        return self._renumber(items)

    def pop(self, index: int = -1) -> T:
        item = self[index]
        del self[index]
        return item

    def _renumber(self, items: list[T]) -> Self:
        for name in self._items():
            delattr(self, name)
        return self.extend(items)

    def _part(self, items: dict[str, T]) -> Any:
        """A plain container of this kind. A subclass may have any constructor, so its own cannot be called."""
        raise NotImplementedError


class _Dict[T](_Container[T]):
    def __iter__(self) -> Iterator[str]:
        return iter(self._items())

    def __contains__(self, key: str) -> bool:
        return key in self._items()

    def __getitem__(self, key: str) -> T:
        return self._items()[key]

    def __setitem__(self, key: str, item: T) -> None:
        self._put(key, item)

    def __delitem__(self, key: str) -> None:
        self.pop(key)

    def keys(self) -> KeysView[str]:
        return self._items().keys()

    def values(self) -> ValuesView[T]:
        return self._items().values()

    def items(self) -> ItemsView[str, T]:
        return self._items().items()

    def update(self, items: Mapping[str, T] | Iterable[tuple[str, T]]) -> None:
        for key, item in dict(items).items():
            self[key] = item

    def pop(self, key: str) -> T:
        item = self[key]
        delattr(self, key)
        return item

    def clear(self) -> None:
        for key in self:
            del self[key]


class Sequential(_List[Module]):
    """Calls modules in turn. They are given one by one, or as one dict by name."""

    _kind = Module

    def __init__(self, *modules: Any) -> None:
        super().__init__()
        named = modules[0].items() if len(modules) == 1 and isinstance(modules[0], Mapping) else enumerate(modules)
        for name, module in named:
            self._put(str(name), module)

    def forward(self, input: Any) -> Any:
        for module in self:
            input = module(input)
        return input

    def _part(self, items: dict[str, Module]) -> Sequential:
        return Sequential(items)


class ModuleList(_List[Module]):
    _kind = Module

    def __init__(self, modules: Iterable[Module] | None = None) -> None:
        super().__init__()
        self.extend(() if modules is None else modules)

    def _part(self, items: dict[str, Module]) -> ModuleList:
        return ModuleList(items.values())

    def _describe_children(self) -> list[str]:
        """A run of modules that print alike takes one entry."""
        lines, start = [], 0
        for text, run in itertools.groupby(map(repr, self)):
            count = len(list(run))
            lines.append(f"({start}): {text}" if count == 1 else f"({start}-{start + count - 1}): {count} x {text}")
            start += count
        return lines


class ParameterList(_List[Parameter]):
    """A plain tensor becomes a parameter."""

    _kind = Parameter

    def __init__(self, values: Iterable[Any] | None = None) -> None:
        super().__init__()
        self.extend(() if values is None else values)

    def _part(self, items: dict[str, Parameter]) -> ParameterList:
        return ParameterList(items.values())


class ModuleDict(_Dict[Module]):
    _kind = Module

    def __init__(self, modules: Mapping[str, Module] | Iterable[tuple[str, Module]] | None = None) -> None:
        super().__init__()
        self.update(modules or {})


class ParameterDict(_Dict[Parameter]):
    _kind = Parameter

    def __init__(self, parameters: Mapping[str, Any] | Iterable[tuple[str, Any]] | None = None) -> None:
        super().__init__()
        self.update(parameters or {})
