"""Encodes audio, whole or as it comes.

wav, pcm, flac and opus decode to the samples' exact duration. So does a whole mp3, but for up to 46 more
samples when its last packet is almost empty. A streamed mp3 and any aac have nowhere to state their codec's
delay and padding, and decode up to 2,304 samples longer.
"""

import weakref
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from fractions import Fraction
from types import SimpleNamespace
from typing import Any, BinaryIO, Protocol, cast

import numpy as np

from omnihal.audio import wav
from omnihal.audio.libraries import library
from omnihal.audio.samples import Audio, check_rate, to_pcm16
from omnihal.runtime import checks

_BLOCK = 1 << 16
_PACKET_SECONDS = 0.02


@dataclass(frozen=True)
class Codec:
    """FFmpeg's names and options."""

    muxer: str
    encoder: str
    sample_format: str
    bits_per_sample: int = 0
    """Sets the bit rate. 0 is lossless."""
    options: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Format:
    name: str
    media_type: str
    codec: Codec | None = None


FORMATS: Mapping[str, Format] = {
    format.name: format
    for format in (
        Format("wav", "audio/wav"),
        Format("pcm", "audio/pcm"),
        Format("flac", "audio/flac", Codec("flac", "flac", "s16", 0, {"metadata_header_padding": "0"})),
        Format("mp3", "audio/mpeg", Codec("mp3", "libmp3lame", "s16p", 4, {"id3v2_version": "0"})),
        # Without bitexact, the stream's serial number is random.
        Format("opus", "audio/ogg", Codec("ogg", "libopus", "s16", 2, {"fflags": "+bitexact"})),
        Format("aac", "audio/aac", Codec("adts", "aac", "fltp", 3)),
    )
}
M4A = Format("m4a", "audio/mp4", Codec("ipod", "aac", "fltp", 3))
"""For files only, since its index comes last."""


class Encoder(Protocol):
    def add(self, audio: Audio) -> None: ...

    def finish(self) -> None:
        """Leaves the file open."""


def open_encoder(file: BinaryIO, format: Format, sample_rate: int, streamed: bool = False) -> Encoder:
    """Unless `streamed`, the file is read and sought too, to put the length in its header."""
    sample_rate = check_rate(sample_rate)
    if format.codec:
        return _Compressed(library("av", f"writing {format.name}"), file, format.codec, sample_rate, streamed)
    return _Plain(file, format.name == "wav", sample_rate, streamed)


class StreamEncoder:
    """The bytes of all calls join into one file. A call may return none, while the codec fills a packet."""

    def __init__(self, format: str, sample_rate: int) -> None:
        self._pieces: list[bytes] = []
        # FFmpeg calls `write`, and would swallow a KeyboardInterrupt raised in a Python function there.
        sink = cast(BinaryIO, SimpleNamespace(write=self._pieces.append))
        named = FORMATS[checks.choice("audio format", format, FORMATS)]
        self._encoder = open_encoder(sink, named, sample_rate, streamed=True)

    def add(self, audio: Audio) -> bytes:
        self._encoder.add(audio)
        return self._take()

    def finish(self) -> bytes:
        self._encoder.finish()
        return self._take()

    def _take(self) -> bytes:
        data = b"".join(self._pieces)
        self._pieces.clear()
        return data


class _Plain:
    def __init__(self, file: BinaryIO, has_header: bool, sample_rate: int, streamed: bool) -> None:
        self._file, self._sample_rate, self._has_sizes = file, sample_rate, has_header and not streamed
        if has_header:
            file.write(wav.header(sample_rate, None))

    def add(self, audio: Audio) -> None:
        self._file.write(to_pcm16(audio).tobytes())

    def finish(self) -> None:
        if self._has_sizes:
            wav.write_sizes(self._file, self._sample_rate)


class _Compressed:
    def __init__(self, av: Any, file: BinaryIO, codec: Codec, sample_rate: int, streamed: bool) -> None:
        self._av, self._codec, self._sample_rate, self._samples = av, codec, sample_rate, 0
        # PyAV resamples to a rate that the codec has.
        rates = av.Codec(codec.encoder, "w").audio_rates or [sample_rate]
        rate = min((rate for rate in rates if rate >= sample_rate), default=max(rates))
        options, encoder_options = dict(codec.options), {}
        if streamed:
            options["flush_packets"] = "1"
            if codec.muxer == "ogg":
                options["page_duration"] = str(round(_PACKET_SECONDS * 1e6))
            if not codec.bits_per_sample:
                encoder_options["frame_size"] = str(round(_PACKET_SECONDS * rate))
        self._container = av.open(file, "w", format=codec.muxer, container_options=options)
        # The container and its stream hold each other, so an abandoned one would wait for the collector.
        weakref.finalize(self, _abandon, self._container).atexit = False
        self._stream = self._container.add_stream(codec.encoder, rate, options=encoder_options)
        context = self._stream.codec_context
        context.layout, context.format = "mono", codec.sample_format
        context.bit_rate = codec.bits_per_sample * rate
        self._container.start_encoding()

    def add(self, audio: Audio) -> None:
        for start in range(0, len(audio), _BLOCK):
            block = to_pcm16(audio[start : start + _BLOCK])
            frame = self._av.AudioFrame.from_ndarray(block[None], format="s16", layout="mono")
            frame.sample_rate, frame.time_base = self._sample_rate, Fraction(1, self._sample_rate)
            frame.pts = self._samples
            self._samples += len(block)
            self._container.mux(self._stream.encode(frame))

    def finish(self) -> None:
        try:
            if not self._samples and self._codec.bits_per_sample:
                # Players refuse these formats when they hold no packet.
                self.add(np.zeros(round(_PACKET_SECONDS * self._sample_rate), np.float32))
            self._container.mux(self._stream.encode(None))
        finally:
            self._container.close()


def _abandon(container: Any) -> None:
    with suppress(Exception):  # Its file may be closed or full.
        container.close()
