import gc
import io
import sys
import wave

import av
import numpy as np
import pytest

from omnihal import InvalidRequest
from omnihal.audio.encoding import FORMATS, StreamEncoder, open_encoder
from tests.clips import encode, pitch, played, tone, wav_file

CONTAINERS = [name for name in FORMATS if name != "pcm"]
FRAME = 1920

# PyAV 19 warns of an option that its muxer does not have.
pytestmark = pytest.mark.filterwarnings("error:The muxer did not use")


def streamed(audio, rate, format):
    encoder = StreamEncoder(format, rate)
    pieces = [encoder.add(audio[start : start + FRAME]) for start in range(0, len(audio), FRAME)]
    return [*pieces, encoder.add(audio[:0]), encoder.finish()]


@pytest.mark.parametrize("rate", [8000, 22_050, 24_000, 37_000, 48_000])
@pytest.mark.parametrize("format", CONTAINERS)
def test_whole_and_streamed_audio_keeps_its_pitch_and_duration(format, rate):
    audio = tone(0.5, rate)
    for data, padded in (
        (encode(audio, rate, format), format == "aac"),
        (b"".join(streamed(audio, rate, format)), format in ("aac", "mp3")),
    ):
        heard, heard_rate = played(data)
        assert -2 <= len(heard) - heard_rate / 2 <= (2304 if padded else 2)
        assert pitch(heard, heard_rate) == pytest.approx(440, abs=1)
        assert np.sqrt(np.square(heard).sum() / heard_rate) == pytest.approx(0.25, rel=0.1)


@pytest.mark.parametrize("format", ["flac", "mp3"])
@pytest.mark.parametrize("frames", [1, 2, 3, 4, 7, 10])
def test_a_whole_file_states_its_exact_length(format, frames):
    data = encode(tone(frames * 0.08), 24_000, format)
    assert len(played(data)[0]) == frames * FRAME
    with av.open(io.BytesIO(data)) as container:
        # Older FFmpeg counts an mp3's delay and padding in this figure.
        assert container.duration / 1e6 == pytest.approx(frames * 0.08, abs=0.08 if format == "mp3" else 1e-6)


def test_lossless_formats_hold_the_same_16_bits():
    audio = np.array([0, 0.5, -1, 1, 3, -3, np.nan, 1.6 / 32768], np.float32)
    expected = np.array([0, 16384, -32768, 32767, 32767, -32768, 0, 2], "<i2")
    assert encode(audio, 24_000, "pcm") == expected.tobytes()
    assert encode(audio, 24_000, "wav") == wav_file(expected.tobytes())
    np.testing.assert_array_equal(played(encode(audio, 24_000, "flac"))[0], expected / 32768)


def test_a_streamed_wav_has_one_header_with_open_sizes():
    data, whole = b"".join(streamed(tone(0.4), 24_000, "wav")), encode(tone(0.4), 24_000, "wav")
    assert data == b"RIFF" + b"\xff" * 4 + whole[8:40] + b"\xff" * 4 + whole[44:]


@pytest.mark.parametrize("format", CONTAINERS)
def test_a_stream_holds_back_little(format):
    pieces = streamed(tone(0.8), 24_000, format)
    assert all(pieces[1:10])
    heard, rate = played(b"".join(pieces[:5]))
    assert len(heard) / rate >= 0.4 - (0.09 if format in ("mp3", "aac") else 0.04)


@pytest.mark.parametrize("samples", [0, 1, FRAME])
@pytest.mark.parametrize("format", CONTAINERS)
def test_little_or_no_audio_gives_a_file_that_opens(format, samples):
    audio = tone(1)[:samples]
    for data in (encode(audio, 24_000, format), b"".join(streamed(audio, 24_000, format))):
        heard, rate = played(data)
        assert samples <= len(heard) * 24_000 / rate <= samples + 2304


def test_an_abandoned_encoder_is_closed_without_the_collector():
    file = io.BytesIO()
    gc.disable()
    try:
        open_encoder(file, FORMATS["opus"], 24_000).add(tone(0.5))
        assert len(played(file.getvalue())[0]) > 20_000  # Closing writes the page that was held back.
    finally:
        gc.enable()


def test_only_compressed_formats_need_av(monkeypatch):
    monkeypatch.setitem(sys.modules, "av", None)
    with wave.open(io.BytesIO(encode(tone(0.08), 24_000, "wav"))) as file:
        assert file.getnframes() == FRAME
    with pytest.raises(InvalidRequest, match="pip install av"):
        StreamEncoder("mp3", 24_000)


@pytest.mark.parametrize(
    ("format", "rate", "cause"), [("wma", 24_000, "wav, pcm"), ("mp3", 0, "sample rate")]
)
def test_a_bad_format_or_rate_is_named(format, rate, cause):
    with pytest.raises(InvalidRequest, match=cause):
        StreamEncoder(format, rate)
