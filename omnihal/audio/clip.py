"""A decoded reference clip, and how large one may be."""

from dataclasses import dataclass

from omnihal.audio.samples import MAX_RATE, MIN_RATE, Audio
from omnihal.runtime.errors import InvalidRequest

REFERENCE = "the reference audio"
MAX_BYTES = 100 * 2**20
MAX_SECONDS = 60
MAX_CHANNELS = 16
_CODEC_PADDING = 0.3
"""Seconds that a lossy codec may add, at the lowest rates."""


@dataclass(frozen=True, eq=False)
class Clip:
    audio: Audio
    sample_rate: int
    media_type: str
    lossy: bool = False

    @property
    def seconds(self) -> float:
        return len(self.audio) / self.sample_rate


def most_seconds(lossy: bool) -> float:
    return MAX_SECONDS + _CODEC_PADDING * lossy


def check_bytes(size: int) -> None:
    if not size:
        raise InvalidRequest("the reference audio is empty; use a clip of speech")
    if size > MAX_BYTES:
        raise InvalidRequest(
            f"the reference audio is over {MAX_BYTES >> 20} MiB; "
            f"export {MAX_SECONDS} s or less of it, without video"
        )


def check_layout(what: str, channels: int, sample_rate: int) -> None:
    if not MIN_RATE <= sample_rate <= MAX_RATE:
        raise InvalidRequest(
            f"{what}'s sample rate is {sample_rate} Hz; it must be from {MIN_RATE} to {MAX_RATE}"
        )
    if channels > MAX_CHANNELS:
        raise InvalidRequest(f"{what} has {channels} channels; the most is {MAX_CHANNELS}")


def check_size(samples: int, channels: int, sample_rate: int, lossy: bool = False) -> None:
    check_layout(REFERENCE, channels, sample_rate)
    if samples > most_seconds(lossy) * sample_rate:
        raise InvalidRequest(f"the reference audio is too long; cut it to {MAX_SECONDS} s or less")
