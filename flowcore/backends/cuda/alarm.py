"""A GPU cannot raise. A failed check sets a flag there instead, and the host raises at its next read.

The flag is sticky: while it is set, no plan writes state, so the steps queued behind a bad one do no harm.
"""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from flowcore.backends import Launch, once
from flowcore.dtypes import DType, bool_

if TYPE_CHECKING:
    from flowcore.backends.cuda.driver import Driver

blocking = os.environ.get("CUDA_LAUNCH_BLOCKING") == "1"
"""Whether each launch is checked at once, so that the traceback shows the call that failed."""


class Cell:
    """One number on a GPU, at first zero."""

    def __init__(self, driver: Driver, dtype: DType) -> None:
        self._driver, self._dtype = driver, dtype
        self._owner, self.address = driver.allocate(dtype.itemsize)
        self.clear()

    def read(self) -> int:
        value = np.empty((), self._dtype)
        self._driver.download(value, self.address)
        return int(value)

    def clear(self) -> None:
        self._driver.upload(self.address, np.zeros((), self._dtype))


class Reports:
    """Where one plan leaves the culprit of each of its checks. `tag` names its graph, if it has one."""

    def __init__(self, driver: Driver, checks: Sequence[tuple[str, DType]], tag: str | None) -> None:
        self.alarm, self.tag = alarm_of(driver), tag
        self.cells = [(message, Cell(driver, dtype)) for message, dtype in checks]
        self._addresses = [self.alarm.flag.address, *[cell.address for _, cell in self.cells]]

    def launch(self, launch: Launch, arguments: Sequence[int], results: Sequence[int]) -> None:
        launch([*arguments, *self._addresses, *results])
        if self.cells:
            self.alarm.suspects.add(self)
            if blocking:
                self.alarm.check(announce=False)  # The graph is still being called, and will print the line.


class Alarm:
    def __init__(self, driver: Driver) -> None:
        self.flag = Cell(driver, bool_)
        self.suspects: set[Reports] = set()
        """Those launched since the flag was last read."""

    def check(self, announce: bool = True) -> None:
        """Wait for the queued work if any of it has checks, and raise the first failure. That clears the flag."""
        suspects, self.suspects = self.suspects, set()
        if not (suspects and self.flag.read()):
            return
        found = [(r, message, cell, cell.read()) for r in list(suspects) for message, cell in r.cells]
        if guilty := [entry for entry in found if entry[3]]:
            for cell in (*[cell for _, _, cell, _ in guilty], self.flag):
                cell.clear()
            reports, message, _, culprit = guilty[0]
            error = IndexError(message.format(culprit))
            if announce:
                error.add_note("No state has changed since. Set CUDA_LAUNCH_BLOCKING=1 to stop at the call itself.")
                if reports.tag:
                    print(f"[ERROR]{reports.tag} run got error: {type(error)} {error}")
            raise error


alarm_of = once(Alarm)
