"""Whisper's log-mel spectrogram, made on the host since some devices have no FFT or log."""

from functools import cache

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from omnihal.models.mel_filters import mel_filters

SAMPLE_RATE, HOP, WINDOW = 16_000, 160, 400
FRAMES_PER_TOKEN = 2
DECIBELS = 40
"""In one unit of a spectrogram."""
_FLOOR, _RANGE = -10.0, 8.0
"""Powers of ten: the least power of all, and how far a band may lie below the loudest."""
_BLOCK = 256
"""Frames at a time, so that they stay in the cache."""
_HANN = np.hanning(WINDOW + 1)[:-1].astype(np.float32)


def log_mel(samples: NDArray[np.float32], frames: int, bands: int) -> NDArray[np.float32]:
    """[frames, bands], as if silence followed the samples. Only the frames that hold some are computed."""
    padded = np.pad(samples, (0, min(2 * WINDOW, frames * HOP - len(samples))))
    pieces = sliding_window_view(np.pad(padded, WINDOW // 2, mode="reflect"), WINDOW)[::HOP][:frames]
    levels = np.concatenate(
        [_levels(pieces[at : at + _BLOCK], bands) for at in range(0, len(pieces), _BLOCK)]
    )
    least = max(float(levels.max()) - _RANGE, _FLOOR)
    result = np.full((frames, bands), least / 4 + 1, np.float32)
    result[: len(levels)] = np.maximum(levels, least) / 4 + 1
    return result


def _levels(pieces: NDArray[np.float32], bands: int) -> NDArray[np.float32]:
    """A band has few bins. A matrix product would wake BLAS's threads, to spin beside the engine's."""
    power = np.square(np.abs(np.fft.rfft(pieces * _HANN)), dtype=np.float32)
    bins, weights = _triangles(bands)
    return np.log10(np.maximum(np.einsum("fkb,kb->fb", power[:, bins], weights), 10**_FLOOR))


@cache
def _triangles(bands: int) -> tuple[NDArray[np.intp], NDArray[np.float32]]:
    """Each band's bins and their weights, as columns. Those of a narrow band end with weights of 0."""
    filters = mel_filters(SAMPLE_RATE, WINDOW, bands).astype(np.float32)
    bins = np.argsort(filters == 0, 0, kind="stable")[: np.count_nonzero(filters, 0).max()]
    return bins, np.take_along_axis(filters, bins, 0)
