"""Compiles LLVM IR to object files.

llvmlite lets in one thread at a time, so a large job is shared with helper processes. They run this file as a script,
and so it imports nothing of ours.
"""

import os
import pickle
import signal
import subprocess
import sys
from collections import deque
from collections.abc import Callable, Collection
from contextlib import ExitStack, suppress
from functools import cache, partial
from pathlib import Path
from subprocess import DEVNULL, PIPE
from threading import Thread
from typing import Any

import llvmlite.binding as llvm

HOT = "; hot\n"
"""A source that starts with this gets all of LLVM's passes, which double its compile time and save a few percent."""
SHARE = 200_000
"""Characters of source that are worth a process."""
MAX_PROCESSES = 8


def compile_all(sources: Collection[str], cpu: str, features: str, cores: int) -> dict[str, bytes]:
    """Nothing waits for a helper: what one has not delivered in the end is compiled here."""
    waiting, objects = deque(sorted(sources, key=len)), dict[str, bytes]()

    def work(compile: Callable[..., bytes]) -> None:
        with suppress(IndexError):
            while source := waiting.pop():
                objects[source] = compile(source, cpu, features)

    def work_through(helper: subprocess.Popen[bytes]) -> None:
        if hasattr(signal, "pthread_sigmask"):  # Or a write to a dead helper could end this process.
            signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGPIPE])
        with suppress(Exception), helper:
            work(partial(_ask, helper))

    is_python = Path(sys.executable or "").name.startswith("python")  # Not a frozen program, or one that embeds Python.
    processes = min(cores, MAX_PROCESSES, sum(map(len, sources)) // SHARE) if is_python else 1
    with ExitStack() as stack:
        with suppress(OSError, RuntimeError):
            for _ in range(processes - 1):
                helper = _start_helper()
                (thread := Thread(target=work_through, args=[helper], daemon=True)).start()
                stack.callback(thread.join)
                stack.callback(helper.kill)
        work(compile_one)
        return {source: objects.get(source) or compile_one(source, cpu, features) for source in sources}


def _start_helper() -> subprocess.Popen[bytes]:
    variables = os.environ | {"PYTHONPATH": str(Path(llvm.__file__).parents[2])}
    command = [sys.executable, "-P", __file__]
    return subprocess.Popen(command, stdin=PIPE, stdout=PIPE, stderr=DEVNULL, env=variables)


def _ask(helper: Any, *arguments: str) -> Any:
    pickle.dump(arguments, helper.stdin)
    helper.stdin.flush()
    return pickle.load(helper.stdout)


def compile_one(source: str, cpu: str, features: str) -> bytes:
    machine = machine_for(cpu, features)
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
def machine_for(cpu: str, features: str) -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    architecture = llvm.Target.from_triple(llvm.get_process_triple())
    # The large code model: code and constants are mapped apart, and can land more than 2 GB from each other.
    return architecture.create_target_machine(cpu, features, opt=2, codemodel="large", jit=True)


if __name__ == "__main__":
    while True:
        pickle.dump(compile_one(*pickle.load(sys.stdin.buffer)), sys.stdout.buffer)
        sys.stdout.flush()
