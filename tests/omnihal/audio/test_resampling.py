import numpy as np
import pytest
import soxr

from omnihal.audio.resampling import Resampler
from tests.clips import tone


@pytest.mark.parametrize("rate", [8000, 24_000, 44_100])
def test_a_stream_equals_soxr_on_the_whole(rate):
    resampler, pieces = Resampler(24_000, rate), np.split(tone(1), [0, 1, 1920, 9000, 24_000])
    joined = np.concatenate([resampler.add(piece, piece is pieces[-1]) for piece in pieces])
    assert (len(joined), joined.dtype) == (rate, np.float32)
    np.testing.assert_allclose(joined, soxr.resample(tone(1), 24_000, rate, "HQ"), rtol=0, atol=1e-6)
