"""Names for the places where tensors live."""

from __future__ import annotations

import re
import threading
from functools import cache
from typing import Any, ClassVar


class Device:
    """`flow.device("cpu")`, `("cuda")`, `("cuda:1")` or `("cuda", 1)`. There is one object for each device.

    Without a number, "cuda" is the GPU that this thread chose with `flow.cuda.set_device`.
    """

    type: str
    index: int | None
    _named: ClassVar[dict[str, Device]] = {}

    def __new__(cls, type: str | Device, index: int | None = None) -> Device:
        name = _full_name(str(type) if index is None else f"{type}:{index}")
        if name == "cuda":
            name = f"cuda:{current.index}"
        if name not in cls._named:
            device = super().__new__(cls)
            device.type, _, number = name.partition(":")
            device.index = int(number) if number else None
            cls._named.setdefault(name, device)
        return cls._named[name]

    def __reduce__(self) -> tuple[Any, ...]:
        return Device, (str(self),)

    def __str__(self) -> str:
        return self.type if self.index is None else f"{self.type}:{self.index}"

    def __repr__(self) -> str:
        return f"device({str(self)!r})"


@cache
def _full_name(name: str) -> str:
    match = re.fullmatch(r"cpu|cuda(?::(\d+))?", name)
    if not match:
        raise ValueError(f"unknown device {name!r}: expected 'cpu', 'cuda' or 'cuda:N'")
    return name if match[1] is None else f"cuda:{int(match[1])}"


class _Current(threading.local):
    index = 0


current = _Current()
CPU = Device("cpu")
