"""A confined script, which decodes a file with FFmpeg. `compressed.py` judges what it finds."""

import base64
import gc
import io
import os
from collections import defaultdict
from dataclasses import asdict, dataclass
from typing import Any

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
class Reading:
    fault: str = ""
    demuxer: str = ""
    lossy: bool = False
    rate: int = 0
    channels: int = 0
    samples: int = 0
    end: float = 0
    """When the last sample ends, in seconds."""
    stated: float = 0
    """The length that FFmpeg finds in the file, or guesses. 0 if there is none."""
    audio: str = ""
    """Mono float32, in base64."""


def answer(data: str, demuxers: str, most_seconds: float, most_rate: int) -> dict[str, Any]:
    """`data` is in base64. Decoding stops at the first frame past a limit."""
    reading, options = Reading(), _CONFINEMENT | {"format_whitelist": demuxers}
    try:
        file = io.BytesIO(base64.b64decode(data))
        with av.open(file, "r", container_options=options, metadata_errors="ignore") as container:
            reading.demuxer = container.format.name.split(",")[0]
            reading.fault = _read(container, reading, most_seconds, most_rate)
    except MemoryError:
        raise
    except (av.FFmpegError, OSError, ValueError, OverflowError, IndexError):
        reading.fault = "damaged" if reading.demuxer else "unopened"
    gc.collect()  # A converter has a thread for each core until then, and their stacks count against the cap.
    return asdict(reading)


def _read(container: Any, reading: Reading, most_seconds: float, most_rate: int) -> str:
    """Gives the fault, if there is one."""
    if not container.streams.audio:
        return "no audio" if container.streams else "damaged"
    stream = container.streams.audio[0]
    if stream.codec_context is None:
        return "no codec"
    reading.lossy = not stream.codec_context.codec.lossless
    mono, bad = bytearray(), 0
    converters: dict[tuple[str, str], Any] = defaultdict(lambda: av.AudioResampler("flt"))
    for packet in container.demux(stream):
        try:
            frames = packet.decode()
        except av.FFmpegError:
            if (bad := bad + 1) > _MAX_BAD_PACKETS:
                raise
            continue
        for frame in frames:
            if reading.rate and frame.sample_rate != reading.rate:
                return "two rates"
            reading.rate, reading.channels = frame.sample_rate, frame.layout.nb_channels
            reading.samples += frame.samples
            if not 0 < reading.rate <= most_rate or reading.samples > most_seconds * reading.rate:
                return ""
            # A recorder may leave gaps in time. An mp3 has none, and its times include the codec's delay.
            start = (frame.time or 0) if reading.demuxer != "mp3" else 0
            reading.end = max(reading.samples / reading.rate, start + frame.samples / reading.rate)
            for floats in converters[frame.format.name, frame.layout.name].resample(frame):
                mono += floats.to_ndarray().reshape(-1, reading.channels).mean(1, np.float32).tobytes()
    reading.stated = _stated_seconds(container, reading.demuxer)
    reading.audio = base64.b64encode(mono).decode()
    return "" if reading.samples else "damaged"


def _stated_seconds(container: Any, demuxer: str) -> float:
    stream = container.streams.audio[0]
    if demuxer == "matroska":
        alone = len(container.streams) == 1 and not stream.duration
        return (container.duration or 0) / av.time_base if alone else 0
    return float((stream.duration or 0) * stream.time_base)
