"""A run's folder. Each file in it is replaced whole or not at all, and `last.safetensors` is the record.

`best` is written before it, and the metrics after it, so a kill in between leaves nothing that a resume does not redo.
"""

import json
import os
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

import flowcore as flow
from flowcore.checkpoints import replace_file

FORMAT, VERSION = "flowcore training checkpoint", 1
SETTINGS, METRICS, LAST, BEST = "settings.json", "metrics.jsonl", "last.safetensors", "best.safetensors"
CURVES, CONFUSION, MISTAKES = "curves.png", "confusion.png", "mistakes.png"
_FILES = (BEST, LAST, METRICS, CURVES, CONFUSION, MISTAKES, SETTINGS)
_DRAFT = re.compile(r"\.[0-9a-f]{16}\.tmp")


def load_checkpoint(path: str | os.PathLike[str]) -> dict[str, Any]:
    """Read a checkpoint that `fit` wrote, onto the CPU. Of a run's folder, read the best, if an epoch has ended."""
    if Path(path).is_dir():
        if not (saved := [Path(path, name) for name in (BEST, LAST) if Path(path, name).exists()]):
            raise FileNotFoundError(f"{path} has no {BEST} or {LAST}: expected the folder that a run had as --out")
        path = saved[0]
    checkpoint = flow.load(path, "cpu")
    if not (isinstance(checkpoint, dict) and isinstance(checkpoint.get("format"), str)):
        raise ValueError(f"{path} is not the checkpoint of a run: expected the {BEST} or {LAST} that --out keeps")
    if (found := (checkpoint["format"], checkpoint.get("version"))) != (FORMAT, VERSION):
        raise ValueError(f"{path} is a {found[0]} of version {found[1]}, and this reads {VERSION}: upgrade flowcore")
    return checkpoint


class RunFolder:
    """Whatever goes wrong here ends the program with a message."""

    def __init__(self, path: Path) -> None:
        self.path = path.expanduser()
        self._lock = FileLock(self.path / ".lock", timeout=0)

    def open(self, resume: bool, overwrite: bool) -> dict[str, Any] | None:
        """Take the folder for this run, and return the checkpoint to go on from, if there is one."""
        if os.path.isfile(self.path):
            sys.exit(f"{self.path} is a file: expected the run's folder as --out")
        with self._writing():
            self.path.mkdir(parents=True, exist_ok=True)
            try:
                self._lock.acquire()
            except Timeout:
                sys.exit(f"another process is training in {self.path}: wait for it, or choose another --out")
            found = [name for name in _FILES if (self.path / name).exists()]
            if found and not (resume or overwrite):
                sys.exit(
                    f"{self.path} already holds a run ({', '.join(found)}). Go on with it by --resume, "
                    "replace it by --overwrite, or choose another --out"
                )
            drafts = filter(_DRAFT.fullmatch, os.listdir(self.path))  # Of saves that were killed.
            for name in [*drafts, *(found if overwrite else [])]:
                (self.path / name).unlink()
        newest = next((name for name in (LAST, BEST) if resume and name in found), None)
        try:
            return load_checkpoint(self.path / newest) if newest else None
        except (OSError, ValueError, RuntimeError) as error:
            sys.exit(f"cannot resume: {error}")

    def close(self) -> None:
        self._lock.release()

    def save(self, state: Mapping[str, Any], is_best: bool) -> None:
        with self._writing():
            for name in [BEST, LAST] if is_best else [LAST]:
                flow.save({"format": FORMAT, "version": VERSION, **state}, self.path / name)

    def write_settings(self, settings: Mapping[str, Any]) -> None:
        self.write(SETTINGS, (json.dumps({"version": VERSION, **settings}, indent=2) + "\n").encode())

    def write_metrics(self, history: Sequence[Mapping[str, float]]) -> None:
        self.write(METRICS, "".join(json.dumps(epoch) + "\n" for epoch in history).encode())

    def write(self, name: str, content: bytes) -> None:
        with self._writing():
            replace_file(self.path / name, content)

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            kept = f". {self.path / LAST} is whole: make room, and add --resume" * os.path.exists(self.path / LAST)
            sys.exit(f"cannot write to {self.path}: {error}{kept}")
