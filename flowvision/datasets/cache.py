"""Decoded images in one memory-mapped file, which fills as they are first read.

The file is a header, a hash table of slots keyed by path, and then records: a path and its pixels. A slot is
written after its record, and carries a seal over itself, the source file's size and times, and a word from each
page of the pixels. So whatever is stale, half written or lost in a power cut is a miss, and readers need no lock.

Writers hold a lock, and use `write`: a full disk would kill a process that stored through the map. The file is
replaced but never shortened, which would kill those that have it mapped.
"""

import contextlib
import errno
import hashlib
import mmap
import os
import shutil
import struct
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

from flowvision.datasets.decode import Pixels, decode

VERSION = 1
"""Covers the layout, and the pixels that `decode` gives for a file."""

_MAGIC = b"flowpix\0"
_HEADER = struct.Struct("<8sQQ")  # The magic, the version, and the number of slots.
_SLOT = np.dtype(
    [("key", "<u8"), ("seal", "<u8"), ("start", "<u8"), ("path_length", "<u4"), ("height", "<u4"), ("width", "<u4")]
)
_PROBES = 64  # How far from its own slot a key may lie.
_PAGE = 4096
_PENDING_BYTES = 32 << 20  # Taking the lock is slow, so up to about this much is written at a time.
_LOCK_SECONDS = 30
_SPARE_BYTES = 1 << 30  # Left free for checkpoints, or a twentieth of a smaller disk.
_SURVEYED = 64  # How many images are checked on opening, to see whether the file is mostly dead weight.


class _Source(NamedTuple):
    """An image file as it is at this moment."""

    path: bytes
    key: int
    """A hash of the path. It is never 0, which marks an empty slot."""
    stamp: bytes

    @classmethod
    def of(cls, path: str | bytes | os.PathLike[str]) -> "_Source":
        status, absolute = os.stat(path), os.fsencode(os.path.abspath(path))
        # `cp -p` and `rsync` can put other bytes under the same size and mtime, but not the same ctime.
        stamp = b"%d %d %d" % (status.st_size, status.st_mtime_ns, status.st_ctime_ns)
        return cls(absolute, _hash(absolute) or 1, stamp)

    def seal(self, start: int, pixels: Pixels) -> int:
        flat = pixels.reshape(-1)
        words = flat[: flat.size // 8 * 8].view("<u8")[:: _PAGE // 8]
        place = b" %d %d %d " % (start, *pixels.shape[:2])
        return _hash(self.path + self.stamp + place + words.tobytes() + flat[-8:].tobytes())


class _View:
    """The file as far as it had been written when mapped. Raises ValueError if it is no cache of this version."""

    def __init__(self, file: BinaryIO) -> None:
        self.memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        self.status = os.fstat(file.fileno())
        magic, version, slots = _HEADER.unpack(self.memory[: _HEADER.size].ljust(_HEADER.size))
        if (magic, version) != (_MAGIC, VERSION) or not slots or _slot_start(slots) > len(self.memory):
            raise ValueError("the header is damaged")
        self.table = np.frombuffer(self.memory, _SLOT, slots, _HEADER.size)
        self.keys = self.table["key"]

    def find(self, key: int) -> int | None:
        """Return the number of the slot that has `key`, or of the empty one where it belongs."""
        for step in range(_PROBES):
            if self.keys.item(number := (key + step) % len(self.keys)) in (key, 0):
                return number
        return None

    def get(self, source: _Source) -> Pixels | None:
        if (number := self.find(source.key)) is None:
            return None
        key, seal, start, path_length, height, width = self.table.item(number)
        if not key or start + path_length + height * width * 3 > len(self.memory):
            return None
        pixels: Pixels = np.ndarray((height, width, 3), np.uint8, self.memory, start + path_length)
        return pixels if source.seal(start, pixels) == seal else None

    def is_mostly_dead(self) -> bool:
        """Say whether over half of the records' bytes are of files that have since changed or gone."""
        slots = self.table[self.keys != 0]  # Hashing has shuffled them, so the first few are a fair sample.
        indexed = (3.0 * slots["height"] * slots["width"] + slots["path_length"]).sum()
        alive = [self._is_alive(*place) for place in slots[["start", "path_length"]][:_SURVEYED].tolist()]
        return bool(2 * indexed * sum(alive) / max(1, len(alive)) < len(self.memory) - _slot_start(len(self.table)))

    def _is_alive(self, start: int, path_length: int) -> bool:
        try:
            return self.get(_Source.of(self.memory[start : start + min(path_length, _PAGE)])) is not None
        except (OSError, ValueError):
            return False


class DecodedCache:
    """The cache of one root of about `images` files. Trouble with it costs speed and a warning, never a sample."""

    def __init__(self, folder: Path, root: str, images: int, max_side: int | None, max_bytes: int | None) -> None:
        name = f"{_hash(os.fsencode(os.path.abspath(root))):016x}-{max_side or 'full'}.pixels"
        self.path = folder.absolute() / name
        self.images, self.max_side, self.max_bytes = images, max_side, max_bytes
        self._view: _View | None = None
        self._writable = True
        if not self._is_worth_keeping():
            self._exclusively(lambda: self._is_worth_keeping() or self._start_afresh())

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "_view": None}

    @contextlib.contextmanager
    def opened(self) -> Iterator[Callable[..., Pixels]]:
        """Give a `decode` for one batch, which any thread may call. What it had to decode is stored."""
        view = self._latest()
        size = len(view.memory) if view else 0
        pending: dict[_Source, Pixels] = {}

        def load(path: str, rows_read: object = None) -> Pixels:
            source = _Source.of(path)  # Before reading: a file that changes meanwhile is then stale.
            if view and (pixels := view.get(source)) is not None:
                return pixels
            pixels = _shrunk(decode(path), self.max_side)
            if self._writable and self._fits(size + len(source.path) + pixels.size):
                pending[source] = pixels
                if len(pending) * pixels.size > _PENDING_BYTES:
                    self._exclusively(lambda: self._store(pending))
            return pixels

        yield load
        if pending:
            self._exclusively(lambda: self._store(pending))

    def _latest(self) -> _View | None:
        """Return a map of the whole file, or None if there is no sound one."""
        try:
            view, status = self._view, os.stat(self.path)
            if not (view and os.path.samestat(view.status, status) and len(view.memory) == status.st_size):
                with self.path.open("rb") as file:
                    view = _View(file)
        except (OSError, ValueError):
            view = None
        self._view = view
        return view

    def _fits(self, size: int) -> bool:
        return self.max_bytes is None or size <= self.max_bytes

    def _slots_wanted(self) -> int:
        view = self._latest()  # Datasets that pick different files from one root share the table.
        slots = 2 * max(self.images, int(np.count_nonzero(view.keys)) if view else 0) + _PROBES
        return slots if self.max_bytes is None else min(slots, self.max_bytes // 8 // _SLOT.itemsize)

    def _is_worth_keeping(self) -> bool:
        if (view := self._latest()) is None or not self._fits(len(view.memory)):
            return False
        return 3 * len(view.table) >= 2 * self._slots_wanted() and not view.is_mostly_dead()

    def _exclusively(self, write: Callable[[], object]) -> None:
        from filelock import FileLock

        if not self._writable:
            return
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(self.path.with_suffix(".lock")).acquire(_LOCK_SECONDS, poll_interval=0.002):
                write()
        except OSError as error:
            self._writable = False
            warnings.warn(
                f"ImageFolder: cannot write the cache {self.path}: {error}. Images that it lacks are decoded each "
                "time. Pass another folder as cache=, or set cache_max_side= or cache_max_bytes=.",
                stacklevel=1,
            )

    def _start_afresh(self) -> _View:
        slots = self._slots_wanted()
        self._view = None
        self.path.unlink(missing_ok=True)
        with self.path.open("x+b") as file:
            # Real zeros: reading a hole through a map can need space. Until all are there, `_View` refuses the file.
            file.write(_HEADER.pack(_MAGIC, VERSION, slots) + bytes(slots * _SLOT.itemsize))
            file.flush()
            return _View(file)

    def _store(self, pending: dict[_Source, Pixels]) -> None:
        view = self._latest() or self._start_afresh()
        disk = shutil.disk_usage(self.path)
        largest = len(view.memory) + disk.free - min(_SPARE_BYTES, disk.total // 20)
        with self.path.open("r+b") as file:
            while pending:
                source, pixels = pending.popitem()
                start = file.seek(0, os.SEEK_END)
                end, number = start + len(source.path) + pixels.size, view.find(source.key)
                if number is None or not self._fits(end) or view.get(source) is not None:
                    continue
                if end > largest:
                    raise OSError(errno.ENOSPC, "the disk is nearly full")
                file.writelines([source.path, pixels.data])
                file.seek(_slot_start(number))
                slot = source.key, source.seal(start, pixels), start, len(source.path), *pixels.shape[:2]
                file.write(np.array(slot, _SLOT).tobytes())


def _shrunk(pixels: Pixels, max_side: int | None) -> Pixels:
    from PIL import Image

    height, width, _ = pixels.shape
    if max_side is None or (scale := max_side / max(height, width)) >= 1:
        return pixels
    size = max(1, round(width * scale)), max(1, round(height * scale))
    return np.asarray(Image.fromarray(pixels).resize(size, Image.Resampling.BICUBIC))


def _slot_start(number: int) -> int:
    return _HEADER.size + number * _SLOT.itemsize


def _hash(data: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(data, digest_size=8).digest())
