"""Arrays of samples, and their rates."""

import numpy as np
from numpy.typing import NDArray

from omnihal.runtime import checks
from omnihal.runtime.errors import InvalidRequest

Audio = NDArray[np.float32]

MIN_RATE, MAX_RATE = 4_000, 384_000
_LOUDEST = 16.0
"""Float audio may pass 1, but far above it the numbers are on an integer scale."""


def check_rate(sample_rate: object) -> int:
    return checks.integer("the sample rate", sample_rate, MIN_RATE, MAX_RATE)


def check_levels(audio: Audio, what: str) -> None:
    if not np.isfinite(peak := np.abs(audio).max(initial=0)):
        raise InvalidRequest(f"{what} has samples that are NaN or infinite; export it again")
    if peak > _LOUDEST:
        raise InvalidRequest(f"{what} reaches {peak:g}; scale float samples to -1 to 1")


def to_pcm16(audio: Audio) -> NDArray[np.int16]:
    levels = audio * 32768
    levels[np.isnan(levels)] = 0
    return np.rint(levels, out=levels).clip(-32768, 32767, out=levels).astype("<i2")
