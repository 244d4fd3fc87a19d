"""Changes the sample rate, with soxr at high quality."""

import numpy as np

from omnihal.audio.libraries import library
from omnihal.audio.samples import Audio, check_rate


class Resampler:
    """Equal rates change nothing, and need no soxr."""

    def __init__(self, from_rate: int, to_rate: int) -> None:
        self._stream = None
        if check_rate(from_rate) != check_rate(to_rate):
            soxr = library("soxr", f"resampling from {from_rate} to {to_rate} Hz")
            self._stream = soxr.ResampleStream(from_rate, to_rate, 1, dtype="float32", quality="HQ")

    def add(self, audio: Audio, last: bool) -> Audio:
        if self._stream is None:
            return audio
        # A copy, since soxr takes only arrays that are contiguous and writable.
        return self._stream.resample_chunk(np.array(audio, np.float32), last=last)
