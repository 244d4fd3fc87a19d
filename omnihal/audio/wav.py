"""The wav container. The `wave` module has no open-ended sizes, no float samples and no RF64."""

import os
import struct
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import DTypeLike, NDArray

from omnihal.runtime.errors import InvalidRequest

HEADER_BYTES = 44
OPEN_ENDED = 0xFFFFFFFF
MAX_DATA_BYTES = OPEN_ENDED - HEADER_BYTES
_INTEGER, _FLOAT, _EXTENSIBLE = 1, 3, 0xFFFE
_DTYPES = {
    (_INTEGER, 1): "u1",
    (_INTEGER, 2): "<i2",
    (_INTEGER, 3): "<i4",
    (_INTEGER, 4): "<i4",
    (_FLOAT, 4): "<f4",
    (_FLOAT, 8): "<f8",
}
_PLACEHOLDER = 0x7FFF0000
"""A program that writes to a pipe states a size of 0, or one above this."""
_MAX_CHUNKS = 1000
_BLOCK_BYTES = 1 << 24


def header(sample_rate: int, size: int | None, channels: int = 1, dtype: DTypeLike = "<i2") -> bytes:
    """`size` is that of the samples in bytes, or None for a stream."""
    width, tag = np.dtype(dtype).itemsize, _FLOAT if np.dtype(dtype).kind == "f" else _INTEGER
    whole, data = (OPEN_ENDED, OPEN_ENDED) if size is None else (size + HEADER_BYTES - 8, size)
    block = width * channels
    layout = struct.pack("<IHHIIHH", 16, tag, channels, sample_rate, sample_rate * block, block, 8 * width)
    return b"RIFF" + struct.pack("<I", whole) + b"WAVEfmt " + layout + b"data" + struct.pack("<I", data)


def write_sizes(file: BinaryIO, sample_rate: int) -> None:
    """Completes 16-bit mono that was begun as a stream. Past 4 GiB the file becomes RF64."""
    end = file.seek(0, os.SEEK_END)
    size = end - HEADER_BYTES
    if size <= MAX_DATA_BYTES:
        start = header(sample_rate, size)
    else:
        # The samples move to make room, since many readers expect an ordinary header to have 44 bytes.
        room = 36
        sizes = struct.pack("<4sIQQQI", b"ds64", room - 8, end + room - 8, size, size // 2, 0)
        plain = header(sample_rate, None)
        start = b"RF64" + plain[4:12] + sizes + plain[12:]
        for position in reversed(range(HEADER_BYTES, end, _BLOCK_BYTES)):
            file.seek(position)
            block = file.read(min(_BLOCK_BYTES, end - position))
            file.seek(position + room)
            file.write(block)
    file.seek(0)
    file.write(start)


def read(data: bytes) -> tuple[NDArray[Any], int] | None:
    """The samples as [n, channels], and their rate. None if this is no wav, or a compressed one."""
    if data[:4] != b"RIFF" or data[8:12] != b"WAVE":
        return None
    layout, body = _chunks(memoryview(data))
    tag, channels, rate, _, block, bits = struct.unpack_from("<HHIIHH", layout)
    if tag == _EXTENSIBLE:
        tag = int.from_bytes(layout[24:26], "little")
    width = (bits + 7) // 8
    if (tag, width) not in _DTYPES or not channels or block != width * channels:
        return None
    raw = np.frombuffer(body[: len(body) - len(body) % block], np.uint8)
    if width == 3:
        raw = np.pad(raw.reshape(-1, 3), ((0, 0), (1, 0)))
    return raw.view(_DTYPES[tag, width]).reshape(-1, channels), rate


def _chunks(data: memoryview) -> tuple[memoryview, memoryview]:
    """The contents of `fmt ` and `data`."""
    position, layout = 12, data[:0]
    for _ in range(_MAX_CHUNKS):
        if position + 8 > len(data):
            break
        name, size = struct.unpack_from("<4sI", data, position)
        rest = data[position + 8 :]
        if name == b"fmt ":
            layout = rest[:size]
        elif name == b"data" and len(layout) >= 16:
            if len(rest) < size < _PLACEHOLDER:
                raise InvalidRequest(
                    f"the reference audio is truncated: it has {len(rest)} of {size} bytes; export it again"
                )
            return layout, rest[: size or None]
        position += 8 + size + size % 2
    raise InvalidRequest("the reference audio is a truncated or damaged wav; export it again")
