"""Arrays of samples, and their rates."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from omnihal.runtime import checks

Audio = NDArray[np.float32]

MIN_RATE, MAX_RATE = 4_000, 384_000


def check_rate(sample_rate: object) -> int:
    return checks.integer("the sample rate", sample_rate, MIN_RATE, MAX_RATE)


def to_pcm16(audio: Audio) -> NDArray[np.int16]:
    return np.rint(np.nan_to_num(audio * 32768)).clip(-32768, 32767).astype("<i2")


def mix_down(frames: NDArray[Any]) -> Audio:
    """Averages [n, channels]. Integers span their type's range, and 8-bit ones are unsigned."""
    with np.errstate(invalid="ignore", over="ignore"):
        mono = frames.mean(axis=1, dtype=np.float64)
        if frames.dtype.kind != "f":
            mono = mono / 2 ** (8 * frames.itemsize - 1) - (frames.dtype.kind == "u")
        return mono.astype(np.float32)
