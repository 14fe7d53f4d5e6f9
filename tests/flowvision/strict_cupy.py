"""A stand-in for CuPy that computes with NumPy, and refuses what CuPy would.

It has only the names and keywords that the installed CuPy has, and its arrays do not mix with the host's.
"""

import inspect
import operator

import numpy as np


class DeviceArray:
    __array_ufunc__ = None
    real = None  # CuPy's array class.

    def __init__(self, values):
        self._values = values

    def get(self):
        return self._values.copy()

    def __getattr__(self, name):
        theirs, ours = getattr(self.real, name), getattr(self._values, name)
        if name.startswith("__array"):
            raise AttributeError(name)
        return _on_device(ours, theirs) if callable(ours) else _wrap(ours)

    def __array__(self, *arguments, **options):
        raise TypeError("implicit conversion to a NumPy array")

    def __dlpack__(self, **options):
        raise BufferError("not on the host")

    def __dlpack_device__(self):
        return 2, 0

    def __len__(self):
        return len(self._values)

    def __int__(self):
        return int(self._values)

    def __bool__(self):
        raise TypeError("a branch on a device value would wait for the device")


class Module:
    def __init__(self, theirs, ours=np):
        self._theirs, self._ours = theirs, ours

    def __getattr__(self, name):
        theirs = getattr(self._theirs, name)
        if name == "from_dlpack":
            return lambda array: DeviceArray(array._values)
        if name == "asarray":
            return lambda values, dtype=None: _wrap(np.array(getattr(values, "_values", values), dtype))
        ours = getattr(self._ours, name)
        return Module(theirs, ours) if inspect.ismodule(ours) else _on_device(ours, theirs)


def _wrap(value):
    return DeviceArray(np.asarray(value)) if isinstance(value, np.ndarray | np.generic) else value


def _unwrap(value):
    if isinstance(value, np.ndarray):
        raise TypeError("a host array in an operation on the device")
    if isinstance(value, tuple | list):
        return type(value)(map(_unwrap, value))
    return value._values if isinstance(value, DeviceArray) else value


def _on_device(ours, theirs=None):
    def call(*arguments, **options):
        if inspect.isfunction(theirs):
            inspect.signature(theirs).bind(*arguments, **options)
        elif theirs is not None:  # Compiled, and described only by its docstring.
            assert all(keyword == "out" or keyword in theirs.__doc__ for keyword in options), (theirs, options)
        return _wrap(ours(*_unwrap(arguments), **{key: _unwrap(value) for key, value in options.items()}))

    return call


def _forward(function):
    return lambda *operands: _on_device(function)(*operands)


_BINARY = "add sub mul truediv floordiv pow and or xor rshift matmul"
for _name in f"{_BINARY} lt le gt ge eq ne neg abs invert getitem setitem".split():
    _function = getattr(operator, f"__{_name}__")
    setattr(DeviceArray, f"__{_name}__", _forward(_function))
    if _name in _BINARY.split():
        setattr(DeviceArray, f"__r{_name}__", _forward(lambda a, b, function=_function: function(b, a)))
        setattr(DeviceArray, f"__i{_name}__", _forward(getattr(operator, f"__i{_name}__")))
