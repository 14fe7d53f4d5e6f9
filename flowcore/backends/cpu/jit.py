"""Turns LLVM IR into machine code in this process, by way of the cache on disk."""

import itertools
from collections.abc import Sequence
from functools import cache
from typing import Any
from weakref import WeakValueDictionary

import llvmlite
import llvmlite.binding as llvm

from flowcore.backends import store
from flowcore.backends.cpu import objects
from flowcore.backends.cpu.target import Target, host
from flowcore.backends.host import get_num_threads

FORMAT = 3
"""Part of every key. Raise it when the same source would compile differently."""

_loaded: WeakValueDictionary[str, Any] = WeakValueDictionary()
_numbers = itertools.count()


def key_of(source: str, target: Target) -> str:
    return store.key(FORMAT, llvmlite.__version__, llvm.get_process_triple(), target.cpu, target.features, source)


def load(sources: Sequence[str], target: Target, *symbols: str) -> list[Any]:
    """Return for each source a library that maps `symbols` to addresses. Its code is unloaded when it is collected."""
    keys = {source: key_of(source, target) for source in dict.fromkeys(sources)}
    libraries = {source: recall(key, *symbols) for source, key in keys.items()}
    missing = [source for source, library in libraries.items() if library is None]
    for source, code in objects.compile_all(missing, target.cpu, target.features, get_num_threads()).items():
        store.write(f"{keys[source]}.o", code)
        libraries[source] = _link(keys[source], code, symbols)
    return [libraries[source] for source in sources]


def recall(key: str, *symbols: str) -> Any:
    """The library of a source that has been compiled before, or None."""
    if (library := _loaded.get(key)) is not None:
        return library
    code = store.read(f"{key}.o")
    return None if code is None else _link(key, code, symbols)


def _link(key: str, code: bytes, symbols: Sequence[str]) -> Any:
    builder = llvm.JITLibraryBuilder().add_object_img(code).add_current_process()
    for symbol in symbols:
        builder.export_symbol(symbol)
    library = _loaded[key] = builder.link(_linker(), f"library{next(_numbers)}")
    return library


@cache
def _linker() -> Any:
    return llvm.create_lljit_compiler(objects.machine_for(host().cpu, host().features), suppress_errors=True)
