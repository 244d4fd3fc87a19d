"""The speaker encoder's log-mel spectrogram, made on the host since some devices have no FFT or log."""

from functools import cache

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

SAMPLE_RATE = 24_000
BANDS = 128
HOP = 256
WINDOW = 1024


def log_mel(samples: NDArray[np.float32]) -> NDArray[np.float32]:
    """[len(samples) // HOP, BANDS]."""
    padded = np.pad(samples, (WINDOW - HOP) // 2, mode="reflect")
    periodic_hann = np.hanning(WINDOW + 1)[:-1]
    spectrum = np.fft.rfft(sliding_window_view(padded, WINDOW)[::HOP] * periodic_hann)
    magnitudes = np.sqrt(np.abs(spectrum) ** 2 + 1e-9)
    return np.log(np.maximum(magnitudes @ _filters(), 1e-5)).astype(np.float32)


@cache
def _filters() -> NDArray[np.float64]:
    """[bins, BANDS]: triangles of unit area, evenly spaced on Slaney's scale.

    That scale is linear up to 15 mels at 1 kHz, and then takes 27 mels for each factor of 6.4.
    """
    bins = np.fft.rfftfreq(WINDOW, 1 / SAMPLE_RATE)
    mels = np.linspace(0, 15 + 27 * np.log(bins[-1] / 1000) / np.log(6.4), BANDS + 2)
    hertz = np.where(mels < 15, mels * 1000 / 15, 1000 * 6.4 ** ((mels - 15) / 27))
    corners = sliding_window_view(hertz, 3)
    return np.stack([np.interp(bins, at, (0, 2 / (at[2] - at[0]), 0)) for at in corners], 1)
