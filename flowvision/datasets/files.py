"""How a dataset's files are named, kept and written, and the error when they are missing or unfit."""

import os
import shutil
import warnings
from pathlib import Path
from typing import Any, NamedTuple

MAX_BYTES = 2**31
"""The most that one file of a dataset may hold."""


class DatasetError(RuntimeError):
    """The message says what was wrong with which file, and what can be done."""


class DamagedFile(DatasetError):
    """The arguments are the path and what is wrong with it."""

    def __str__(self) -> str:
        path, cause = self.args
        return f"{path} is damaged: {cause}. It needs replacing, which download=True does"


class Remote(NamedTuple):
    """A gzipped file that mirrors serve. Faithful copies are often gzipped again, so either checksum will do."""

    name: str
    size: int
    """Roughly how long it is when unpacked. A mirror that sends far more is cut off."""
    sha256: str
    unpacked_sha256: str | None = None


def resolve_root(root: str | os.PathLike[str] | None) -> Path:
    if root is None:
        root = os.environ.get("FLOW_DATA") or "~/.cache/flowcore/datasets"
    return Path(root).expanduser()


def install(content: Any, path: Path) -> None:
    """Copy an open file to `path`, where it appears whole or not at all. The caller holds the download lock."""
    path.parent.mkdir(exist_ok=True)
    unfinished = path.with_name(f".{path.name}.unfinished")
    try:
        with unfinished.open("wb") as file:
            shutil.copyfileobj(content, file)
            file.flush()
            os.fsync(file.fileno())
    except OSError:
        unfinished.unlink(missing_ok=True)  # The disk may be full.
        raise
    if path.exists():  # It may be somebody's edited copy.
        kept = path.replace(path.with_name(f"{path.name}.damaged"))
        warnings.warn(f"{path} was damaged and is downloaded again. The old file is {kept.name}", stacklevel=2)
    unfinished.replace(path)
