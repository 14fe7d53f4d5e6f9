"""A list of (path, label) that is two flat buffers.

Reading a Python object writes to its reference count, so a forked worker ends up copying every page of an
ordinary list's items. Reading this list writes to nothing that it holds.
"""

import copy
import os
import struct
from array import array
from collections.abc import Callable, Iterable, Iterator, MutableSequence
from typing import Any, Self

_RECORD = struct.Struct("<qqII")  # The label, where the folder's text starts, its length, and the name's length.
_TEXT = "utf-8", "surrogatepass"  # File names need not be valid Unicode.


class Samples(MutableSequence[Any]):
    """Works as a list does, and takes any item. Slices and sums are ordinary lists."""

    def __init__(self, items: Iterable[Any] = ()) -> None:
        self._records = bytearray()  # It only grows, so an edit moves nothing but `_places`.
        self._others: list[Any] = []  # Items of another form. Their places are negative.
        self._folder, self._folder_start = b"", 0  # The latest folder, whose text its files share.
        self._places = array("q", map(self._pack, items))
        self.edited = False

    def __len__(self) -> int:
        return len(self._places)

    def __iter__(self) -> Iterator[Any]:
        return map(self._unpack, self._places)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return list(map(self._unpack, self._places[index]))
        return self._unpack(self._places[index])

    def __setitem__(self, index: Any, item: Any) -> None:
        if isinstance(index, slice):
            places = array("q", map(self._pack, item))
            if index.step not in (None, 1) and len(places) != (count := len(self._places[index])):
                raise ValueError(f"cannot assign {len(places)} samples to an extended slice of {count}")
            self._places[index] = places
        else:
            self._places[index] = self._pack(item)
        self.edited = True

    def __delitem__(self, index: Any) -> None:
        del self._places[index]
        self.edited = True

    def insert(self, index: int, item: Any) -> None:
        self._places.insert(index, self._pack(item))
        self.edited = True

    def sort(self, *, key: Callable[[Any], Any] | None = None, reverse: bool = False) -> None:
        self[:] = sorted(self, key=key, reverse=reverse)

    def copy(self) -> Self:
        twin = object.__new__(type(self))
        vars(twin).update({name: copy.copy(value) for name, value in vars(self).items()})
        return twin

    __copy__ = copy

    def __eq__(self, other: object) -> bool:
        return list(self) == list(other) if isinstance(other, (list, Samples)) else NotImplemented

    def __add__(self, other: Iterable[Any]) -> list[Any]:
        return [*self, *other]

    def __radd__(self, other: Iterable[Any]) -> list[Any]:
        return [*other, *self]

    def __mul__(self, times: int) -> list[Any]:
        return list(self) * times

    __rmul__ = __mul__

    def __imul__(self, times: int) -> Self:
        self._places *= times
        self.edited = True
        return self

    def __repr__(self) -> str:
        return repr(list(self))

    def _pack(self, item: Any) -> int:
        if type(item) is not tuple or tuple(map(type, item)) != (str, int) or item[1].bit_length() > 63:
            self._others.append(item)
            return -len(self._others)
        path = item[0].encode(*_TEXT)
        cut = path.rfind(os.sep.encode()) + 1
        if path[:cut] != self._folder:
            self._folder, self._folder_start = path[:cut], len(self._records)
            self._records += self._folder
        place = len(self._records)
        self._records += _RECORD.pack(item[1], self._folder_start, cut, len(path) - cut) + path[cut:]
        return place

    def _unpack(self, place: int) -> Any:
        if place < 0:
            return self._others[~place]
        label, folder, folder_length, name_length = _RECORD.unpack_from(self._records, place)
        name = place + _RECORD.size
        path = self._records[folder : folder + folder_length] + self._records[name : name + name_length]
        return path.decode(*_TEXT), label
