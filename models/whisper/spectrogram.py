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
_HANN = np.hanning(WINDOW + 1)[:-1].astype(np.float32)


def log_mel(samples: NDArray[np.float32], frames: int, bands: int) -> NDArray[np.float32]:
    """[frames, bands], as if silence followed the samples. Only the frames that hold some are computed."""
    padded = np.pad(samples, (0, min(2 * WINDOW, frames * HOP - len(samples))))
    pieces = sliding_window_view(np.pad(padded, WINDOW // 2, mode="reflect"), WINDOW)[::HOP][:frames]
    power = np.square(np.abs(np.fft.rfft(pieces * _HANN)).T, dtype=np.float32, order="C")
    # A band has few bins. A matrix product would wake BLAS's threads, which then spin beside the engine's.
    mel = np.stack([(power[bins] * weights).sum(0) for bins, weights in _triangles(bands)], 1)
    levels = np.log10(np.maximum(mel, 10**_FLOOR))
    least = max(float(levels.max()) - _RANGE, _FLOOR)
    result = np.full((frames, bands), least / 4 + 1, np.float32)
    result[: len(levels)] = np.maximum(levels, least) / 4 + 1
    return result


@cache
def _triangles(bands: int) -> list[tuple[NDArray[np.intp], NDArray[np.float32]]]:
    filters = mel_filters(SAMPLE_RATE, WINDOW, bands).T.astype(np.float32)
    return [(np.flatnonzero(band), band[band != 0, None]) for band in filters]
