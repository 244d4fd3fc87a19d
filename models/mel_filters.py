"""The filters that turn a spectrum into mel bands."""

from functools import cache

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray


@cache
def mel_filters(sample_rate: int, window: int, bands: int) -> NDArray[np.float64]:
    """[bins, bands]: triangles of unit area, evenly spaced on Slaney's scale.

    That scale is linear up to 15 mels at 1 kHz, and then takes 27 mels for each factor of 6.4.
    """
    bins = np.fft.rfftfreq(window, 1 / sample_rate)
    mels = np.linspace(0, 15 + 27 * np.log(bins[-1] / 1000) / np.log(6.4), bands + 2)
    hertz = np.where(mels < 15, mels * 1000 / 15, 1000 * 6.4 ** ((mels - 15) / 27))
    corners = sliding_window_view(hertz, 3)
    return np.stack([np.interp(bins, at, (0, 2 / (at[2] - at[0]), 0)) for at in corners], 1)
