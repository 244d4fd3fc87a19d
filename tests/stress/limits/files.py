"""Small files that claim to be large, others that are costly to read, and a checkpoint to spoil."""

import io
import json
import shutil
import struct
import wave
import zlib
from pathlib import Path

import numpy as np
from PIL import Image

from tests.image_cases import TINY


def png(width: int, height: int, *chunks: bytes, rows: int = 0) -> bytes:
    """In RGB, with only `rows` of its rows. Each of `chunks` is a type and its data."""
    packer = zlib.compressobj(1)
    pixels = b"".join(packer.compress(bytes(1 + 3 * width)) for _ in range(rows)) + packer.flush(
        zlib.Z_SYNC_FLUSH
    )
    chunks = (b"IHDR" + struct.pack(">2I5B", width, height, 8, 2, 0, 0, 0), *chunks, b"IDAT" + pixels)
    framed = (
        struct.pack(">I", len(each) - 4) + each + struct.pack(">I", zlib.crc32(each)) for each in chunks
    )
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


def jpeg(side: int = 64, scans: int = 0, segments: int = 0) -> bytes:
    """Progressive, with that many more scans and empty segments."""
    Image.new("L", (side, side)).save(file := io.BytesIO(), "JPEG", progressive=True)
    data = file.getvalue()
    last_scan = data[data.rindex(b"\xff\xda") : -2]
    return data[:2] + b"\xff\xe5\0\2" * segments + data[2:-2] + last_scan * scans + data[-2:]


def gif(side: int = 1, comment_blocks: int = 0) -> bytes:
    """Its screen is one pixel, and its frame has that side."""
    comment = b"!\xfe" + (b"\xff" + bytes(255)) * comment_blocks + b"\0"
    frame = struct.pack("<c4Hx", b",", 0, 0, side, side)
    return b"GIF89a" + struct.pack("<2H3x", 1, 1) + comment + frame + b"\x02\0;"


def tiff(tags: int, size: int) -> bytes:
    """Nothing but tags, which all have the same `size` bytes."""
    table = b"".join(struct.pack("<2H2I", 1000 + tag, 7, size, 8) for tag in range(tags))
    return (b"II*\0" + struct.pack("<IH", 8, tags) + table).ljust(size + 8, b"\0")


def wav(seconds: float = 1, rate: int = 8000, channels: int = 1) -> bytes:
    with wave.open(file := io.BytesIO(), "wb") as writer:
        writer.setparams((channels, 2, rate, 0, "NONE", ""))
        tone = 8000 * np.sin(np.arange(round(seconds * rate)) / 4)
        writer.writeframes(tone.astype("<i2").repeat(channels).tobytes())
    return file.getvalue()


def silent_flac(minutes: int) -> bytes:
    import av

    with av.open(file := io.BytesIO(), "w", "flac") as container:
        stream = container.add_stream("flac", 48_000, layout="mono")
        for _ in range(minutes):
            frame = av.AudioFrame.from_ndarray(np.zeros((1, 60 * 48_000), np.int16), "s16", "mono")
            frame.sample_rate = 48_000
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    return file.getvalue()


def text_checkpoint(folder: Path) -> Path:
    """For random weights, with a real tokenizer and a chat template."""
    folder.mkdir()
    for name in ("vocab.json", "merges.txt", "tokenizer_config.json"):
        shutil.copy(TINY / name, folder)
    config = json.loads((TINY / "config.json").read_text())["llm_config"]
    (folder / "config.json").write_text(json.dumps(config | {"max_position_embeddings": 32_768}))
    (folder / "chat_template.jinja").write_text(
        "{% for m in messages %}{{ m.content }}<|im_end|>{% endfor %}"
    )
    return folder
