"""The quick way through an ordinary JPEG, which leaves out as much as it can of the rows that nobody will read."""

import math
import struct
from collections import deque
from functools import partial

import numpy as np
from numpy.typing import NDArray

from flowdata import recycling

MAGIC = b"\xff\xd8\xff"

_FRAMES = _BASELINE, _EXTENDED, _PROGRESSIVE = 0xC0, 0xC1, 0xC2
_RESTART, _END, _START_OF_SCAN, _RESTART_INTERVAL, _APP1 = 0xD0, 0xD9, 0xDA, 0xDD, 0xE1
# By the components' sampling factors, the height and width of the tiles in which pixels are coded. Grey has none.
_TILES = {
    b"": (8, 8),
    b"\x11\x11\x11": (8, 8),
    b"\x21\x11\x11": (8, 16),
    b"\x12\x11\x11": (16, 8),
    b"\x22\x11\x11": (16, 16),
}
_METADATA = {"exif": b"Exif\0\0", "xmp": b"http://ns.adobe.com/xap/1.0/\0"}
_STOPPED_EARLY = "extraneous bytes before marker 0xd9"
_spare: deque[NDArray[np.uint8]] = deque(maxlen=4)


class Jpeg:
    """Raises ValueError unless the header is that of a plain 8-bit colour or grey JPEG."""

    def __init__(self, data: bytes) -> None:
        self.data, self._all_segments = data, _segments(data)
        self._segments = dict(self._all_segments)
        frames = self._segments.keys() & _FRAMES
        if len(frames) != 1 or _START_OF_SCAN not in self._segments:
            raise ValueError("the header is unusual")
        self._frame = self._segments[frames.pop()]
        bits, height, width, components = struct.unpack_from(">BHHB", data, self._frame + 4)
        if bits != 8 or components not in (1, 3) or not height * width:
            raise ValueError(f"it has {height}x{width} pixels of {components} times {bits} bits")
        self.size: tuple[int, int] = height, width
        sampling = data[self._frame + 11 : self._frame + 19 : 3] if components == 3 else b""
        has_one_scan = _BASELINE in self._segments and components == data[self._segments[_START_OF_SCAN] + 4]
        self._tile = _TILES.get(sampling) if has_one_scan else None

    def metadata(self) -> dict[str, bytes]:
        """Return its EXIF and XMP, named as in a PIL image's `info`. Pillow takes long to read a whole header."""
        found: dict[str, bytes] = {}
        for kind, at in self._all_segments if _APP1 in self._segments else ():
            for name, start in _METADATA.items():
                if kind == _APP1 and self.data.startswith(start, at + 4):
                    body = self.data[at + 4 + len(start) : at + 2 + _number_at(self.data, at + 2)]
                    found[name] = found.get(name, b"") + body if name == "exif" else body
        return found

    def decode(self, rows: range) -> NDArray[np.uint8]:
        """Return (H, W, 3) pixels, of which at least `rows` are set. Damage raises ValueError."""
        import simplejpeg

        pixels = recycling.empty((*self.size, 3), np.uint8, _spare)
        decode = partial(simplejpeg.decode_jpeg, colorspace="RGB", fastdct=False, fastupsample=False)
        if len(rows) == len(pixels) or not self._tile:
            decode(self.data, buffer=pixels)
            return pixels
        # Colour may be stored at half the height, and a row's is then blended with its neighbours'.
        blended = 2 if self._tile[0] > 8 else 0
        top, bottom = max(rows.start - blended, 0), min(rows.stop + blended, len(pixels))
        if _RESTART_INTERVAL in self._segments:
            top, part = self._stretches(top, bottom, *self._tile)
        else:
            top, part = 0, bytearray(self.data)
        # Told that the image is shorter, libjpeg decodes that much and skips to the next marker. It reports its
        # first complaint, so this one proves that those rows are sound and that the file is not cut off.
        struct.pack_into(">H", part, self._frame + 5, bottom - top)
        try:
            decode(part, buffer=pixels[top:])
        except ValueError as complaint:
            if _STOPPED_EARLY not in str(complaint):
                raise
        return pixels

    def _stretches(self, top: int, bottom: int, tall: int, wide: int) -> tuple[int, bytearray]:
        """Return a file of the stretches between restart markers that hold these rows, and the row where it starts."""
        (height, width), scan = self.size, self._segments[_START_OF_SCAN]
        across, start = math.ceil(width / wide), scan + 2 + _number_at(self.data, scan + 2)
        tiles = across * math.ceil(height / tall)
        interval = _number_at(self.data, self._segments[_RESTART_INTERVAL] + 4) or tiles
        data = np.frombuffer(self.data, np.uint8)
        ends = start + np.flatnonzero(data[start:-1] == 0xFF)
        count = math.ceil(tiles / interval)
        ends = ends[data[ends + 1] != 0][:count]
        codes = _RESTART + np.arange(count - 1) % 8
        if not np.array_equal(data[ends + 1], np.append(codes, _END)):
            raise ValueError("the restart markers are out of order")
        aligned = math.lcm(interval, across)  # The first stretch must start at the left edge.
        first = top // tall * across // aligned * aligned // interval
        last = math.ceil(math.ceil(bottom / tall) * across / interval) - 1
        skipped = ends[first - 1] + 2 - start if first else 0
        part = bytearray().join([data[:start].data, data[start + skipped : ends[last] + 2].data])
        np.frombuffer(part, np.uint8)[ends[first : last + 1] + 1 - skipped] = np.append(codes[: last - first], _END)
        return first * interval // across * tall, part


def _number_at(data: bytes, at: int) -> int:
    return int.from_bytes(data[at : at + 2])


def _segments(data: bytes) -> list[tuple[int, int]]:
    """Return the kind and the start of each segment, up to the first scan or to anything unusual."""
    found, kind = [], 0
    at, last = 2, len(data) - 10  # So that the fields of any segment found are there to read.
    while at < last and kind != _START_OF_SCAN and data[at] == 0xFF != (kind := data[at + 1]):
        found.append((kind, at))
        at += 2 + (data[at + 2] << 8 | data[at + 3])
    return found
