"""The cache on disk. A file holds a checksum and then its bytes, so one that is damaged only has to be made again."""

import contextlib
import hashlib
import os
import tempfile
from pathlib import Path

_DIGEST_BYTES = hashlib.sha256().digest_size


def cache_folder() -> Path:
    return Path(os.environ.get("FLOW_CACHE") or "~/.cache/flowcore/kernels").expanduser()


def key(*identity: object) -> str:
    return hashlib.sha256(repr(identity).encode()).hexdigest()


def read(name: str) -> bytes | None:
    with contextlib.suppress(OSError):
        stored = (cache_folder() / name).read_bytes()
        if stored[:_DIGEST_BYTES] == _checksum(name, stored[_DIGEST_BYTES:]):
            return stored[_DIGEST_BYTES:]
    return None


def write(name: str, data: bytes) -> None:
    """Does nothing where the folder cannot be written."""
    with contextlib.suppress(OSError):
        (folder := cache_folder()).mkdir(parents=True, exist_ok=True, mode=0o700)
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            partial = Path(scratch, name)
            partial.write_bytes(_checksum(name, data) + data)
            partial.replace(folder / name)


def _checksum(name: str, data: bytes) -> bytes:
    return hashlib.sha256(name.encode() + data).digest()
