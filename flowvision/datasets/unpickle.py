"""Reads a pickle of plain values and integer arrays, and runs nothing that it names.

Not even NumPy's own constructors are trusted: given the object dtype, they take bytes for pointers.
"""

import io
import pickle
import pickletools
from typing import Any

import numpy as np


def load_dict(content: bytes) -> dict[str, Any]:
    """Return a pickled dict, of Python 2 or 3. Its keys become strings; Python 2's other strings stay bytes."""
    # The unpickler allocates whatever a damaged length or memo index asks for. Scanning first checks the lengths.
    for code, argument, _ in pickletools.genops(content):
        if code.name in ("PUT", "LONG_BINPUT", "FRAME") and (argument or 0) > len(content):
            raise pickle.UnpicklingError(f"it is truncated or garbled: {code.name} {argument} in {len(content)} bytes")
    record = _Unpickler(io.BytesIO(content), encoding="bytes").load()
    return {as_text(key): value.array if isinstance(value, _Array) else value for key, value in record.items()}


def as_text(value: str | bytes) -> str:
    return value if isinstance(value, str) else value.decode("latin1")


class _Dtype:
    def __init__(self, code: str | bytes) -> None:
        self.dtype = np.dtype(as_text(code))
        if self.dtype.kind not in "iu":
            raise pickle.UnpicklingError(f"expected arrays of integers, got one of {self.dtype}")

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        byte_order: Any = as_text(state[1])
        self.dtype = self.dtype.newbyteorder(byte_order)


class _Array:
    array: Any = None

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        _, shape, dtype, is_fortran, content = state
        self.array = _from_buffer(content, dtype, shape, "F" if is_fortran else "C").array


def _from_buffer(content: bytes, dtype: _Dtype, shape: tuple[int, ...], order: Any) -> _Array:
    # Still wrapped, or the pickle could go on to call the real array's `__setstate__`.
    wrapped = _Array()
    wrapped.array = np.frombuffer(content, dtype.dtype).reshape(shape, order=order)
    return wrapped


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        # Each is a new lambda, because a pickle can set attributes on whatever it is given.
        match module.replace("._core.", ".core."), name:
            case ("numpy", "ndarray") | ("numpy.core.multiarray", "_reconstruct"):
                return lambda *placeholders: _Array()
            case "numpy", "dtype":
                return lambda code, *flags: _Dtype(code)
            case "numpy.core.numeric", "_frombuffer":
                return lambda *arguments: _from_buffer(*arguments)
            case "numpy.core.multiarray", "scalar":
                return lambda dtype, content: np.frombuffer(content, dtype.dtype).item()
            case "_codecs", "encode":  # How Python 3 writes bytes for Python 2.
                return lambda text, encoding: text.encode("latin1")
        raise pickle.UnpicklingError(f"it asks to run {module}.{name}, which no dataset needs")
