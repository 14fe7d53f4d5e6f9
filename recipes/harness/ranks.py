"""Under `mpiexec` every rank runs the same script, and only rank 0 speaks or touches the run's files."""

import sys
from collections.abc import Callable
from typing import NoReturn

from flowcore import distributed


def is_first() -> bool:
    return distributed.get_rank() == 0


def say(text: str) -> None:
    """Print a line, once for all ranks."""
    if is_first():
        print(text, flush=True)


def stop(reason: str) -> NoReturn:
    """End the program for a reason that all ranks have."""
    sys.exit(reason if is_first() else 1)


def all_reasons(mine: str | None) -> str:
    """The ranks' reasons to stop, each different one once."""
    return "\n".join(dict.fromkeys(filter(None, distributed.gather_objects(mine))))


def stop_if_any(reason: str | None = None) -> None:
    """All ranks call this. If any has a reason, they all end."""
    if reasons := all_reasons(reason):
        stop(reasons)


def on_first_rank[T](action: Callable[[], T]) -> T:
    """Run `action` on rank 0 and give all ranks its result. If it exits, they all do."""
    result, reason = None, None
    if is_first():
        try:
            result = action()
        except SystemExit as error:
            reason = str(error.code)
    stop_if_any(reason)
    return distributed.broadcast_object(result)  # type: ignore[return-value]
