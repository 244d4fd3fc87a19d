"""A confined script, which decodes a file with FFmpeg. `decoding.py` judges what it finds."""

import base64
import gc
import io
import os
from collections import defaultdict
from collections.abc import Generator, Iterator
from dataclasses import asdict, dataclass, replace
from typing import Any, BinaryIO

os.environ["OPENBLAS_NUM_THREADS"] = "1"  # NumPy would reserve memory for each core, under the cap.

import av
import numpy as np

_MAX_BAD_PACKETS = 3
"""Tags between joined files reach the decoder as bad packets."""
_CONFINEMENT = {
    "protocol_whitelist": "none",
    # The decoders that may run while the file is probed. No picture or video is decoded.
    "codec_whitelist": "mp3float,aac,flac,alac,vorbis,opus,libopus",
}


@dataclass
class Decoded:
    fault: str = ""
    demuxer: str = ""
    lossy: bool = False
    rate: int = 0
    channels: int = 0
    samples: int = 0
    first_byte: int = 0
    """Where in the file the first packet of audio begins."""
    end: float = 0
    """When the last sample ends, in seconds."""
    stated: float = 0
    """The length that FFmpeg finds in the file, or guesses. 0 if there is none."""
    audio: str = ""
    """This block's mono float32, in base64."""
    more: bool = False


class _Span(io.RawIOBase):
    """A run of a file's bytes, some of which read as 0."""

    def __init__(self, file: BinaryIO, start: int, size: int, zeroed: list[int]) -> None:
        self._file, self._start, self._size, self._zeroed, self._at = file, start, size, zeroed, 0

    def readable(self) -> bool:
        return True

    seekable = readable

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._at = max((0, self._at, self._size)[whence] + offset, 0)
        return self._at

    def read(self, size: int = -1) -> bytes:
        at = min(self._at, self._size)
        self._file.seek(self._start + at)
        data = bytearray(self._file.read(min(size, self._size - at)))
        for place in self._zeroed:
            if 0 <= place - at < len(data):
                data[place - at] = 0
        self._at += len(data)
        return bytes(data)


_open: list[Iterator[Decoded]] = []


def answer(job: dict[str, Any] | None) -> dict[str, Any]:
    """The first block of a job's file or, with no job, the next block of the last one's."""
    if job:
        _open[:] = [_blocks(**job)]
    decoded = next(_open[0])
    if not decoded.more:
        _open.clear()
    gc.collect()  # A converter has a thread for each core until then, and their stacks count against the cap.
    return asdict(decoded)


def _blocks(
    path: str | None,
    data: str,
    span: tuple[int, int, list[int]],
    demuxers: str,
    limits: tuple[float, int, int],
) -> Iterator[Decoded]:
    """`data` is in base64, and stands for a `path` that is None."""
    decoded, options = Decoded(), _CONFINEMENT | {"format_whitelist": demuxers}
    try:
        with (
            open(path, "rb") if path else io.BytesIO(base64.b64decode(data)) as file,
            av.open(
                _Span(file, *span), "r", container_options=options, metadata_errors="ignore"
            ) as container,
        ):
            decoded.demuxer = container.format.name.split(",")[0]
            decoded.fault = yield from _read(container, decoded, *limits)
    except MemoryError:
        raise
    except (av.FFmpegError, OSError, ValueError, OverflowError, IndexError):
        decoded.fault = "damaged" if decoded.demuxer else "unopened"
    yield decoded


def _read(
    container: Any, decoded: Decoded, block_seconds: float, most_rate: int, most_channels: int
) -> Generator[Decoded, None, str]:
    """Yields all blocks but the last, and gives the fault, if any. It stops at a frame past a limit."""
    if not container.streams.audio:
        return "no audio" if container.streams else "damaged"
    stream = container.streams.audio[0]
    if stream.codec_context is None:
        return "no codec"
    decoded.lossy = not stream.codec_context.codec.lossless
    mono, bad = bytearray(), 0
    converters: dict[tuple[str, str], Any] = defaultdict(lambda: av.AudioResampler("flt"))
    for packet in container.demux(stream):
        decoded.first_byte = decoded.first_byte or packet.pos or 0
        try:
            frames = packet.decode()
        except av.FFmpegError:
            if (bad := bad + 1) > _MAX_BAD_PACKETS:
                raise
            continue
        for frame in frames:
            if decoded.rate and frame.sample_rate != decoded.rate:
                return "two rates"
            decoded.rate, decoded.channels = frame.sample_rate, frame.layout.nb_channels
            decoded.samples += frame.samples
            if decoded.rate > most_rate or decoded.channels > most_channels:
                return ""
            # A recorder may leave gaps in time. An mp3 has none, and its times include the codec's delay.
            start = (frame.time or 0) if decoded.demuxer != "mp3" else 0
            decoded.end = max(decoded.samples / decoded.rate, start + frame.samples / decoded.rate)
            for floats in converters[frame.format.name, frame.layout.name].resample(frame):
                mono += floats.to_ndarray().reshape(-1, decoded.channels).mean(1, np.float32).tobytes()
            if len(mono) > 4 * block_seconds * decoded.rate:
                yield replace(decoded, audio=base64.b64encode(mono).decode(), more=True)
                mono.clear()
    decoded.stated = _stated_seconds(container, decoded.demuxer)
    decoded.audio = base64.b64encode(mono).decode()
    return "" if decoded.samples else "no samples"


def _stated_seconds(container: Any, demuxer: str) -> float:
    stream = container.streams.audio[0]
    if demuxer == "matroska":
        alone = len(container.streams) == 1 and not stream.duration
        return (container.duration or 0) / av.time_base if alone else 0
    return float((stream.duration or 0) * stream.time_base)
