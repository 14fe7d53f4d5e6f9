"""Compiles CUDA C with g++, and runs it on the host."""

import ctypes
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

HERE = Path(__file__).parent
# A misaligned vector, which faults on a GPU, traps here too.
FLAGS = ["-std=c++17", "-O1", "-shared", "-fPIC", "-fsanitize=alignment", "-fsanitize-undefined-trap-on-error"]
PER_PROCESS = 24


def as_one_unit(sources):
    """Many kernels in one text, named kernel0 and so on: starting a compiler costs more than a kernel does."""
    return "\n".join(
        f"namespace unit{number} {{\n{source.replace(' kernel(', f' kernel{number}(')}}}"
        for number, source in enumerate(sources)
    )


class Compiler:
    def __init__(self, folder):
        self.folder = folder
        self.entries = {}
        self.grid = None

    def add(self, source):
        """The work waits for the next run, which then takes every new kernel at once."""
        self.entries.setdefault(source, None)

    def run(self, source, blocks, addresses, reverse):
        if self.entries[source] is None:
            self._build([source for source, entry in self.entries.items() if entry is None])
        pointers = (ctypes.c_void_p * len(addresses))(*addresses)
        cooperates = "__shfl" in source or "__syncthreads" in source
        in_step = self.grid.run_grid(self.entries[source], pointers, blocks, cooperates, reverse)
        assert in_step, "some threads missed a shuffle or a barrier"

    def _build(self, sources):
        if self.grid is None:
            self.grid = self._library("grid", (HERE / "grid.cpp").read_text())
            self.grid.run_grid.restype = ctypes.c_bool
        shares = [sources[::2], sources[1::2]] if len(sources) > PER_PROCESS else [sources]
        with ThreadPoolExecutor() as threads:
            list(threads.map(self._build_share, shares))

    def _build_share(self, sources):
        parts = ['#include "shim.h"', as_one_unit(sources)]
        for number, source in enumerate(sources):
            arguments = ", ".join(f"({kind})p[{n}]" for n, kind in enumerate(parameter_types(source)))
            parts.append(f'extern "C" void entry{number}(void** p) {{ unit{number}::kernel{number}({arguments}); }}')
        library = self._library(list(self.entries).index(sources[0]), "\n".join(parts), self.folder / "grid.so")
        for number, source in enumerate(sources):
            self.entries[source] = library[f"entry{number}"]

    def _library(self, name, text, *links):
        path = self.folder / f"{name}.so"
        command = ["g++", *FLAGS, "-I", HERE, "-o", path, "-x", "c++", "-", "-x", "none", *links]
        subprocess.run(command, input=text, text=True, check=True)
        return ctypes.CDLL(str(path))


def parameter_types(source):
    listed = re.search(r" kernel\((.*)\) {", source)[1]
    return [parameter.partition(" __restrict__")[0] for parameter in listed.split(", ") if parameter]
