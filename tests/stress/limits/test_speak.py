"""Inputs to `speak`, to its command and to the saved voices."""

import numpy as np
import pytest

import omnihal
from omnihal import cli
from tests.speech_cases import BASE, CUSTOM_VOICE
from tests.stress.limits.caps import MIB, capped, case, refused
from tests.stress.limits.files import silent_flac, wav

pytestmark = pytest.mark.limits

ORDINARY = {"text": "Hi.", "ref_audio": wav(), "ref_text": "Hello.", "max_frames": 2, "seed": 0}
CASES = [
    case("1,000,004 characters", "stream_speech", lambda: {"text": "Hi. " * 250_001}),
    case("A ref_text of 10,001 characters", "10,?000", lambda: {"ref_text": "a" * 10_001}),
    case("Instructions of 10,001 characters", "10,?000", lambda: {"instructions": "a" * 10_001}),
    case("A reference that outgrows the context", "context", lambda: {"ref_audio": wav(59)}),
    case("A speed of 5", "0.25 to 4", lambda: {"speed": 5}),
    case("A reference of 0.2 s", "0.3 s", lambda: {"ref_audio": wav(0.2)}),
    case("A reference of 61 s", "60 s", lambda: {"ref_audio": wav(61)}),
    case("An hour of silence in a small FLAC", "60 s", lambda: {"ref_audio": silent_flac(60)}),
    case("A reference of 101 MiB", "100 MiB", lambda: {"ref_audio": wav() + bytes(101 * MIB)}),
    case("A reference at 400 kHz", "384", lambda: {"ref_audio": wav(rate=400_000)}),
    case("A reference of 17 channels", "16", lambda: {"ref_audio": wav(channels=17)}),
    case(
        "An embedding of 100 million numbers",
        "speaker_embedding must",
        lambda: {"speaker_embedding": np.ones(10**8, "u1"), "ref_audio": None, "ref_text": None},
    ),
]


@pytest.fixture(scope="module")
def model():
    with omnihal.load(BASE, device="cpu", max_context=512) as model:
        yield model


@pytest.mark.parametrize(("says", "arguments"), CASES)
def test_speak_refuses_and_serves_the_next_request(model, says, arguments):
    before, options = model.speak(**ORDINARY).codes.tolist(), ORDINARY | arguments()
    with refused(says):
        model.speak(**options)
    assert model.speak(**ORDINARY).codes.tolist() == before


def test_a_streamed_text_of_100_million_characters_is_refused(model):
    before = model.speak(**ORDINARY).codes.tolist()
    with refused("10,?000,?000"):
        model.stream_speech(**ORDINARY | {"text": "a" * 10**8})
    assert model.speak(**ORDINARY).codes.tolist() == before


def test_a_text_file_of_65_mib_is_refused(tmp_path, capsys):
    (file := tmp_path / "text.txt").write_text("a" * 65 * MIB)
    with capped():
        status = cli.run(["speak", str(CUSTOM_VOICE), "--file", str(file), "-o", str(tmp_path / "a.wav")])
    assert status == 2 and "64 MiB" in capsys.readouterr().err


def test_a_voice_name_of_101_characters_is_refused(tmp_path):
    with refused("100"):
        omnihal.Voices(tmp_path).add("a" * 101, wav())


def test_a_10_001st_voice_is_refused(tmp_path):
    for number in range(10_000):
        (tmp_path / f"{number:064}.voice").touch()
    with refused("10,?000 saved"):
        omnihal.Voices(tmp_path).add("one more", wav())
