"""The processes that `mpiexec` started, and what they do together: `flow.distributed`.

Alone, a process is rank 0 of 1, and MPI is never loaded. Ranks meet before each exchange and when they exit, so
one that has left is an error on the others, and not a wait without end.
"""

import atexit
import os
import socket
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from flowcore.backends.host import get_num_threads, set_num_threads, usable_cores

_SIZE_VARIABLES = ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE")
_LEAVING = "exit"


class _World:
    def __init__(self) -> None:
        from mpi4py import MPI

        self._in_place, self._ranks = MPI.IN_PLACE, MPI.COMM_WORLD.Dup()
        self.rank, self.size = self._ranks.rank, self._ranks.size
        self._fault: str | None = None
        atexit.register(self._leave)

        host, cores = socket.gethostname(), usable_cores()
        places = self.meet("start", (host, cores))
        self.local_rank = [other for other, _ in places[: self.rank]].count(host)
        sharers = sum(other == host and not cores.isdisjoint(theirs) for other, theirs in places)
        if "OMP_NUM_THREADS" not in os.environ:
            set_num_threads(min(get_num_threads(), max(1, len(cores) // sharers)))

    def meet[T](self, purpose: str, value: T) -> list[T]:
        """Return each rank's value, once all have come for the same purpose."""
        if self._fault is None:
            purposes, values = zip(*self._ranks.allgather((purpose, value)), strict=True)
            if len(set(purposes)) == 1:
                return list(values)
            odd = next(rank for rank, other in enumerate(purposes) if other != purpose)
            self._fault = (
                f"rank {odd} has ended, so rank {self.rank} cannot go on"
                if purposes[odd] == _LEAVING
                else f"rank {self.rank} is at {purpose} and rank {odd} at {purposes[odd]}: all must make the same calls"
            )
        if purpose != _LEAVING:
            raise RuntimeError(self._fault)
        return []

    def add_up(self, array: NDArray[Any]) -> None:
        self.meet(f"all_reduce of {array.dtype}{list(array.shape)}", None)
        self._ranks.Allreduce(self._in_place, array)

    def spread[T](self, value: T) -> T:
        self.meet("broadcast", None)
        first: T = self._ranks.bcast(value)
        return first

    def _leave(self) -> None:
        self.meet(_LEAVING, None)


@cache
def _world() -> _World | None:
    size = next((int(os.environ[name]) for name in _SIZE_VARIABLES if name in os.environ), None)
    if size == 1 or (size is None and "PMIX_RANK" not in os.environ):
        return None
    try:
        world = _World()
    except ImportError as error:
        raise ImportError(
            "this process is one of several that mpiexec started, and they cannot work together without mpi4py. "
            "Install flowcore's mpi extra, or run: pip install mpi4py mpich"
        ) from error
    if size not in (None, world.size):
        raise RuntimeError(
            f"mpiexec started {size} processes, but MPI sees {world.size}: use the mpiexec of the MPI that mpi4py loads"
        )
    return world


def get_rank() -> int:
    """This process's number, from 0."""
    return world.rank if (world := _world()) else 0


def get_world_size() -> int:
    """How many ranks there are."""
    return world.size if (world := _world()) else 1


def get_local_rank() -> int:
    """This process's number among those on its machine."""
    return world.local_rank if (world := _world()) else 0


def barrier() -> None:
    """Wait for all ranks."""
    if world := _world():
        world.meet("barrier", None)


def all_reduce(array: NDArray[Any]) -> None:
    """Replace a contiguous NumPy array with its sum over the ranks."""
    if not (isinstance(array, np.ndarray) and array.flags.c_contiguous and array.flags.writeable):
        raise TypeError("all_reduce: expected a contiguous, writeable NumPy array. Pass np.array(values)")
    if array.dtype.kind not in "iuf" or not array.dtype.isnative or array.dtype == np.float16:
        raise TypeError(f"all_reduce: expected integers, float32 or float64, got {array.dtype}. Convert with astype")
    if world := _world():
        world.add_up(array)


def gather_objects[T](value: T) -> list[T]:
    """Return each rank's value, on every rank."""
    return world.meet("gather_objects", value) if (world := _world()) else [value]


def broadcast_object[T](value: T) -> T:
    """Return rank 0's value, on every rank."""
    return world.spread(value) if (world := _world()) else value
