"""Fetches a file from the first mirror that has the right bytes and is quick enough, else from the least slow.

Bytes collect in a hidden file that any mirror, and any later run, can continue. Only its checksum ends the job.
"""

import errno
import gzip
import hashlib
import itertools
import math
import os
import time
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Self
from urllib.parse import urlsplit

import requests
import urllib3
from filelock import FileLock
from tqdm import tqdm

from flowvision.datasets.files import DatasetError, Remote

TIMEOUTS = (5, 15)
"""Seconds to wait for a connection, and for more bytes."""
CRAWL_SECONDS, CRAWL_SPEED = 10, 200_000
"""A mirror crawls if it sends under this many bytes a second for this long."""

_NETWORK_ERRORS = requests.RequestException, urllib3.exceptions.HTTPError
_GZIP_MAGIC = b"\x1f\x8b"


class _Unfit(Exception):
    """The mirror does not have the file."""


class _Crawling(Exception):
    """The argument is the speed."""


@dataclass
class _Source:
    mirror: str
    file: Remote
    partial: Path

    @property
    def url(self) -> str:
        parts = urlsplit(self.mirror)
        return parts._replace(path=f"{parts.path.rstrip('/')}/{self.file.name}").geturl()

    @property
    def size(self) -> int:
        return self.partial.stat().st_size if self.partial.exists() else 0


class Downloader:
    """A context in which this process alone downloads a dataset. Any failure in it says what the user can do."""

    def __init__(
        self, dataset: str, folder: Path, files: Sequence[Remote], mirrors: Sequence[str], source_url: str | None
    ) -> None:
        self.dataset, self.folder, self.files, self.mirrors = dataset, folder, files, mirrors
        self.own_mirrors = []
        if address := os.environ.get("FLOW_MIRROR"):
            parts = urlsplit(address)
            self.own_mirrors.append(parts._replace(path=f"{parts.path.rstrip('/')}/{dataset}").geturl())
        if source_url:  # OneFlow's scripts give a folder for MNIST, but the archive itself for CIFAR.
            parts = urlsplit(source_url)
            parent, _, name = parts.path.rpartition("/")
            is_file = any(file.name == name for file in files)
            self.own_mirrors.append(parts._replace(path=parent).geturl() if is_file else source_url)
        self._lock = FileLock(folder / f".{dataset}.lock")
        self._speeds: dict[str, float] = {}  # Of the mirrors that have broken off or crawled.

    def __enter__(self) -> Self:
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            self._lock.acquire()
        except OSError as error:
            raise self._explained(error) from error
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._lock.release()
        if isinstance(error, (OSError, DatasetError)):
            raise self._explained(error) from error

    @contextmanager
    def fetched(self, file: Remote, *substitutes: Remote) -> Iterator[tuple[Remote, Path]]:
        """Give a checked copy of `file` to unpack, or of a substitute if that is what the user's mirror has."""
        offers = [(mirror, each) for mirror in self.own_mirrors for each in (file, *substitutes)]
        offers += [(mirror, file) for mirror in self.mirrors]
        sources = [_Source(mirror, each, self.folder / f".{each.name}.partial") for mirror, each in offers]
        source = self._fetch_from_any(sources)
        yield source.file, source.partial
        for each in file, *substitutes:
            for partial in self.folder.glob(f".{each.name}.partial*"):
                partial.unlink()

    def _fetch_from_any(self, sources: list[_Source]) -> _Source:
        failures = []
        while sources:
            source = max(sources, key=lambda each: self._speeds.get(each.mirror, math.inf))
            try:
                if self._attempt(source, is_last=len(sources) == 1):
                    return source
            except (_Unfit, *_NETWORK_ERRORS) as error:
                sources.remove(source)
                failures.append(f"  - {_without_secrets(source.url, f'{source.url}: {_cause(error)}')}")
        raise DatasetError("\n".join(["no mirror gave the file. Tried:", *failures]))

    def _attempt(self, source: _Source, is_last: bool) -> bool:
        """Return whether the file is complete, or raise if there is no point in asking this source again."""
        before, began = source.size, time.monotonic()
        known_slow = self._speeds.get(source.mirror, math.inf) < CRAWL_SPEED  # So there is none better.
        try:
            resumed = _transfer(source, patient=is_last or known_slow)
        except _Crawling as crawling:
            self._speeds[source.mirror] = crawling.args[0]
            return False
        except _NETWORK_ERRORS:
            gained = max(0, source.size - before)
            self._speeds[source.mirror] = gained and gained / max(time.monotonic() - began, 1e-3)
            if not gained:
                raise
            return False
        if _is_genuine(source.partial, source.file):
            return True
        source.partial.unlink(missing_ok=True)
        if not resumed or source.partial.suffix != ".partial":
            raise _Unfit("the content has the wrong SHA-256")
        # The wrong bytes may be another mirror's. This one gets a second chance, in a file of its own.
        source.partial = source.partial.with_suffix(f".partial-{zlib.crc32(source.url.encode()):08x}")
        return False

    def _explained(self, error: BaseException) -> DatasetError:
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
            return DatasetError(
                f"cannot download {self.dataset} to {self.folder.absolute()}: {error}. "
                "Make room and run again, which resumes, or set FLOW_DATA to a root on another disk"
            )
        return DatasetError(
            f"cannot download {self.dataset}: {error}\nWays out:\n"
            f"  - set FLOW_MIRROR to a server that has $FLOW_MIRROR/{self.dataset}/<file>\n"
            f"  - put the files in {self.folder.absolute()} (FLOW_DATA sets the root). It takes:\n"
            f"    {', '.join(file.name for file in self.files)}"
        )


def _transfer(source: _Source, patient: bool) -> bool:
    """Bring the partial file to its end, and return whether it still starts with earlier bytes."""
    start = source.size
    headers = {"Accept-Encoding": "identity"} | ({"Range": f"bytes={start}-"} if start else {})
    with requests.get(source.url, stream=True, timeout=TIMEOUTS, headers=headers) as response:
        if start and response.status_code == requests.codes.range_not_satisfiable:
            return True
        if not response.ok:
            raise _Unfit(f"HTTP {response.status_code} {response.reason}")
        if response.status_code != requests.codes.partial_content:
            start = 0
        chunks = _chunks(response, patient)
        first = next(chunks, b"")
        if not start and not (first and _GZIP_MAGIC.startswith(first[:2])):  # Before a login page replaces real bytes.
            raise _Unfit("it sent something other than a gzip file")
        total = response.raw.length_remaining and start + len(first) + response.raw.length_remaining
        bar = tqdm(desc=source.file.name, initial=start, total=total, unit="B", unit_scale=True, disable=None)
        with bar, source.partial.open("ab" if start else "wb") as file:
            for chunk in itertools.chain([first], chunks):
                bar.update(file.write(chunk))
                if file.tell() > 2 * source.file.size:
                    break  # The checksum will refuse it.
    return start > 0


def _chunks(response: requests.Response, patient: bool) -> Iterator[bytes]:
    """Yield the body as it arrives. `iter_content` would wait to fill a chunk, and unpack a .gz labelled as encoded."""
    since, count = time.monotonic(), 0
    while chunk := response.raw.read1(1 << 16, decode_content=False):
        yield chunk
        count += len(chunk)
        if (seconds := time.monotonic() - since) >= CRAWL_SECONDS:
            left = response.raw.length_remaining
            if not patient and count < CRAWL_SPEED * seconds and (left is None or left > count):
                raise _Crawling(count / seconds)
            since, count = time.monotonic(), 0


def _is_genuine(path: Path, file: Remote) -> bool:
    with path.open("rb") as packed:
        if hashlib.file_digest(packed, "sha256").hexdigest() == file.sha256:
            return True
    try:
        with gzip.open(path) as content:
            return bool(file.unpacked_sha256) and (
                hashlib.sha256(content.read(file.size + 1)).hexdigest() == file.unpacked_sha256
            )
    except (EOFError, zlib.error, gzip.BadGzipFile):
        return False


def _cause(error: BaseException) -> str:
    """requests wraps an error such as "Connection refused" in several layers that only repeat the address."""
    while isinstance(error, _NETWORK_ERRORS) and (inner := error.__cause__ or error.__context__):
        error = inner
    return str(error)


def _without_secrets(url: str, text: str) -> str:
    parts = urlsplit(url)
    if parts.password:
        text = text.replace(f":{parts.password}@", ":***@")
    return text.replace(f"?{parts.query}", "?***") if parts.query else text
