"""Pickling for worker processes: lambdas and notebook classes go out, batches and exceptions come back.

A class that cannot be imported comes back as the `id` of the training process's own class. By value it would
come back as a stranger that fails `except` and `isinstance`, or overwrite the original's methods.
"""

import contextlib
import importlib
import io
import pickle
import sys
import traceback
import weakref
from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from typing import Any

import cloudpickle
import numpy as np

from flowdata.arrays import numpy_view
from flowdata.seeding import global_generators
from flowdata.stock import Claim, Stock

_originals: weakref.WeakValueDictionary[tuple[int, str], type] = weakref.WeakValueDictionary()


class Parcel:
    """Carries a value to the workers of a pool. Under fork it is simply inherited."""

    def __init__(self, value: Any, pickled: bytes | None = None, claim: Claim | None = None) -> None:
        self.value, self.pickled, self.claim = value, pickled, claim
        self.stock = Stock()

    def __reduce__(self) -> tuple[Any, ...]:
        # This runs while the process is being started, the only time when locks and queues can be pickled.
        file, spans = io.BytesIO(), list[slice]()

        def stays_in_pickle(buffer: pickle.PickleBuffer) -> bool:
            if span := self.stock.add(buffer):
                spans.append(span)
            return span is None

        pickler = _OutboundPickler(file, stays_in_pickle)
        try:
            pickler.dump(self.value)
            pickler.dump(dict(pickler.classes))
        except (TypeError, pickle.PicklingError):
            # A script's class may use a global, such as an open file, that only a fresh import can recreate.
            return Parcel, (None, bytes(ForkingPickler.dumps(self.value)) + pickle.dumps({}))
        return Parcel, (None, file.getvalue(), self.stock.claim(spans))

    def open(self) -> tuple[Any, Callable[[type], int | None]]:
        """Return the value, and a function that gives a class's `id` in the training process."""
        if self.pickled is None:
            return self.value, id
        buffers = self.claim.buffers() if self.claim else []
        unpickler, self.pickled = pickle.Unpickler(io.BytesIO(self.pickled), buffers=buffers), None
        return unpickler.load(), unpickler.load().get


class _OutboundPickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: io.BytesIO, buffer_callback: Callable[[pickle.PickleBuffer], bool]) -> None:
        super().__init__(file, 5, buffer_callback)
        self.classes: dict[type, int] = {}
        self.generators = {id(getattr(*home)): home for home in global_generators()}
        self.sharers = ForkingPickler(io.BytesIO()).dispatch_table

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, type) and _is_unimportable(value):
            self.classes[value] = id(value)
        # `from random import uniform` binds a method of the global generator, which must not become a copy.
        if home := self.generators.get(id(value)):
            return getattr, home
        # torch's reducers would move every tensor to /dev/shm. Only those already there are shared.
        share = type(value).__module__ != "builtins" and self.sharers.get(type(value))
        memory: Any = share and getattr(value, "_untyped_storage", value)  # A typed storage would warn.
        if share and (not hasattr(memory, "is_shared") or memory.is_shared()):
            return share(value)
        return _reduce_array(value) or super().reducer_override(value)


class ReplyPickler(pickle.Pickler):
    """Pickles in a worker. Arrays and tensors are offered to `buffer_callback` without a copy."""

    def __init__(
        self, file: io.BytesIO, original_id: Callable[[type], int | None], buffer_callback: Any = None
    ) -> None:
        super().__init__(file, 5, buffer_callback=buffer_callback)
        self.original_id = original_id

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, type):
            if _is_unimportable(value) and (key := self.original_id(value)):
                return _find_class, (key, value.__name__)
        elif isinstance(value, BaseException):
            whole, parts = self._attempt(value.__reduce__), self._attempt(lambda: (value.args, vars(value)))
            return _revive, (type(value), str(value), getattr(value, "__notes__", []), whole, parts)
        return _reduce_array(value) or NotImplemented

    def _attempt(self, make: Callable[[], Any]) -> bytes:
        file = io.BytesIO()
        with contextlib.suppress(Exception):
            ReplyPickler(file, self.original_id).dump(make())
        return file.getvalue()


def _reduce_array(value: Any) -> tuple[Any, ...] | None:
    """Send an array or torch tensor as one buffer. A tensor's own pickle holds all the storage it views."""
    torch: Any = sys.modules.get("torch")
    is_tensor = torch is not None and type(value) is torch.Tensor
    if is_tensor and value.dtype == torch.bfloat16 and not value.requires_grad:
        return torch.Tensor.view, (value.view(torch.int16), value.dtype)
    values = numpy_view(value) if is_tensor else value
    if type(values) is not np.ndarray or values.dtype.kind not in "biufc" or not values.size:
        return None
    buffer = pickle.PickleBuffer((values if values.flags.c_contiguous else values.copy()).data)
    return _make_array, (buffer, values.dtype.str, values.shape, is_tensor)


def _make_array(buffer: Any, dtype: str, shape: tuple[int, ...], is_tensor: bool) -> Any:
    array = np.ndarray(shape, dtype, buffer)
    return importlib.import_module("torch").from_numpy(array) if is_tensor else array


def note_traceback(error: BaseException, worker: int) -> None:
    """Write the traceback, which cannot be pickled, into the exception's notes."""
    report = traceback.TracebackException.from_exception(error)
    report.__notes__ = []
    error.add_note(f"In DataLoader worker {worker}:\n{''.join(report.format()).rstrip()}")


def _revive(cls: type[BaseException], message: str, notes: list[str], whole: bytes, parts: bytes) -> BaseException:
    """Rebuild an exception. Many do not survive pickling, as their `__init__` does not take their `args`."""

    def by_init() -> Any:
        make, args, *state = pickle.loads(whole)
        error = make(*args)
        error.__setstate__(*state or [None])
        return error

    def without_init(args: tuple[Any, ...], attributes: dict[str, Any]) -> Any:
        error = cls.__new__(cls)
        error.args, error.__dict__ = args, attributes
        return error

    for build in (by_init, lambda: without_init(*pickle.loads(parts))):
        with contextlib.suppress(Exception):
            error: BaseException = build()
            if str(error) == message:
                break
    else:
        error = without_init((message,), {})
    error.__notes__ = notes
    return error


def _is_unimportable(cls: type) -> bool:
    module = sys.modules.get(cls.__module__)
    return (
        cls.__module__ == "__main__"
        or getattr(module, cls.__qualname__.partition(".")[0], None) is None
        or "<locals>" in cls.__qualname__
    )


def _find_class(key: int, name: str) -> type:
    if (found := _originals.get((key, name))) is not None:
        return found
    unvisited: list[type] = [object]
    while unvisited:
        cls = unvisited.pop()
        if id(cls) == key and cls.__name__ == name:
            _originals[key, name] = cls
            return cls
        unvisited += type.__subclasses__(cls)
    raise TypeError(f"DataLoader: a worker sent a {name}, a class made in that worker. Define it before loading.")
