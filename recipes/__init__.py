"""One runnable file for each result, `python -m recipes.NAME`, on a shared harness."""

import sys
from typing import Any


def _report(kind: type[BaseException], *details: Any) -> None:
    """Ctrl-C gets no traceback, even while a recipe is still importing."""
    if not issubclass(kind, KeyboardInterrupt):
        _usual_report(kind, *details)


if sys.argv[:1] == ["-m"]:  # Only while Python looks for the module to run, so a script that imports us is left alone.
    _usual_report, sys.excepthook = sys.excepthook, _report
