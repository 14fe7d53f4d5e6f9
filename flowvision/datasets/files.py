"""How a dataset's files are named, where they are kept, and the error when they are missing or unfit."""

import os
from pathlib import Path
from typing import NamedTuple


class DatasetError(RuntimeError):
    """The message says what was wrong with which file, and what can be done."""


class Remote(NamedTuple):
    """A file that mirrors serve as `name`.gz. The size and checksum are those after unpacking."""

    name: str
    size: int
    sha256: str


def resolve_root(root: str | os.PathLike[str] | None) -> Path:
    if root is None:
        root = os.environ.get("FLOW_DATA") or "~/.cache/flowcore/datasets"
    return Path(root).expanduser()
