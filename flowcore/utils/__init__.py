"""`flow.utils.data` is imported when it is first used, so that the engine alone does not load flowdata."""

import importlib
from typing import Any


def __getattr__(name: str) -> Any:
    if name != "data":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return importlib.import_module(f"{__name__}.data")
