import os
import sys

import av
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from omnihal import InvalidRequest
from omnihal.audio.tempo import Tempo
from tests.clips import pitch, tone

SPEEDS = [0.25, 0.4, 0.5, 0.9, 1.01, 1.5, 2, 3, 4]


@pytest.mark.parametrize("speed", SPEEDS)
def test_tones_keep_their_pitch_and_their_share_of_the_time(speed):
    audio = Tempo(speed, 24_000).add(np.concatenate([tone(1, hertz=220), tone(1, hertz=330)]), last=True)
    assert (len(audio), audio.dtype) == (round(48_000 / speed), np.float32)
    tenths = np.array_split(audio, 10)
    assert [pitch(tenth) for tenth in tenths] == pytest.approx([220] * 5 + [330] * 5, rel=0.02)
    assert [tenth.std() for tenth in tenths] == pytest.approx([0.35] * 10, rel=0.15)


@pytest.mark.parametrize("speed", SPEEDS)
def test_the_end_is_not_cut_off(speed):
    audio = Tempo(speed, 24_000).add(np.concatenate([tone(0.9, level=0.01), tone(0.1)]), last=True)
    assert np.square(audio).sum() * speed == pytest.approx(np.square(tone(0.1)).sum(), rel=0.5)


@settings(max_examples=40)
@given(st.floats(0.25, 4), st.lists(st.integers(0, 5000), min_size=1, max_size=6))
def test_the_result_has_the_exact_length_however_it_is_cut(speed, sizes):
    audio = np.random.default_rng(0).uniform(-1, 1, sum(sizes)).astype(np.float32)
    tempo, pieces = Tempo(speed, 24_000), np.split(audio, np.cumsum(sizes))
    joined = np.concatenate([tempo.add(piece, piece is pieces[-1]) for piece in pieces])
    assert len(joined) == round(len(audio) / speed)
    np.testing.assert_array_equal(joined, Tempo(speed, 24_000).add(audio, last=True))


@pytest.mark.parametrize("speed", SPEEDS)
def test_a_stream_holds_back_little(speed):
    assert len(Tempo(speed, 24_000).add(tone(1), last=False)) * speed > 0.75 * 24_000


def test_speed_1_changes_nothing_and_needs_no_av(monkeypatch):
    monkeypatch.setitem(sys.modules, "av", None)
    np.testing.assert_array_equal(Tempo(1, 24_000).add(tone(0.001), last=False), tone(0.001))
    with pytest.raises(InvalidRequest, match="pip install av"):
        Tempo(1.1, 24_000)


@pytest.mark.parametrize("speed", [0.24, 4.1, float("nan"), "2", True])
def test_a_bad_speed_is_refused(speed):
    with pytest.raises(InvalidRequest, match=r"from 0\.25 to 4"):
        Tempo(speed, 24_000)


def test_it_starts_no_threads():
    if not hasattr(av.filter.Graph(), "threads") or not os.path.isdir("/proc/self/task"):
        pytest.skip("this PyAV cannot be told, or threads cannot be listed here")
    before, tempo = set(os.listdir("/proc/self/task")), Tempo(1.5, 24_000)
    tempo.add(tone(0.1), last=False)
    assert set(os.listdir("/proc/self/task")) <= before
