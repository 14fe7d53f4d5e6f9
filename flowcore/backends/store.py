"""The cache on disk. A file holds a checksum and then its bytes, so one that is damaged only has to be made again."""

import contextlib
import hashlib
import os
import re
import secrets
from pathlib import Path

MAX_BYTES = 128 << 20

_DIGEST_BYTES = hashlib.sha256().digest_size
_BLOCK_BYTES = 4096  # The least that a file takes on a disk.
_OURS = re.compile(r"[0-9a-f]{64}\.(o|plan|timings)(\.[0-9a-f]{16})?")  # The folder may hold a user's files too.


def cache_folder() -> Path:
    return Path(os.environ.get("FLOW_CACHE") or "~/.cache/flowcore/kernels").expanduser()


def key(*identity: object) -> str:
    return hashlib.sha256(repr(identity).encode()).hexdigest()


def read(name: str) -> bytes | None:
    with contextlib.suppress(OSError):
        stored = (path := cache_folder() / name).read_bytes()
        if stored[:_DIGEST_BYTES] == _checksum(name, stored[_DIGEST_BYTES:]):
            with contextlib.suppress(OSError):  # A read-only cache still serves.
                os.utime(path)
            return stored[_DIGEST_BYTES:]
    return None


def write(name: str, data: bytes) -> None:
    """Does nothing where the folder cannot be written."""
    with contextlib.suppress(OSError):
        (folder := cache_folder()).mkdir(parents=True, exist_ok=True, mode=0o700)
        if name.startswith("00"):  # Listing is slow, so the hash picks one write in 256, of whichever process.
            _trim(folder)
        draft = folder / f"{name}.{secrets.token_hex(8)}"
        try:
            draft.write_bytes(_checksum(name, data) + data)
            draft.replace(folder / name)
        finally:
            draft.unlink(missing_ok=True)


def _trim(folder: Path) -> None:
    """Keep the files that were used last, up to MAX_BYTES. The drafts of killed writes age like the rest."""
    files, total = [], 0
    for name in filter(_OURS.fullmatch, os.listdir(folder)):
        with contextlib.suppress(FileNotFoundError):  # Another process has moved it.
            status = (folder / name).stat()
            files.append((status.st_mtime_ns, max(status.st_size, _BLOCK_BYTES), name))
    for _, size, name in sorted(files, reverse=True):
        if (total := total + size) > MAX_BYTES:
            (folder / name).unlink(missing_ok=True)


def _checksum(name: str, data: bytes) -> bytes:
    return hashlib.sha256(name.encode() + data).digest()
