"""Reads IDX files of bytes, plain or gzipped, and refuses any whose length and header disagree."""

import gzip
import math
import struct
import zlib
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from flowvision.datasets.files import MAX_BYTES, DamagedFile

_UNSIGNED_BYTES = 0x800


def read_idx(path: Path, ndim: int) -> NDArray[np.uint8]:
    try:
        with gzip.open(path) if path.suffix == ".gz" else path.open("rb") as file:
            magic, *shape = struct.unpack(f">{ndim + 1}I", file.read(4 * ndim + 4))
            if magic != _UNSIGNED_BYTES + ndim:
                raise ValueError(f"it does not start as an IDX file of {ndim}-dimensional bytes")
            if (size := math.prod(shape)) > MAX_BYTES:
                raise ValueError(f"its header declares {shape}, which is over the limit of {MAX_BYTES} bytes")
            content = bytearray()  # It grows with what is there, not with what a damaged header claims.
            while len(content) <= size and (chunk := file.read(1 << 20)):
                content += chunk
            if len(content) != size:
                raise ValueError(f"its length does not match its header, which declares {shape}")
            return np.frombuffer(content, np.uint8).reshape(shape)
    except (ValueError, EOFError, struct.error, zlib.error, gzip.BadGzipFile) as error:
        raise DamagedFile(path, error) from error
