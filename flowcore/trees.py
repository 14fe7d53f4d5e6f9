"""Takes nested tuples, lists and dicts apart into leaves, and puts them together again."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

type Structure = tuple[type, tuple[Any, ...] | None, tuple[Structure, ...]] | None
"""(container type, a dict's keys, children), or None for a leaf. It is hashable."""

_CONTAINERS = (tuple, list, dict)


def flatten(tree: Any) -> tuple[list[Any], Structure]:
    leaves: list[Any] = []
    return leaves, _take_apart(tree, leaves)


def unflatten(structure: Structure, leaves: Iterable[Any]) -> Any:
    return _put_together(structure, iter(leaves))


def paths(structure: Structure, prefix: str) -> list[str]:
    """A name for each leaf, such as `input_1_0` or `input_batch_labels`."""
    if structure is None:
        return [prefix]
    _, keys, children = structure
    named = zip(keys or range(len(children)), children, strict=True)
    return [path for key, child in named for path in paths(child, f"{prefix}_{key}")]


def _take_apart(tree: Any, leaves: list[Any]) -> Structure:
    if not isinstance(tree, _CONTAINERS):
        leaves.append(tree)
        return None
    if not isinstance(tree, dict):
        return type(tree), None, tuple([_take_apart(child, leaves) for child in tree])
    kind = dict if isinstance(tree, defaultdict) else type(tree)
    return kind, tuple(tree), tuple([_take_apart(child, leaves) for child in tree.values()])


def _put_together(structure: Structure, leaves: Iterator[Any]) -> Any:
    if structure is None:
        return next(leaves)
    kind, keys, children = structure
    values = [_put_together(child, leaves) for child in children]
    if keys is not None:
        return kind(zip(keys, values, strict=True))
    return kind(*values) if hasattr(kind, "_fields") else kind(values)
