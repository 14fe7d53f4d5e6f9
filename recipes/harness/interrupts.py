"""Holds Ctrl-C, SIGTERM and SIGHUP back until a step has ended, so that the state can be saved whole."""

import signal
import threading
from typing import Self

_ENDINGS = [number for number in signal.Signals if number.name in ("SIGINT", "SIGTERM", "SIGHUP")]


class Interrupts:
    received = 0
    """The number of the signal, once one has come. A second Ctrl-C is not held back."""

    def __enter__(self) -> Self:
        may_handle = threading.current_thread() is threading.main_thread()
        numbers = [number for number in _ENDINGS if may_handle and not _is_under_nohup(number)]
        self._before = {number: signal.signal(number, self._note) for number in numbers}
        return self

    def __exit__(self, *error: object) -> None:
        for number, handler in self._before.items():
            signal.signal(number, handler)

    def _note(self, number: int, frame: object) -> None:
        if self.received == number == signal.SIGINT:
            raise KeyboardInterrupt
        self.received = number


def _is_under_nohup(number: signal.Signals) -> bool:
    return number.name == "SIGHUP" and signal.getsignal(number) == signal.SIG_IGN


def outlive_interrupts(worker: int) -> None:
    """A job scheduler or a closed terminal signals every process. Workers must last until the run is saved."""
    for number in _ENDINGS:
        signal.signal(number, signal.SIG_IGN)
