"""The quick way through an ordinary JPEG, which can stop below the last row that anyone will read."""

import contextlib
from collections import deque
from functools import partial

import numpy as np
from numpy.typing import NDArray

from flowdata import recycling

MAGIC = b"\xff\xd8\xff"

_BASELINE_FRAME, _START_OF_SCAN, _RESTART_INTERVAL, _APP1 = 0xC0, 0xDA, 0xDD, 0xE1
_BLENDED_ROWS = 4  # Colour may be stored at a lower resolution, and a row's is then blended with that below it.
_STOPPED_EARLY = "extraneous bytes before marker 0xd9"
_spare: deque[NDArray[np.uint8]] = deque(maxlen=4)


class Jpeg:
    """Raises ValueError unless the header is that of a sound colour or grey JPEG."""

    def __init__(self, data: bytes) -> None:
        import simplejpeg

        try:
            height, width, colours, _ = simplejpeg.decode_jpeg_header(data)
        except KeyError as error:
            raise ValueError("simplejpeg has no name for this subsampling") from error
        if colours not in ("YCbCr", "Gray"):
            raise ValueError(f"the colours are {colours}")
        self.data, self.size = data, (height, width)
        self._segments = _segments(data)

    @property
    def may_be_turned(self) -> bool:
        """Whether it has EXIF or XMP. Asking Pillow for the orientation costs more than decoding a small image."""
        return _APP1 in self._segments or _START_OF_SCAN not in self._segments

    def decode(self, rows: int) -> NDArray[np.uint8]:
        """Return (H, W, 3) pixels, of which at least the first `rows` are set. Damage raises ValueError."""
        import simplejpeg

        pixels = recycling.empty((*self.size, 3), np.uint8, _spare)
        decode = partial(simplejpeg.decode_jpeg, colorspace="RGB", fastdct=False, fastupsample=False, buffer=pixels)
        if rows + _BLENDED_ROWS < len(pixels) and self._can_stop_early():
            # Told that the image is shorter, libjpeg decodes that much and skips to the next marker. It reports its
            # first complaint, so this one proves that those rows are sound and that the file is not cut off.
            shorter, at = bytearray(self.data), self._segments[_BASELINE_FRAME] + 5
            shorter[at : at + 2] = (rows + _BLENDED_ROWS).to_bytes(2)
            try:
                decode(shorter)
            except ValueError as complaint:
                if _STOPPED_EARLY not in str(complaint):
                    raise
        else:
            decode(self.data)
        return pixels

    def _can_stop_early(self) -> bool:
        """Whether one scan holds all the colour components, with no markers inside it."""
        frame, scan = self._segments.get(_BASELINE_FRAME), self._segments.get(_START_OF_SCAN)
        if frame is None or scan is None or _RESTART_INTERVAL in self._segments:
            return False
        return self.data[frame + 9] == self.data[scan + 4]


def _segments(data: bytes) -> dict[int, int]:
    """Return where each kind of segment starts, up to the first scan or to anything unusual."""
    found, at = dict[int, int](), 2
    with contextlib.suppress(IndexError):
        while _START_OF_SCAN not in found and data[at] == 0xFF != data[at + 1]:
            found[data[at + 1]] = at
            at += 2 + (data[at + 2] << 8 | data[at + 3])
    return found
