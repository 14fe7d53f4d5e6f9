"""Fetches gzipped files from the first mirror that has the right content.

The checksum is that of the unpacked bytes, since many faithful copies have been gzipped again.
"""

import gzip
import hashlib
import io
import os
import zlib
from collections.abc import Sequence
from pathlib import Path
from urllib.parse import urlsplit

import requests
from filelock import FileLock
from tqdm import tqdm

from flowvision.datasets.files import DatasetError, Remote

TIMEOUTS = (5, 15)
"""Seconds to wait for a connection, and for more bytes."""


def download(dataset: str, files: Sequence[Remote], mirrors: Sequence[str], folder: Path) -> None:
    """Unpack `files` into `folder`. Each appears whole or not at all, and one process fetches at a time."""
    if own := os.environ.get("FLOW_MIRROR"):
        mirrors = [f"{own.rstrip('/')}/{dataset}/", *mirrors]
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(folder / ".download.lock"):
            for file in files:
                if not (folder / file.name).exists():
                    _save(_fetch_from_any(file, mirrors), folder / file.name)
    except (OSError, DatasetError) as error:
        raise DatasetError(
            f"cannot download {dataset}: {error}\nWays out:\n"
            f"  - set FLOW_MIRROR to a server that has $FLOW_MIRROR/{dataset}/<file>\n"
            f"  - put these files in {folder.absolute()} (FLOW_DATA sets the root):\n"
            f"    {', '.join(f'{file.name}.gz' for file in files)}"
        ) from error


def _fetch_from_any(file: Remote, mirrors: Sequence[str]) -> bytes:
    failures = []
    for mirror in mirrors:
        url = f"{mirror}{file.name}.gz"
        try:
            return _fetch(file, url)
        except (OSError, ValueError, EOFError, zlib.error) as error:
            failures.append(f"  - {_without_password(url, f'{url}: {_cause(error)}')}")
    raise DatasetError("\n".join(["no mirror gave the file. Tried:", *failures]))


def _fetch(file: Remote, url: str) -> bytes:
    packed = io.BytesIO()
    with requests.get(url, stream=True, timeout=TIMEOUTS, headers={"Accept-Encoding": "identity"}) as response:
        if not response.ok:
            raise ValueError(f"HTTP {response.status_code} {response.reason}")
        # Some servers call a .gz file's own compression an encoding, which requests would undo.
        response.raw.headers.pop("Content-Encoding", None)
        total = int(response.headers.get("Content-Length", 0))
        with tqdm(desc=file.name, total=total, unit="B", unit_scale=True, disable=None) as progress:
            for chunk in response.iter_content(1 << 16):
                progress.update(packed.write(chunk))
                if packed.tell() > 2 * file.size:
                    raise ValueError("it sent more than the file can hold")
    packed.seek(0)
    content = gzip.GzipFile(fileobj=packed).read(file.size + 1)
    if hashlib.sha256(content).hexdigest() != file.sha256:
        raise ValueError("the content has the wrong SHA-256")
    return content


def _save(content: bytes, path: Path) -> None:
    partial = path.with_name(f".{path.name}.partial")
    with partial.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
    partial.replace(path)


def _cause(error: BaseException) -> str:
    """requests wraps an error such as "Connection refused" in several layers that only repeat the address."""
    while inner := error.__cause__ or (None if error.__suppress_context__ else error.__context__):
        error = inner
    return str(error)


def _without_password(url: str, text: str) -> str:
    password = urlsplit(url).password
    return text.replace(f":{password}@", ":***@") if password else text
