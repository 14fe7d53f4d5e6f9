"""What a sampler or a stream carries from one epoch to the next, noted in a form that fits in a state.

A snapshot has a record for each attribute and each held generator: `["value", a number or a short string]`,
`["generator", its state]`, or for anything else `["digest", a checksum or None, its length or None]`.
"""

import ast
import base64
import contextlib
import pickle
import types
import zlib
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from flowdata.arrays import library_of, map_leaves, numpy_view
from flowdata.seeding import get_state, held_generators, is_users, set_state

Snapshot = dict[str, list[Any]]

_DIGESTED = 1 << 17  # Bytes. A shuffle shows in the start of a list, and growth in its length.
_LONGEST_STRING = 200
_LONGEST_STATE = 1 << 17  # Characters. torch's, the longest, has about 22,000.


class Memory:
    """The attributes of `owners`, by name. The objects in `ignore` are not looked into."""

    def __init__(self, owners: Mapping[str, Any], ignore: Iterable[Any] = ()) -> None:
        self.owners, self.ignore = owners, list(ignore)

    def snapshot(self) -> Snapshot:
        records: Snapshot = {}
        for label, owner in self.owners.items():
            for name, value in getattr(owner, "__dict__", {"itself": owner}).items():
                records[f"{label}.{name}"] = self._record(value)
        for path, generator in held_generators(self.owners, self.ignore).items():
            text = repr(
                map_leaves(lambda leaf: leaf.tolist() if hasattr(leaf, "tolist") else leaf, get_state(generator))
            )
            records[path] = ["generator", base64.b64encode(zlib.compress(text.encode())).decode()]
        return records

    def restore(self, records: Snapshot) -> None:
        """Put back the values and the generators' states. A digest cannot be put back."""
        generators = held_generators(self.owners, self.ignore)
        for path, (kind, content, *_) in records.items():
            label, _, name = path.partition(".")
            if kind == "value" and label in self.owners and path not in generators:
                vars(self.owners[label])[name] = content
            elif kind == "generator" and path in generators:
                try:
                    text = zlib.decompressobj().decompress(base64.b64decode(content), _LONGEST_STATE).decode()
                    state, like = ast.literal_eval(text), get_state(generators[path])
                    set_state(generators[path], like.new_tensor(state) if library_of(like) else state)
                except Exception as error:  # Each library refuses a state in its own way.
                    raise ValueError(
                        f"DataLoader: cannot resume, as the saved state of the generator {path} is damaged or of "
                        f"another kind: {error}. Build the stream as it was then."
                    ) from error

    def _record(self, value: Any) -> list[Any]:
        is_finite_float = type(value) is float and np.isfinite(value)
        is_short_string = type(value) is str and len(value) <= _LONGEST_STRING
        if value is None or type(value) in (bool, int) or is_finite_float or is_short_string:
            return ["value", value]
        total = _Checksum()
        digester = _Digester(total, [*self.owners.values(), *self.ignore])
        with contextlib.suppress(Exception):  # The checksum is full, or covers all that can be pickled.
            digester.dump(sorted(map(repr, value)) if isinstance(value, set) else value)
        length = len(value) if isinstance(value, (list, dict, set, deque)) else None
        return ["digest", None if _is_opaque(value) else total.value, length]


def differences(wanted: Mapping[str, Any], found: Mapping[str, Any]) -> list[str]:
    return [name for name in wanted if found.get(name) != wanted[name]]


def _is_opaque(value: Any) -> bool:
    """A generator or a built-in iterator has a position that cannot be seen."""
    return isinstance(value, Iterator) and not hasattr(value, "__dict__")


class _Checksum:
    def __init__(self) -> None:
        self.value = self.size = 0

    def write(self, data: Any) -> None:
        self.value, self.size = zlib.crc32(data, self.value), self.size + memoryview(data).nbytes
        if self.size > _DIGESTED:
            raise BufferError


class _Digester(pickle.Pickler):
    """Pickles containers, arrays and the user's own objects by content, and anything else as an empty tuple."""

    def __init__(self, file: _Checksum, ignore: list[Any]) -> None:
        super().__init__(file, 5)
        self.fast = True  # With a memo, the bytes would depend on which equal strings are one object.
        self.seen = {id(value): value for value in ignore}

    def reducer_override(self, value: Any) -> Any:
        if value is tuple:
            return NotImplemented
        content: Any = None
        if id(value) not in self.seen and not isinstance(value, (type, types.ModuleType)):
            self.seen[id(value)] = value
            array = numpy_view(value) if library_of(value) else value.to_numpy() if _is_table(value) else value
            if isinstance(array, (np.ndarray, np.generic)):
                content = np.asarray(array).flat[: _DIGESTED // 8].tolist()
            elif isinstance(value, (dict, list, tuple, deque)):
                content = list(value.items() if isinstance(value, dict) else value)
            elif is_users(type(value).__module__) or isinstance(value, Iterator):
                content = getattr(value, "__dict__", None)
        return tuple, ([content],)


def _is_table(value: Any) -> bool:
    return hasattr(type(value), "to_numpy")
