"""A clip of the voice to clone, in whatever form the user has it."""

import hashlib
import numbers
import os
import reprlib
import sys
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from omnihal.audio import compressed, wav
from omnihal.audio.clip import MAX_BYTES, MAX_SECONDS, Clip, check_bytes, check_size
from omnihal.audio.resampling import Resampler
from omnihal.audio.samples import Audio, mix_down
from omnihal.audio.tags import without_tags
from omnihal.runtime.errors import InvalidRequest
from omnihal.runtime.user_file import read_user_file

MIN_SECONDS = 0.3
BARE_ARRAY_RATE = 24_000
_CODEC_DELAY = 0.03
"""Seconds that a lossy file may lose, if its encoder and its container disagree about the delay."""
_SILENCE = 1e-4
"""-80 dB: above the dither of 16-bit audio, and far below quiet speech."""
_LOUDEST = 16.0
"""Float audio may pass 1, but far above it the numbers are on an integer scale."""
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
            data = read_user_file(source, "the reference audio", _KINDS, MAX_BYTES)
        elif isinstance(source, bytes | bytearray | memoryview):
            data = bytes(source)
        else:
            data = _as_wav(*_array_and_rate(source))
        check_bytes(len(data))
        return cls(data, hashlib.sha256(data).hexdigest())

    def decoded(self) -> Clip:
        """Mono at the clip's own rate. Refuses a clip that no voice can be cloned from."""
        clip = _decode(self.data)
        if clip.seconds + max(_CODEC_DELAY * clip.lossy, 1 / clip.sample_rate) <= MIN_SECONDS:
            raise InvalidRequest(
                f"the reference audio is too short: {clip.seconds:.4g} s; it needs at least {MIN_SECONDS} s"
            )
        if not np.isfinite(clip.audio).all():
            raise InvalidRequest("the reference audio has samples that are NaN or infinite; export it again")
        low, high = float(clip.audio.min()), float(clip.audio.max())
        if high - low < 2 * _SILENCE:
            raise InvalidRequest(
                "the reference audio is silent, or its channels cancel; use a clip of speech"
            )
        if (peak := max(high, -low)) > _LOUDEST:
            raise InvalidRequest(f"the reference audio reaches {peak:g}; scale float samples to -1 to 1")
        return clip

    def samples(self, sample_rate: int) -> Audio:
        """From MIN_SECONDS to MAX_SECONDS long, whatever a codec has added or lost at the ends."""
        clip = self.decoded()
        audio = Resampler(clip.sample_rate, sample_rate).add(clip.audio, last=True)
        missing = max(0, round(MIN_SECONDS * sample_rate) - len(audio))
        return np.pad(audio[: MAX_SECONDS * sample_rate], (0, missing))


def _decode(data: bytes) -> Clip:
    if not data.startswith(b"RIFF"):  # A wav says where its samples end.
        data = without_tags(data)
    if (plain := wav.read(data)) is None:
        return compressed.read(data)
    frames, rate = plain
    check_size(len(frames), frames.shape[1], rate)
    return Clip(mix_down(frames), rate, "audio/wav")


def _array_and_rate(source: Any) -> tuple[NDArray[Any], int]:
    rate: Any = BARE_ARRAY_RATE
    if hasattr(source, "audio") and hasattr(source, "sample_rate"):
        source, rate = source.audio, source.sample_rate
    elif isinstance(source, tuple | list) and len(source) == 2:
        source, rate = source
    if isinstance(rate, bool) or not isinstance(rate, numbers.Real) or rate % 1:
        raise InvalidRequest(
            f"in (array, sample_rate), the rate must be a whole number, not {reprlib.repr(rate)}"
        )
    torch = sys.modules.get("torch")  # Whoever has a tensor has imported it.
    if torch and isinstance(source, torch.Tensor):
        source = (source.float() if source.dtype == torch.bfloat16 else source).numpy(force=True)
    try:
        array = np.asarray(source)
    except (ValueError, TypeError):  # Rows of unequal length.
        array = np.asarray(None)
    if not array.ndim:
        raise InvalidRequest(f"the reference audio must be {_KINDS}, not {type(source).__name__}")
    return array, int(rate)  # type: ignore[call-overload]


def _as_wav(array: NDArray[Any], rate: int) -> bytes:
    if array.ndim > 2 or array.dtype.kind not in "fiu":
        raise InvalidRequest(
            "the reference audio must be floats or integers of shape [n], [n, channels] or [channels, n], "
            f"not {array.dtype} of shape {list(array.shape)}"
        )
    frames = array[:, None] if array.ndim == 1 else array.T if len(array) < array.shape[1] else array
    check_size(len(frames), frames.shape[1], rate)
    check_bytes(frames.nbytes)
    frames = _in_a_wav_type(frames)
    return wav.header(rate, frames.nbytes, frames.shape[1], frames.dtype) + frames.tobytes()


def _in_a_wav_type(frames: NDArray[Any]) -> NDArray[Any]:
    kind, width = frames.dtype.kind, frames.itemsize
    if kind == "f":
        return frames.astype("<f4" if width <= 4 else "<f8", copy=False)
    if width == 8:
        # No audio has 64 bits. These are Python's integers, whose scale only their values tell.
        for dtype in ("<i2", "<i4"):
            if np.array_equal(narrow := frames.astype(dtype), frames):
                return narrow
        raise InvalidRequest("the reference audio's integers pass 32 bits; pass floats from -1 to 1")
    wanted = "u" if width == 1 else "i"
    if kind != wanted:
        frames = frames.astype(np.int64) + 2 ** (8 * width - 1) * (1 if wanted == "u" else -1)
    return frames.astype(f"<{wanted}{width}", copy=False)
