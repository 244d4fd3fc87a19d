"""Takes off what taggers put around a file of any format. FFmpeg mistakes some of it for audio."""

import struct

from omnihal.runtime.errors import InvalidRequest

_MOST_LEADING = 8
_ID3V1_BYTES, _APE_FOOTER_BYTES = 128, 32


def without_tags(data: bytes) -> bytes:
    """ID3v2 comes before the audio, and APE and then ID3v1 after it."""
    start, end = 0, len(data)
    for _ in range(_MOST_LEADING):
        if not data.startswith(b"ID3", start):
            break
        header = data[start : start + 10].ljust(10, b"\0")
        size = sum(byte << 7 * place for place, byte in enumerate(reversed(header[6:])))
        start += size + (20 if header[5] & 0x10 else 10)  # With a footer, or without.
    if data[-_ID3V1_BYTES:].startswith(b"TAG"):
        end -= _ID3V1_BYTES
    if end >= _APE_FOOTER_BYTES and data.startswith(b"APETAGEX", end - _APE_FOOTER_BYTES):
        size, _, flags = struct.unpack_from("<III", data, end - 20)
        end -= size + _APE_FOOTER_BYTES * (flags >> 31)  # The size leaves out a header.
    if start >= end:
        raise InvalidRequest("the reference audio is truncated: it has only tags; export it again")
    return data[start:end]
