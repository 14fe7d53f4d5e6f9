"""A batch is a tree of arrays, which may be NumPy's, torch's or flowcore's.

The other libraries are looked up in `sys.modules`: nobody holds a tensor of a library not yet imported.
"""

import copy
import dataclasses
import operator
import sys
import zlib
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from typing import Any

import numpy as np


def tensor_libraries() -> list[Any]:
    """Return those of the modules `torch` and `flowcore` that have been imported."""
    return [module for name in ("torch", "flowcore") if (module := sys.modules.get(name))]


def library_of(value: object) -> Any:
    """Return the module `torch` or `flowcore` if `value` is one of its tensors, else None."""
    for name in ("torch", "flowcore"):
        module = sys.modules.get(name)
        if isinstance(value, getattr(module, "Tensor", ())):
            return module
    return None


def is_array(value: object) -> bool:
    """Say whether `value` is an array of numbers. Arrays of strings or objects have no tensor form."""
    if isinstance(value, np.ndarray):
        return value.dtype.kind not in "OSU"
    return library_of(value) is not None


def wrapper_of(library: Any) -> Callable[[np.ndarray], Any]:
    """Return the library's function that makes a tensor of an array with no copy."""
    wrap: Callable[[np.ndarray], Any] = library.from_numpy if library.__name__ == "torch" else library.as_tensor
    return wrap


def numpy_view(tensor: Any) -> np.ndarray | None:
    """Return a tensor's values, or None if it is on a GPU, or is torch's and has a gradient or is bfloat16."""
    if library_of(tensor).__name__ != "torch":
        return np.asarray(tensor) if tensor.device.type == "cpu" else None
    try:
        values: np.ndarray = tensor.numpy()
    except (RuntimeError, TypeError):
        return None
    return values


def take(array: Any, indices: np.ndarray) -> Any:
    """Gather rows into a new array of the same library, on the same device."""
    if isinstance(array, np.ndarray):
        # `take` is the faster, but it would first copy the whole of a strided array.
        return np.ascontiguousarray(array.take(indices, 0) if array.flags.c_contiguous else array[indices])
    wrap, values = wrapper_of(library_of(array)), numpy_view(array)
    return array[wrap(indices)] if values is None else wrap(take(values, indices))


def fields(node: Any) -> Mapping[Any, Any] | None:
    """Return a container's children by key, position or name, or None for a leaf."""
    if isinstance(node, (tuple, list)):
        return dict(enumerate(node))
    if isinstance(node, Mapping):
        return node
    if dataclasses.is_dataclass(node) and not isinstance(node, type):
        return {field.name: getattr(node, field.name) for field in dataclasses.fields(node)}
    if isinstance(node, Sequence) and not isinstance(node, (str, bytes, bytearray)):
        return dict(enumerate(node))
    return None


def rebuild(node: Any, children: dict[Any, Any]) -> Any:
    """Return a container like `node` that holds `children`, which are keyed as `fields` keys them."""
    if isinstance(node, tuple):
        return type(node)(*children.values()) if hasattr(node, "_fields") else tuple(children.values())
    if type(node) is dict:
        return children
    if isinstance(node, MutableMapping):
        mapping = copy.copy(node)
        mapping.update(children)
        return mapping
    if isinstance(node, Mapping):
        return children
    if isinstance(node, list):
        items = copy.copy(node)
        items[:] = children.values()
        return items
    if isinstance(node, Sequence):
        return list(children.values())
    record = copy.copy(node)  # Not `replace`: `__post_init__` was written for one sample.
    for name, child in children.items():
        object.__setattr__(record, name, child)
    return record


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    """Return `tree` with `function` applied to everything in it that is not a container."""
    if type(tree) is list:
        return [map_leaves(function, child) for child in tree]
    if type(tree) is np.ndarray or (children := fields(tree)) is None:
        return function(tree)
    mapped = {key: map_leaves(function, child) for key, child in children.items()}
    return tree if all(map(operator.is_, mapped.values(), children.values())) else rebuild(tree, mapped)


def map_arrays(function: Callable[[Any], Any], tree: Any) -> Any:
    """Return `tree` with `function` applied to each array of numbers."""
    if type(tree) is list:  # The usual batch, and worth a short cut.
        return [function(child) if is_array(child) else map_arrays(function, child) for child in tree]
    return map_leaves(lambda leaf: function(leaf) if is_array(leaf) else leaf, tree)


def checksum(tree: Any) -> int:
    """Return a checksum of the numbers and strings in `tree`. Other objects do not count."""
    total = 0

    def add(leaf: Any) -> None:
        nonlocal total
        values = numpy_view(leaf) if library_of(leaf) else leaf
        if isinstance(values, (int, float, str, bytes, np.generic, np.ndarray)):
            array = np.asarray(values)
            total = zlib.crc32(b"" if array.dtype.hasobject else array.tobytes(), total)

    map_leaves(add, tree)
    return total


def in_one_library(batch: Any) -> Any:
    """If `batch` holds a tensor, return it with its NumPy arrays as tensors of that library too."""
    libraries: list[Any] = []
    map_arrays(lambda array: libraries.append(library_of(array)), batch)
    if all(libraries) or not any(libraries):
        return batch
    wrap = wrapper_of(next(filter(None, libraries)))
    return map_arrays(lambda array: wrap(array) if isinstance(array, np.ndarray) else array, batch)
