"""Keeps from Pillow the parts of a file that show nothing, and that it would spend without bound on.

It inflates a PNG's texts. Up to 12.3 it copies each EXIF tag's value, though a thousand may share bytes.
"""

import io
import re
import struct

from PIL.Image import Image
from PIL.JpegImagePlugin import JpegImageFile

MOST_PARTS = 200_000
"""A PNG's chunks. A decoder may make five reads for each, in any format."""
MOST_HEADER_PARTS = 20_000
MOST_SCANS = 100
"""Of a progressive JPEG, which has about 10. Each is a pass over the whole image, and may take 20 bytes."""

_PNG, _JPEG = b"\x89PNG\r\n\x1a\n", b"\xff\xd8\xff"
_SHOWN_CHUNKS = (b"IHDR", b"PLTE", b"tRNS", b"iCCP", b"eXIf")
_EXIF = b"Exif\0\0"
_TAGS_OF_JPEG = re.compile(rb"(\xff[\xe1\xe2]..)(?:Exif(?=\0\0)|MPF\0)", re.DOTALL)
_HIDDEN = b"skip"
"""Replaces the name of a JPEG's segment of tags, so that Pillow only lists it."""
_SCAN = re.compile(rb"\xff\xda\0(?:\x08\x01|\x0a\x02|\x0c\x03|\x0e\x04)")
_ORIENTATION = 274
_INTEGERS = {1: "B", 3: "H", 4: "I"}
"""By a tag's type."""


class Excess(Exception):
    """What a file has too much of."""


class MeteredFile(io.BytesIO):
    """Pillow's parsers read once or more for each part of a file, and keep what they read."""

    def __init__(self, data: bytes) -> None:
        super().__init__(data)
        self._reads, self._bytes = MOST_HEADER_PARTS, 8 * len(data) + 2**20  # A TIFF's tags are read again.

    def end_header(self) -> None:
        self._reads, self._bytes = 5 * MOST_PARTS, 2**63

    def read(self, size: int | None = -1) -> bytes:
        data = super().read(size)
        self._reads, self._bytes = self._reads - 1, self._bytes - len(data)
        if self._reads < 0 or self._bytes < 0:
            raise Excess("too much metadata, or too many parts")
        return data


def without_metadata(data: bytes) -> bytes:
    if data.startswith(_PNG):
        return _plain_png(data)
    return _plain_jpeg(data) if data.startswith(_JPEG) else data


def _plain_jpeg(data: bytes) -> bytes:
    if any(count == MOST_SCANS for count, _ in enumerate(_SCAN.finditer(data))):
        raise Excess(f"over {MOST_SCANS} progressive scans")
    data, segments = _TAGS_OF_JPEG.subn(rb"\1" + _HIDDEN, data, MOST_HEADER_PARTS)
    if segments == MOST_HEADER_PARTS:
        raise Excess("too much metadata")
    return data


def _plain_png(data: bytes) -> bytes:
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


def unparsed_exif(image: Image) -> bytes | None:
    """Of a JPEG, PNG or WebP that was loaded from `without_metadata`. Never that of a thumbnail inside it."""
    if isinstance(image, JpegImageFile):
        segments = (data for marker, data in image.applist if marker == "APP1")
        return next((data[len(_EXIF) :] for data in segments if data.startswith(_HIDDEN)), None)
    return image.info.get("exif") if image.format in ("PNG", "WEBP") else None


def orientation(exif: bytes) -> int:
    """1 is upright, and stands for none. Raises `struct.error` or `KeyError` where the EXIF is broken."""
    exif = exif.removeprefix(_EXIF).removeprefix(_EXIF)  # Pillow adds one to a PNG's.
    order = {b"II": "<", b"MM": ">"}[exif[:2]]
    (start,) = struct.unpack_from(f"{order}I", exif, 4)
    (count,) = struct.unpack_from(f"{order}H", exif, start)
    for at in range(start + 2, start + 2 + 12 * count, 12):
        tag, kind = struct.unpack_from(f"{order}HH", exif, at)
        if tag == _ORIENTATION:
            return int(struct.unpack_from(order + _INTEGERS[kind], exif, at + 8)[0])
    return 1
