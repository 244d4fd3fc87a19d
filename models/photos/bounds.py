"""Bounds what Pillow spends on a file that is small but costly to read. Pillow has no such limits itself."""

import io
import re

MOST_PARTS = 200_000
"""A PNG's chunks. A decoder may make five reads for each, in any format."""
MOST_HEADER_PARTS = 20_000
MOST_SCANS = 100
"""Of a progressive JPEG, which has about 10. Each is a pass over the whole image, and may take 20 bytes."""
MOST_EXIF_BYTES = 2**16
"""One JPEG segment, which the orientation is near the start of.

Pillow before 13 copies each tag's value, though all may share their bytes, so its cost is the square of this.
"""

_PNG, _JPEG, _EXIF = b"\x89PNG\r\n\x1a\n", b"\xff\xd8\xff", b"Exif\0\0"
_SHOWN_CHUNKS = (b"IHDR", b"PLTE", b"tRNS", b"iCCP", b"eXIf")
_SCAN = re.compile(rb"\xff\xda\0(?:\x08\x01|\x0a\x02|\x0c\x03|\x0e\x04)")


class Excess(Exception):
    """What a file has too much of."""


class BoundedFile(io.BytesIO):
    """Pillow's parsers read once or more for each part of a file, and keep what they read."""

    def __init__(self, data: bytes) -> None:
        self.jpeg_exif = b""
        """The first segment. Pillow is not shown it, since it would refuse a JPEG for one malformed tag."""
        self._in_jpeg_header = data.startswith(_JPEG)
        if self._in_jpeg_header and any(n == MOST_SCANS for n, _ in enumerate(_SCAN.finditer(data))):
            raise Excess(f"over {MOST_SCANS} progressive scans")
        super().__init__(_without_texts(data) if data.startswith(_PNG) else data)
        self._reads, self._bytes = MOST_HEADER_PARTS, 8 * len(data) + 2**20  # A TIFF's tags are read again.

    def end_header(self) -> None:
        self._reads, self._bytes, self._in_jpeg_header = 5 * MOST_PARTS, 2**63, False

    def read(self, size: int | None = -1) -> bytes:
        data = super().read(size)
        self._reads, self._bytes = self._reads - 1, self._bytes - len(data)
        if self._reads < 0 or self._bytes < 0:
            raise Excess("too much metadata, or too many parts")
        if self._in_jpeg_header and data.startswith(_EXIF):
            self.jpeg_exif = self.jpeg_exif or data
            return bytes(len(data))
        return data


def _without_texts(data: bytes) -> bytes:
    """Pillow inflates every text of a PNG, and refuses the file if an editor's history is over 1 MiB."""
    view, at, wanted = memoryview(data), len(_PNG), set(_SHOWN_CHUNKS)
    kept = [view[:at]]
    for _ in range(MOST_PARTS):
        kind, end = data[at + 4 : at + 8], at + 12 + int.from_bytes(view[at : at + 4], "big")
        if kind in wanted or kind in (b"IDAT", b"IEND"):
            kept.append(view[at:end])
            wanted.discard(kind)
        if kind == b"IEND" or end >= len(data):
            return b"".join(kept)
        at = end
    raise Excess(f"over {MOST_PARTS:,} chunks")
