"""A clip of the voice to clone, in whatever form the user has it."""

import hashlib
import os
from dataclasses import dataclass, field

import numpy as np

from omnihal.audio import wav
from omnihal.audio.arrays import frames_and_rate, in_a_wav_type
from omnihal.audio.clip import MAX_BYTES, MAX_SECONDS, REFERENCE, Clip, check_bytes, check_size
from omnihal.audio.decoding import decode
from omnihal.audio.resampling import Resampler
from omnihal.audio.samples import Audio, check_levels
from omnihal.runtime.errors import InvalidRequest
from omnihal.runtime.user_file import read_user_file

MIN_SECONDS = 0.3
BARE_ARRAY_RATE = 24_000
_CODEC_DELAY = 0.03
"""Seconds that a lossy file may lose, if its encoder and its container disagree about the delay."""
_SILENCE = 1e-4
"""-80 dB: above the dither of 16-bit audio, and far below quiet speech."""
_KINDS = "a path, the bytes of a file, or (array, sample_rate)"


@dataclass(frozen=True)
class Reference:
    data: bytes = field(repr=False, compare=False)
    """The file as it was given. An array becomes a wav that holds the same numbers."""
    digest: str

    @classmethod
    def of(cls, source: object) -> "Reference":
        """Reads and hashes, and does not decode. A string is a path."""
        if isinstance(source, str | os.PathLike):
            data = read_user_file(source, REFERENCE, _KINDS, MAX_BYTES)
        elif isinstance(source, bytes | bytearray | memoryview):
            data = bytes(source)
        else:
            data = _as_wav(source)
        check_bytes(len(data))
        return cls(data, hashlib.sha256(data).hexdigest())

    def decoded(self) -> Clip:
        """Mono at the clip's own rate. Refuses a clip that no voice can be cloned from."""
        clip = decode(self.data)
        if clip.seconds + max(_CODEC_DELAY * clip.lossy, 1 / clip.sample_rate) <= MIN_SECONDS:
            raise InvalidRequest(
                f"the reference audio is too short: {clip.seconds:.4g} s; it needs at least {MIN_SECONDS} s"
            )
        check_levels(clip.audio, REFERENCE)
        if np.ptp(clip.audio) < 2 * _SILENCE:
            raise InvalidRequest(
                "the reference audio is silent, or its channels cancel; use a clip of speech"
            )
        return clip

    def samples(self, sample_rate: int) -> Audio:
        """From MIN_SECONDS to MAX_SECONDS long, whatever a codec has added or lost at the ends."""
        clip = self.decoded()
        audio = Resampler(clip.sample_rate, sample_rate).add(clip.audio, last=True)
        missing = max(0, round(MIN_SECONDS * sample_rate) - len(audio))
        return np.pad(audio[: MAX_SECONDS * sample_rate], (0, missing))


def _as_wav(source: object) -> bytes:
    frames, rate = frames_and_rate(source, REFERENCE, _KINDS, BARE_ARRAY_RATE)
    check_size(len(frames), frames.shape[1], rate)
    check_bytes(frames.nbytes)
    frames = in_a_wav_type(frames, REFERENCE)
    return wav.header(rate, frames.nbytes, frames.shape[1], frames.dtype) + frames.tobytes()
