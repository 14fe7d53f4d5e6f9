import ctypes
import re
import subprocess
from pathlib import Path
from types import SimpleNamespace

from tests.guarded import guarded_memory


class EmulatedDriver:
    """The methods of flowcore's CUDA driver, on host memory that faults when it is overrun."""

    def __init__(self, folder):
        self.folder = folder
        self.kernels = {}
        self.launched = []
        self.reverse = False

    def allocate(self, nbytes):
        return guarded_memory(nbytes)

    def upload(self, address, array):
        assert array.flags.c_contiguous
        ctypes.memmove(address, array.ctypes.data, array.nbytes)

    def download(self, array, address):
        assert array.flags.c_contiguous
        ctypes.memmove(array.ctypes.data, address, array.nbytes)

    def compile(self, source, name):
        """g++ is slow to start, so it waits for the next launch and then takes every new kernel at once."""
        parameters = re.search(rf"void [^{{]* {name}\((.*)\) {{", source)[1].split(", ")
        types = [parameter.partition(" __restrict__")[0] for parameter in parameters]
        return self.kernels.setdefault(source, SimpleNamespace(source=source, name=name, types=types, library=None))

    def launch(self, kernel, blocks, threads, addresses):
        assert 0 < blocks < 2**31 and 0 < threads <= 1024 and threads % 32 == 0
        assert len(addresses) == len(kernel.types) <= 4096 // 8
        if kernel.library is None:
            self._build([kernel for kernel in self.kernels.values() if kernel.library is None])
        self.launched.append(kernel.source)
        pointers = (ctypes.c_void_p * len(addresses))(*addresses)
        run = kernel.library.run_grid
        run.restype = ctypes.c_bool
        whole_warps = run(kernel.entry, pointers, blocks, threads, "__shfl" in kernel.source, self.reverse)
        assert whole_warps, "a lane left its warp before a shuffle"

    def synchronize(self):
        pass

    def _build(self, kernels):
        parts = [f'#include "{Path(__file__).with_name("shim.h")}"']
        for number, kernel in enumerate(kernels):
            arguments = ", ".join(f"({type_})p[{n}]" for n, type_ in enumerate(kernel.types))
            parts.append(f"#define {kernel.name} kernel{number}\n{kernel.source}#undef {kernel.name}")
            parts.append(f'extern "C" void entry{number}(void** p) {{ kernel{number}({arguments}); }}')
        path = self.folder / f"{len(self.kernels)}.so"
        command = ["g++", "-x", "c++", "-std=c++17", "-O1", "-shared", "-fPIC", "-o", path, "-"]
        subprocess.run(command, input="\n".join(parts), text=True, check=True)
        library = ctypes.CDLL(str(path))
        for number, kernel in enumerate(kernels):
            kernel.library, kernel.entry = library, library[f"entry{number}"]
