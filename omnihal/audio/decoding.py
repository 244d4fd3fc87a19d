"""Decodes a file with FFmpeg, in bounded time and memory.

FFmpeg believes a file's tables and tags, so a few kilobytes can cost it gigabytes or minutes. It therefore
runs in a process of its own.
"""

import base64
import io
import os
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import BinaryIO

import numpy as np

from omnihal.audio.clip import MAX_CHANNELS, REFERENCE, Clip, check_size, most_seconds
from omnihal.audio.libraries import library
from omnihal.audio.samples import MAX_RATE
from omnihal.audio.tags import Span, without_tags
from omnihal.runtime.confined import Confined, Raised, TooCostly
from omnihal.runtime.errors import InvalidRequest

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
_SIGNATURE = re.compile(
    rb"RIFF....WAVE|fLaC|OggS|\xff[\xe0-\xfd]|\x1a\x45\xdf\xa3|....ftyp|FORM....AIF", re.DOTALL
)
_WAV_VALID_BITS = re.compile(rb"fmt \x28\0\0\0\xfe\xff.{16}(..)", re.DOTALL)
"""FFmpeg takes this field for the width of a sample, and so misreads 24 bits that are stored in 32."""
_WAV_OPEN_ENDED = 0x7FFF0000
"""A program that writes a wav to a pipe states a size of 0, or one above this."""
_MP3_SIZE = re.compile(rb"(?:(?:Xing|Info)...[\x03\x07\x0b\x0f]....|VBRI......)(....)", re.DOTALL)
_FORMATS = "wav, mp3, flac, ogg, m4a, aac, webm or aiff"
_FAULTS = {
    "unopened": f"{{}} is not audio in a known format; use {_FORMATS}",
    "damaged": "{} is truncated or damaged; export it again",
    "only tags": "{} is truncated: it has only tags; export it again",
    "no samples": "{} is too short or truncated: it has no samples; use a clip of speech",
    "no audio": "{} has no audio stream; use a file with sound",
    "no codec": "{}'s codec is not supported; convert it to wav",
    "two rates": "{} changes its sample rate midway; convert it to wav",
}
_END_BYTES = 1 << 20
"""How far into each end of a file its header, or its last page, is looked for."""


def decode(data: bytes) -> Clip:
    """A reference clip, which is never longer than one block."""
    (clip,) = decode_blocks(_READER, io.BytesIO(data), REFERENCE, check_size)
    return clip


def new_reader() -> Confined:
    return Confined(Path(__file__).with_name("ffmpeg_reader.py"))


_READER = new_reader()


def decode_blocks(
    reader: Confined, file: BinaryIO, what: str, check: Callable[[int, int, int, bool], None]
) -> Iterator[Clip]:
    """About a minute at a time. `file` is in memory, or has a name by which the reader opens it too.

    The reader keeps its place between blocks, so nobody else may use it meanwhile. `check` gets the samples
    so far, the channels, the rate, and whether the codec is lossy.
    """
    span = Span.of(file)
    if span.read(0, 4) != b"RIFF" and not (span := without_tags(span)).size:  # A wav says where it ends.
        raise _fault("only tags", what)
    head = span.read(0, _END_BYTES)
    valid_bits = _WAV_VALID_BITS.search(head) if head[8:12] == b"WAVE" else None
    job = {
        "path": None if isinstance(file, io.BytesIO) else os.path.realpath(file.name),
        "data": base64.b64encode(file.getvalue()).decode() if isinstance(file, io.BytesIO) else None,
        "span": (span.start, span.size, list(range(*valid_bits.span(1))) if valid_bits else []),
        "demuxers": ",".join(_MEDIA_TYPES),
        "limits": (most_seconds(lossy=True), MAX_RATE, MAX_CHANNELS),
    }
    found = _ask(reader, job, what)
    while True:
        if found.fault:
            raise _fault(
                "damaged" if found.fault == "unopened" and _SIGNATURE.match(head) else found.fault, what
            )
        check(found.samples, found.channels, found.rate, found.lossy)
        if not found.more:
            _check_whole(found, span, what)
        audio = np.frombuffer(base64.b64decode(found.audio), np.float32)
        yield Clip(audio, found.rate, _MEDIA_TYPES[found.demuxer], found.lossy)
        if not found.more:
            return
        found = _ask(reader, None, what)


def _fault(name: str, what: str) -> InvalidRequest:
    is_not_audio = name in ("unopened", "no audio")
    return InvalidRequest(_FAULTS[name].format(what.removesuffix(" audio") if is_not_audio else what))


def _ask(reader: Confined, job: Mapping[str, object] | None, what: str) -> SimpleNamespace:
    """The fields of the script's `Decoded`."""
    library("av", what.removeprefix("the "))
    try:
        return SimpleNamespace(**reader(job))
    except TooCostly as error:
        raise InvalidRequest(f"decoding {what} {error}; export it as a plain wav") from None
    except Raised as error:
        raise InvalidRequest(f"cannot decode {what} ({error}); export it as a plain wav") from None


def _check_whole(found: SimpleNamespace, span: Span, what: str) -> None:
    if _is_cut_short(found.demuxer, span, found.first_byte):
        raise _fault("damaged", what)
    slack = max(0.1, 2304 / found.rate) if found.lossy else 0.002
    if found.end < found.stated - slack and _states_its_length(found.demuxer, span):
        raise InvalidRequest(
            f"{what} is truncated: it has {found.end:.2f} of {found.stated:.2f} s; export it again"
        )


def _states_its_length(demuxer: str, span: Span) -> bool:
    """Otherwise FFmpeg guesses from the bit rate, which proves nothing."""
    if demuxer == "mp3":  # It also guesses where more follows than the header counts, as in joined files.
        size = _MP3_SIZE.search(span.read(0, 64))
        return size is not None and span.size <= int.from_bytes(size[1], "big")
    return demuxer not in ("aac", "wav")


def _is_cut_short(demuxer: str, span: Span, first_byte: int) -> bool:
    """For wav and ogg, where FFmpeg reports whatever is there as the whole length."""
    if demuxer == "wav" and span.read(0, 4) == b"RIFF":
        stated = int.from_bytes(span.read(first_byte - 4, 4), "little")
        return span.size - first_byte < stated < _WAV_OPEN_ENDED
    if demuxer == "ogg":  # It states no length, and recorders often leave out the mark of the last page.
        tail = span.read(span.size - _END_BYTES, _END_BYTES)
        page = tail[tail.rfind(b"OggS\0") :]
        return len(page) < 27 or len(page) < 27 + page[26] + sum(page[27 : 27 + page[26]])
    return False
