"""Decodes a clip that is not a plain wav, in bounded time and memory.

FFmpeg believes a file's tables and tags, so a few kilobytes can cost it gigabytes or minutes. It therefore
runs in a process of its own.
"""

import base64
import re
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from omnihal.audio.clip import Clip, check_size, most_seconds
from omnihal.audio.libraries import library
from omnihal.audio.samples import MAX_RATE
from omnihal.runtime.confined import Confined, Raised, TooCostly
from omnihal.runtime.errors import InvalidRequest

_READER = Confined(Path(__file__).with_name("ffmpeg_reader.py"))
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
_SIGNATURE = re.compile(rb"fLaC|OggS|\xff[\xe0-\xfd]|\x1a\x45\xdf\xa3|....ftyp|FORM....AIF", re.DOTALL)
_MP3_SIZE = re.compile(rb"(?:(?:Xing|Info)...[\x03\x07\x0b\x0f]....|VBRI......)(....)", re.DOTALL)
_FORMATS = "wav, mp3, flac, ogg, m4a, aac, webm or aiff"
_FAULTS = {
    "unopened": f"the reference is not audio in a known format; use {_FORMATS}",
    "damaged": "the reference audio is truncated or damaged; export it again",
    "no audio": "the reference has no audio stream; use a file with sound",
    "no codec": "the reference audio's codec is not supported; convert it to wav",
    "two rates": "the reference audio changes its sample rate midway; convert it to wav",
}


def read(data: bytes) -> Clip:
    found = _ask(data)
    if found.fault:
        known = found.fault == "unopened" and _SIGNATURE.match(data)
        raise InvalidRequest(_FAULTS["damaged" if known else found.fault])
    check_size(found.samples, found.channels, found.rate, found.lossy)
    if found.demuxer == "ogg" and not _ends_with_a_page(data):
        raise InvalidRequest(_FAULTS["damaged"])
    slack = max(0.1, 2304 / found.rate) if found.lossy else 0.002
    if found.end < found.stated - slack and _states_its_length(found.demuxer, data):
        raise InvalidRequest(
            f"the reference audio is truncated: it has {found.end:.2f} of {found.stated:.2f} s; "
            "export it again"
        )
    audio = np.frombuffer(base64.b64decode(found.audio), np.float32)
    return Clip(audio, found.rate, _MEDIA_TYPES[found.demuxer], found.lossy)


def _ask(data: bytes) -> SimpleNamespace:
    """The fields of the script's `Reading`."""
    library("av", "reference audio other than a plain wav")
    try:
        file = base64.b64encode(data).decode()
        return SimpleNamespace(**_READER(file, ",".join(_MEDIA_TYPES), most_seconds(lossy=True), MAX_RATE))
    except TooCostly as error:
        raise InvalidRequest(f"decoding the reference audio {error}; convert it to wav") from None
    except Raised as error:
        raise InvalidRequest(f"cannot decode the reference audio ({error}); convert it to wav") from None


def _states_its_length(demuxer: str, data: bytes) -> bool:
    """Otherwise FFmpeg guesses from the bit rate, which proves nothing."""
    if demuxer == "mp3":  # It also guesses where more follows than the header counts, as in joined files.
        size = _MP3_SIZE.search(data[:64])
        return size is not None and len(data) <= int.from_bytes(size[1], "big")
    return demuxer not in ("aac", "wav")


def _ends_with_a_page(ogg: bytes) -> bool:
    """Ogg states no length, and recorders often leave out the mark of the last page."""
    page = ogg[ogg.rfind(b"OggS\0") :]
    return len(page) >= 27 and len(page) >= 27 + page[26] + sum(page[27 : 27 + page[26]])
