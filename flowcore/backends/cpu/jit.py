"""Turns LLVM IR into machine code in this process, by way of the cache on disk."""

import itertools
from collections.abc import Sequence
from functools import cache
from typing import Any
from weakref import WeakValueDictionary

import llvmlite
import llvmlite.binding as llvm

from flowcore.backends import store
from flowcore.backends.cpu.target import Target, host

FORMAT = 3
"""Part of every key. Raise it when the same source would compile differently."""
HOT = "; hot\n"
"""A source that starts with this gets all of LLVM's passes, which double its compile time and save a few percent."""

_loaded: WeakValueDictionary[str, Any] = WeakValueDictionary()
_numbers = itertools.count()


def key_of(source: str, target: Target) -> str:
    return store.key(FORMAT, llvmlite.__version__, llvm.get_process_triple(), target.cpu, target.features, source)


def load(source: str, target: Target, *symbols: str) -> Any:
    """Return a library that maps `symbols` to addresses. Its code is unloaded when it is collected."""
    key = key_of(source, target)
    if (library := recall(key, *symbols)) is not None:
        return library
    code = _compile(source, target)
    store.write(f"{key}.o", code)
    return _link(key, code, symbols)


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


def _compile(source: str, target: Target) -> bytes:
    machine = _machine(target)
    with llvm.create_context() as context, llvm.parse_assembly(source, context) as module:
        module.triple, module.data_layout = machine.triple, str(machine.target_data)
        module.verify()
        # The loops arrive vectorised and unrolled, and LLVM's own attempts only add compile time.
        options = llvm.create_pipeline_tuning_options(speed_level=1)
        options.loop_unrolling = options.loop_vectorization = options.slp_vectorization = False
        builder = llvm.create_pass_builder(machine, options)
        passes = builder.getModulePassManager() if source.startswith(HOT) else _few_passes()
        passes.run(module, builder)
        llvm.NewPassManager._dispose(passes)  # Its own `close` frees nothing, because of the order of its bases.
        passes.detach()
        code: bytes = machine.emit_object(module)
    return code


def _few_passes() -> Any:
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_instruction_combine_pass()
    passes.add_simplify_cfg_pass()
    return passes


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
