"""A back end turns kernels into code and launches plans. Each is imported when it is first used."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from functools import cache
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, Protocol

from flowcore.backends.cuda.switches import cudnn as cudnn
from flowcore.compiler.plan import Generator, Plan

if TYPE_CHECKING:
    from flowcore.backends.cpu.backend import CpuBackend
    from flowcore.backends.cuda.driver import Driver


mps = SimpleNamespace(is_available=lambda: False)
"""There is no back end for Apple's GPUs, but PyTorch scripts ask for one when they choose a device."""


class Launch(Protocol):
    def __call__(self, addresses: Sequence[int]) -> None:
        """Run a plan on the addresses of its arguments and results."""

    def profile(self, addresses: Sequence[int]) -> list[float]:
        """Run it, and return the seconds that each of its kernels took."""


class Backend(Generator, Protocol):
    def load(self, plan: Plan) -> Launch: ...


@cache
def cpu_backend() -> CpuBackend:
    from flowcore.backends.cpu.backend import CpuBackend
    from flowcore.backends.cpu.target import host

    return CpuBackend(host())


def once[K, V](make: Callable[[K], V]) -> Callable[[K], V]:
    """Like `cache`, but threads that ask at the same time also get one object."""
    made, lock = cache(make), threading.RLock()

    def get(key: K) -> V:
        with lock:
            return made(key)

    return cache(get)


@once
def cuda_driver(index: Any) -> Driver:
    from flowcore.backends.cuda.driver import Driver

    return Driver(index)


def cuda_backend(index: int, replayed: bool) -> Backend:
    from flowcore.backends.cuda.backend import CudaBackend

    return CudaBackend(cuda_driver(index), replayed)
