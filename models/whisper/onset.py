"""Finds where speech may begin. Whisper invents words for silence and steady noise, so it is not asked."""

import numpy as np
from numpy.typing import NDArray

from omnihal.models.whisper.spectrogram import DECIBELS

_GROUPS = 8
_BLUR = 10
"""Frames that are averaged, so that noise seems as steady as it sounds."""
_LONGEST_PEAK = 128
"""Frames, a power of two. A sound that holds its level for longer is background, however it began."""
_LEAST_PEAK = 6.5
"""Decibels."""


def onset(spectrogram: NDArray[np.float32]) -> int | None:
    """The first frame at which some range of pitch rises and soon falls again, as a syllable's does."""
    frames, bands = spectrogram.shape
    if frames <= _BLUR:
        return None
    levels = spectrogram[:, : bands - bands % _GROUPS].reshape(frames, _GROUPS, -1).mean(2)
    totals = levels.cumsum(0, dtype=np.float64)
    levels = (totals[_BLUR:] - totals[:-_BLUR]) / _BLUR
    background = np.pad(levels, ((_LONGEST_PEAK - 1,) * 2, (0, 0)), mode="minimum")
    for extreme in (np.minimum, np.maximum):  # A running minimum and then maximum removes only the peaks.
        for doubling in range(_LONGEST_PEAK.bit_length() - 1):
            background = extreme(background[2**doubling :], background[: -(2**doubling)])
    peaks = np.flatnonzero((levels - background).max(1) * DECIBELS > _LEAST_PEAK)
    return int(peaks[0]) if len(peaks) else None
