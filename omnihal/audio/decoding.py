"""Decodes a reference clip from memory, within limits that bound the work for any input."""

import io
import re
from dataclasses import dataclass
from typing import Any

import numpy as np

from omnihal.audio import wav
from omnihal.audio.libraries import library
from omnihal.audio.samples import MAX_RATE, MIN_RATE, Audio, mix_down
from omnihal.runtime.errors import InvalidRequest

MAX_SECONDS = 60
MAX_CHANNELS = 16
_CODEC_PADDING = 0.3
"""Seconds that a lossy codec may add, at the lowest rates."""
_MAX_PACKETS = 100_000
_MAX_BAD_PACKETS = 3
"""Tags after the audio, or between joined files, reach the decoder as bad packets."""
_MEDIA_TYPES = {
    "wav": "audio/wav",
    "mp3": "audio/mpeg",
    "flac": "audio/flac",
    "ogg": "audio/ogg",
    "mov": "audio/mp4",
    "aac": "audio/aac",
    "matroska": "audio/webm",
    "aiff": "audio/aiff",
}
"""By demuxer. None of these opens another file or address, as a playlist's does."""
_OPTIONS = {
    "format_whitelist": ",".join(_MEDIA_TYPES),
    "protocol_whitelist": "none",
    # The decoders that may run while the file is probed. No picture or video is decoded.
    "codec_whitelist": "mp3float,aac,flac,alac,vorbis,opus,libopus",
}
_SIGNATURE = re.compile(rb"fLaC|OggS|ID3|\x1a\x45\xdf\xa3|....ftyp|FORM....AIF", re.DOTALL)
_FORMATS = "wav, mp3, flac, ogg, m4a, aac, webm or aiff"
_DAMAGED = "the reference audio is truncated or damaged; export it again"


@dataclass(frozen=True, eq=False)
class Decoded:
    audio: Audio
    sample_rate: int
    media_type: str
    lossy: bool = False

    @property
    def seconds(self) -> float:
        return len(self.audio) / self.sample_rate


def check_size(samples: int, channels: int, sample_rate: int, lossy: bool = False) -> None:
    if not MIN_RATE <= sample_rate <= MAX_RATE:
        raise InvalidRequest(
            f"the reference audio's sample rate is {sample_rate} Hz; it must be from {MIN_RATE} to {MAX_RATE}"
        )
    if channels > MAX_CHANNELS:
        raise InvalidRequest(f"the reference audio has {channels} channels; the most is {MAX_CHANNELS}")
    if samples > (MAX_SECONDS + _CODEC_PADDING * lossy) * sample_rate:
        raise InvalidRequest(f"the reference audio is too long; cut it to {MAX_SECONDS} s or less")


def decode(data: bytes) -> Decoded:
    if plain := wav.read(data):
        frames, rate = plain
        check_size(len(frames), frames.shape[1], rate)
        return Decoded(mix_down(frames), rate, _MEDIA_TYPES["wav"])
    av = library("av", "reference audio other than a plain wav")
    if data.startswith(b"fLaC") and data[-128:].startswith(b"TAG"):
        data = data[:-128]  # FFmpeg 7 drops the frame before an ID3v1 tag.
    try:
        container = av.open(io.BytesIO(data), "r", container_options=_OPTIONS, metadata_errors="ignore")
    except (av.FFmpegError, OSError, ValueError, OverflowError) as error:
        if _SIGNATURE.match(data):
            raise InvalidRequest(_DAMAGED) from error
        raise InvalidRequest(f"the reference is not audio in a known format; use {_FORMATS}") from error
    with container:
        try:
            return _decode(av, container, data)
        except InvalidRequest:
            raise
        except (av.FFmpegError, OSError, ValueError, OverflowError, IndexError) as error:
            raise InvalidRequest(_DAMAGED) from error


def _decode(av: Any, container: Any, data: bytes) -> Decoded:
    demuxer = container.format.name.split(",")[0]
    if not container.streams.audio:
        if not container.streams:
            raise InvalidRequest(_DAMAGED)
        raise InvalidRequest("the reference has no audio stream; use a file with sound")
    stream = container.streams.audio[0]
    if stream.codec_context is None:
        raise InvalidRequest("the reference audio's codec is not supported; convert it to wav")
    lossy = not stream.codec_context.codec.lossless
    pieces: list[Audio] = []
    samples = rate = bad = 0
    end = 0.0
    for count, packet in enumerate(container.demux(stream)):
        if count > _MAX_PACKETS:
            raise InvalidRequest(f"the reference audio has over {_MAX_PACKETS} packets; convert it to wav")
        try:
            frames = packet.decode()
        except av.FFmpegError:
            if (bad := bad + 1) > _MAX_BAD_PACKETS:
                raise
            continue
        for frame in frames:
            if rate and frame.sample_rate != rate:
                raise InvalidRequest("the reference audio changes its sample rate midway; convert it to wav")
            rate, channels, samples = frame.sample_rate, frame.layout.nb_channels, samples + frame.samples
            check_size(samples, channels, rate, lossy)
            pieces.append(_mono(av, frame, channels))
            # A recorder may leave gaps in time. An mp3 has none, and its times include the codec's delay.
            start = (frame.time or 0) if demuxer != "mp3" else 0
            end = max(samples / rate, start + frame.samples / rate)
    if not samples or (demuxer == "ogg" and not _ends_with_a_page(data)):
        raise InvalidRequest(_DAMAGED)
    stated = _stated_seconds(av, container, demuxer, data)
    if end < stated - (max(0.1, 2304 / rate) if lossy else 0.002):
        raise InvalidRequest(
            f"the reference audio is truncated: it has {end:.2f} of {stated:.2f} s; export it again"
        )
    return Decoded(np.concatenate(pieces), rate, _MEDIA_TYPES[demuxer], lossy)


def _mono(av: Any, frame: Any, channels: int) -> Audio:
    if frame.format.is_planar and channels >= 8:
        # PyAV counts a frame's planes up to a null pointer, and there is none after the eighth.
        (frame,) = av.AudioResampler(frame.format.packed).resample(frame)
    array = frame.to_ndarray()
    return mix_down(array.T if frame.format.is_planar else array.reshape(-1, channels))


def _stated_seconds(av: Any, container: Any, demuxer: str, data: bytes) -> float:
    """0 if the file does not say. FFmpeg then guesses from the bit rate, which proves nothing."""
    if demuxer in ("aac", "wav") or (demuxer == "mp3" and not _counts_its_frames(data)):
        return 0
    stream = container.streams.audio[0]
    if demuxer == "matroska":
        alone = len(container.streams) == 1 and not stream.duration
        return (container.duration or 0) / av.time_base if alone else 0
    return float((stream.duration or 0) * stream.time_base)


def _counts_its_frames(mp3: bytes) -> bool:
    start = 0
    if mp3.startswith(b"ID3"):
        start = 10 + sum(byte << 7 * place for place, byte in enumerate(reversed(mp3[6:10])))
    return any(mark in mp3[start : start + 48] for mark in (b"Xing", b"Info", b"VBRI"))


def _ends_with_a_page(ogg: bytes) -> bool:
    """Ogg states no length, and recorders often leave out the mark of the last page."""
    page = ogg[ogg.rfind(b"OggS\0") :]
    return len(page) >= 27 and len(page) >= 27 + page[26] + sum(page[27 : 27 + page[26]])
