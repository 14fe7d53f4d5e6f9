"""Holds Ctrl-C and SIGTERM back until a step has ended, so that the state can be saved whole."""

import signal
import threading
from typing import Self


class Interrupts:
    received = 0
    """The number of the signal, once one has come. A second Ctrl-C is not held back."""

    def __enter__(self) -> Self:
        may_handle = threading.current_thread() is threading.main_thread()
        numbers = (signal.SIGINT, signal.SIGTERM) if may_handle else ()
        self._before = {number: signal.signal(number, self._note) for number in numbers}
        return self

    def __exit__(self, *error: object) -> None:
        for number, handler in self._before.items():
            signal.signal(number, handler)

    def _note(self, number: int, frame: object) -> None:
        if self.received == number == signal.SIGINT:
            raise KeyboardInterrupt
        self.received = number
