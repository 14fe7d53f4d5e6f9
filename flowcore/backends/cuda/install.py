"""Finds the package extra that fits this machine's NVIDIA driver, and says why CUDA cannot be used.

The Makefile runs this file before anything is installed, so it imports only the standard library.
"""

import ctypes
import sys


class OutOfMemoryError(RuntimeError):
    """The GPU has no room for a tensor, or for a plan's temporaries."""


def driver_version() -> int:
    """The newest CUDA that the driver supports, as 1000 * major + 10 * minor, or 0 if there is no driver."""
    try:
        library = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return 0
    version = ctypes.c_int()
    return 0 if library.cuDriverGetVersion(ctypes.byref(version)) else version.value


def matching_extra() -> str | None:
    major = driver_version() // 1000
    return f"cuda{min(major, 13)}" if major >= 12 else None


def install_command() -> str:
    return f"""in flowcore's folder, run: pip install ".[{matching_extra()}]\""""


def explain(error: Exception) -> str:
    """Say why CUDA failed to start, and what to do about it."""
    if not driver_version():
        return "this machine has no NVIDIA driver. Use the device 'cpu'"
    if matching_extra() is None:
        return "the NVIDIA driver is older than CUDA 12. Update it, or use the device 'cpu'"
    if "cudaErrorNoDevice" in str(error):
        return "the NVIDIA driver shows no GPU. Check CUDA_VISIBLE_DEVICES, or use the device 'cpu'"
    command = install_command()
    if isinstance(error, ModuleNotFoundError) and error.name == "cupy":
        return f"there is an NVIDIA driver, but CuPy is not installed. To get it, {command}"
    return f"CuPy says: {error}\nIf that GPU exists, install the CuPy that fits its driver: {command}"


if __name__ == "__main__":
    print(f"[{extra}]" if (extra := matching_extra()) else "")
