"""Turns LLVM IR into machine code in this process, by way of a cache of object files on disk."""

import contextlib
import hashlib
import itertools
import os
import tempfile
from functools import cache
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

import llvmlite
import llvmlite.binding as llvm

from flowcore.backends.cpu.target import Target, host

FORMAT = 2
"""Part of every key. Raise it when the same source would compile, or be stored, differently."""

_DIGEST_BYTES = hashlib.sha256().digest_size
_loaded: WeakValueDictionary[str, Any] = WeakValueDictionary()
_numbers = itertools.count()


def cache_folder() -> Path:
    return Path(os.environ.get("FLOW_CACHE") or "~/.cache/flowcore/kernels").expanduser()


def load(source: str, target: Target, *symbols: str) -> Any:
    """Return a library that maps `symbols` to addresses. Its code is unloaded when it is collected."""
    identity = (FORMAT, llvmlite.__version__, llvm.get_process_triple(), target.cpu, target.features, source)
    key = hashlib.sha256(repr(identity).encode()).hexdigest()
    library = _loaded.get(key)
    if library is None:
        builder = llvm.JITLibraryBuilder().add_object_img(_object_code(source, target, key)).add_current_process()
        for symbol in symbols:
            builder.export_symbol(symbol)
        library = _loaded[key] = builder.link(_linker(), f"library{next(_numbers)}")
    return library


def _object_code(source: str, target: Target, key: str) -> bytes:
    """A file holds a checksum and then the code. One that is damaged or cannot be written costs a compile."""
    path = cache_folder() / f"{key}.o"
    with contextlib.suppress(OSError):
        stored = path.read_bytes()
        if stored[:_DIGEST_BYTES] == _checksum(key, stored[_DIGEST_BYTES:]):
            return stored[_DIGEST_BYTES:]
    code = _compile(source, target)
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
            partial = Path(scratch, path.name)
            partial.write_bytes(_checksum(key, code) + code)
            partial.replace(path)
    return code


def _checksum(key: str, code: bytes) -> bytes:
    return hashlib.sha256(key.encode() + code).digest()


def _compile(source: str, target: Target) -> bytes:
    machine = _machine(target)
    with llvm.create_context() as context, llvm.parse_assembly(source, context) as module:
        module.triple, module.data_layout = machine.triple, str(machine.target_data)
        module.verify()
        # The loops arrive vectorised and unrolled, and LLVM's own attempts only add compile time.
        options = llvm.create_pipeline_tuning_options(speed_level=1)
        options.loop_unrolling = options.loop_vectorization = options.slp_vectorization = False
        builder = llvm.create_pass_builder(machine, options)
        builder.getModulePassManager().run(module, builder)
        code: bytes = machine.emit_object(module)
    return code


@cache
def _machine(target: Target) -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    architecture = llvm.Target.from_triple(llvm.get_process_triple())
    # The large code model: code and constants are mapped apart, and can land more than 2 GB from each other.
    return architecture.create_target_machine(target.cpu, target.features, opt=2, codemodel="large", jit=True)


@cache
def _linker() -> Any:
    return llvm.create_lljit_compiler(_machine(host()), suppress_errors=True)
