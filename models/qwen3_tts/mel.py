"""The speaker encoder's log-mel spectrogram, made on the host since some devices have no FFT or log."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from omnihal.models.mel_filters import mel_filters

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
    return np.log(np.maximum(magnitudes @ mel_filters(SAMPLE_RATE, WINDOW, BANDS), 1e-5)).astype(np.float32)
