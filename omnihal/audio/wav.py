"""Writes the wav container. The `wave` module has no open-ended sizes, no float samples and no RF64."""

import os
import struct
from typing import BinaryIO

import numpy as np
from numpy.typing import DTypeLike

HEADER_BYTES = 44
OPEN_ENDED = 0xFFFFFFFF
MAX_DATA_BYTES = OPEN_ENDED - HEADER_BYTES
_INTEGER, _FLOAT = 1, 3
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
