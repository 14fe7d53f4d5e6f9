"""Every call to a GPU passes through this class, so that tests can put an emulator in its place."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from flowcore.backends.cuda.install import explain


class Driver:
    """One GPU. All its work is queued in order on the default stream, whichever is CuPy's current one."""

    def __init__(self, index: int) -> None:
        try:
            import cupy

            self._cupy, self._index = cupy, index
            self._stream = cupy.cuda.Stream.null
            # CuPy imports without a driver, and finds its compiler only when asked for it.
            self.compile('extern "C" __global__ void probe() {}', "probe")
        except Exception as error:
            raise RuntimeError(f"cuda:{index} cannot be used: {explain(error)}") from error

    def allocate(self, nbytes: int) -> tuple[object, int]:
        """Return the owner of new memory, which frees it when collected, and the address."""
        with self._device(), self._stream:
            memory = self._cupy.cuda.alloc(nbytes)
        return memory, memory.ptr

    def upload(self, address: int, array: NDArray[Any]) -> None:
        """Copy a contiguous array, which may be changed as soon as this returns."""
        runtime = self._cupy.cuda.runtime
        with self._device():
            runtime.memcpy(address, array.ctypes.data, array.nbytes, runtime.memcpyHostToDevice)

    def download(self, array: NDArray[Any], address: int) -> None:
        """Wait for the queued work, then fill a contiguous array."""
        runtime = self._cupy.cuda.runtime
        with self._device():
            runtime.memcpy(array.ctypes.data, address, array.nbytes, runtime.memcpyDeviceToHost)

    def compile(self, source: str, name: str) -> Any:
        """CuPy keeps compiled kernels in its own cache on disk."""
        kernel = self._cupy.RawKernel(source, name)
        with self._device():
            kernel.compile()
        return kernel

    def launch(self, kernel: Any, blocks: int, threads: int, addresses: Sequence[int]) -> None:
        # CuPy passes a NumPy scalar by value, at its own width: here that of a pointer.
        with self._device(), self._stream:
            kernel((blocks,), (threads,), tuple(map(np.uint64, addresses)))

    def synchronize(self) -> None:
        with self._device():
            self._stream.synchronize()

    def _device(self) -> Any:
        return self._cupy.cuda.Device(self._index)
