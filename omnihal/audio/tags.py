"""Cuts off the tags that taggers put around a file of any format, without reading them.

FFmpeg does not find a wav, m4a or ogg behind an ID3 tag, nor a flac behind one of over 1 MiB. And it decodes
the cover in an mp3's APE tag as if it were audio.
"""

import os
import struct
from dataclasses import dataclass, replace
from typing import BinaryIO

_MOST_LEADING = 8
_ID3V1_BYTES, _APE_FOOTER_BYTES = 128, 32


@dataclass(frozen=True)
class Span:
    """A run of a file's bytes."""

    file: BinaryIO
    start: int
    size: int

    @staticmethod
    def of(file: BinaryIO) -> "Span":
        return Span(file, 0, file.seek(0, os.SEEK_END))

    def read(self, at: int, count: int) -> bytes:
        at = max(at, 0)
        self.file.seek(self.start + at)
        return self.file.read(max(min(count, self.size - at), 0))


def without_tags(whole: Span) -> Span:
    """ID3v2 comes before the audio, and APE and then ID3v1 after it. The result may be empty."""
    start, end = 0, whole.size
    for _ in range(_MOST_LEADING):
        if not (header := whole.read(start, 10).ljust(10, b"\0")).startswith(b"ID3"):
            break
        size = sum(byte << 7 * place for place, byte in enumerate(reversed(header[6:])))
        start += size + (20 if header[5] & 0x10 else 10)  # With a footer, or without.
    if whole.read(end - _ID3V1_BYTES, 3) == b"TAG":
        end -= _ID3V1_BYTES
    footer = whole.read(end - _APE_FOOTER_BYTES, _APE_FOOTER_BYTES)
    if end >= _APE_FOOTER_BYTES and footer.startswith(b"APETAGEX"):
        size, _, flags = struct.unpack_from("<III", footer, 12)
        end -= size + _APE_FOOTER_BYTES * (flags >> 31)  # The size leaves out a header.
    return replace(whole, start=start, size=max(end - start, 0))
