"""Which clip a call clones, and how often it is encoded."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import omnihal
from omnihal.runtime.engine.engine import Engine
from omnihal.runtime.worker.client import Client
from tests.speech_cases import ALL_CASES, BASE, LONG_CLIP, SHORT_CLIP, VOICE_DESIGN, assert_matches, options

NOISE = np.random.default_rng(0).uniform(-0.5, 0.5, 24_000).astype(np.float32)
FEW = {"seed": 0, "max_frames": 4}


@pytest.fixture
def encoded(monkeypatch):
    calls, encode = [], Client.encode
    monkeypatch.setattr(Client, "encode", lambda *arguments: calls.append(1) or encode(*arguments))
    return calls


@pytest.mark.parametrize("name", ["base_icl_codes_longer", "base_xvector_auto"])
def test_a_saved_voice_matches_the_golden_in_the_mode_that_its_text_allows(base, voices, name):
    arguments = options(ALL_CASES[name]) | {"voice": name.upper(), "x_vector_only_mode": None}
    voices.add(name, arguments.pop("ref_audio"), arguments.pop("ref_text"))
    speech = base.speak(**arguments)
    assert_matches(ALL_CASES[name], speech.codes, speech.audio, speech.finish_reason)
    assert name in base.voices


def test_a_clip_is_encoded_once_even_by_calls_at_the_same_time(base, encoded):
    with ThreadPoolExecutor(4) as pool:
        calls = [
            pool.submit(base.speak, "Hi.", ref_audio=NOISE.copy(), ref_text="So.", **FEW) for _ in range(4)
        ]
    base.speak("Other words.", ref_audio=(NOISE, 24_000), x_vector_only_mode=True, **FEW)
    assert len({call.result().codes.tobytes() for call in calls}) == 1 and len(encoded) == 1


def test_callers_with_different_salts_share_no_encoded_clip(base, encoded):
    for salt, count in (("ann", 1), ("ann", 1), ("bo", 2), (None, 3)):
        base.speak("Hi.", ref_audio=NOISE / 2, x_vector_only_mode=True, cache_salt=salt, **FEW)
        assert len(encoded) == count


def test_a_cancelled_call_does_not_wait_for_its_clip_to_be_encoded(base, monkeypatch):
    options = {"ref_audio": -NOISE, "x_vector_only_mode": True, **FEW}
    with monkeypatch.context() as patch:
        stream = base.stream_speech("Hi.", **options)
        patch.setattr(Engine, "encode", lambda *arguments: stream.close())  # And it never answers.
        assert ThreadPoolExecutor(1).submit(list, stream).result(10) == []
    assert len(base.speak("Hi.", **options).codes) >= 2


def test_a_replaced_voice_or_an_overwritten_file_is_not_stale(base, voices, tmp_path):
    heard = []
    for clip in (SHORT_CLIP, LONG_CLIP):
        voices.add("ada", clip, "Hello.", replace=True)
        file = shutil.copy(clip, tmp_path / "ada.wav")
        heard.append(base.speak("Hi.", ref_audio=file, ref_text="Hello.", **FEW).audio)
        np.testing.assert_allclose(base.speak("Hi.", voice="ada", **FEW).audio, heard[-1], atol=1e-4)
    assert not np.allclose(*heard, atol=1e-2)


def test_the_shortest_clip_works_in_context(base):
    assert (
        len(base.speak("Hi.", ref_audio=NOISE[:7200], ref_text="So.", ignore_eos=True, **FEW).audio) == 7680
    )


def test_a_reference_that_cannot_fit_is_refused_before_it_is_encoded(encoded):
    with omnihal.load(BASE, device="cpu", max_batch=1, max_context=64) as model:
        with pytest.raises(omnihal.InvalidRequest, match=r"reference has \d+ tokens"):
            model.stream_speech("Hi.", ref_audio=np.tile(NOISE, 5), ref_text="So.")
        assert not encoded


@pytest.mark.parametrize("text_first", [False, True])
def test_one_token_more_than_fits_beside_the_reference_is_refused(text_first):
    options = {"ref_audio": SHORT_CLIP, "ref_text": "So.", "non_streaming_mode": text_first, "seed": 0}
    with omnihal.load(BASE, device="cpu", max_batch=1, max_context=96) as model:
        digits = 40 + 95 - model.speak("1" * 40, max_frames=1, **options).prompt_tokens  # A token each.
        speech = model.speak("1" * digits, ignore_eos=True, **options)
        assert (speech.prompt_tokens, speech.finish_reason) == (95, "length") and len(speech.codes)
        with pytest.raises(omnihal.InvalidRequest, match="96 tokens, and the context of 96"):
            model.stream_speech("1" * (digits + 1), **options)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({}, "no voice of its own"),
        ({"ref_text": "So."}, "no voice of its own"),
        ({"ref_audio": SHORT_CLIP}, "needs ref_text"),
        ({"ref_audio": SHORT_CLIP, "ref_text": " "}, "needs ref_text"),
        ({"ref_audio": SHORT_CLIP, "ref_text": "a" * 10_001}, "10001 characters"),
        ({"ref_audio": SHORT_CLIP, "voice": "ada"}, "not both"),
        ({"ref_audio": NOISE * 0, "ref_text": "So."}, "silent"),
        ({"ref_audio": NOISE[:4800], "ref_text": "So."}, r"0\.3"),
        ({"voice": "nobody"}, "nobody"),
        ({"speaker_embedding": [0.5] * 47}, "48 numbers"),
        ({"speaker_embedding": [float("nan")] * 48}, "48 numbers"),
        ({"speaker_embedding": [0.5] * 48, "ref_text": "So."}, "needs the clip itself"),
    ],
)
def test_a_mistake_names_its_cause_at_the_call(base, arguments, cause):
    with pytest.raises(omnihal.InvalidRequest, match=cause):
        base.stream_speech("Hi.", **arguments)


def test_checkpoints_that_cannot_clone_say_so(model):
    with pytest.raises(omnihal.InvalidRequest, match="CustomVoice checkpoint cannot clone"):
        model.speak("Hi.", ref_audio=SHORT_CLIP, ref_text="So.")
    with omnihal.load(VOICE_DESIGN, device="cpu", max_batch=1) as design:
        with pytest.raises(omnihal.InvalidRequest, match="VoiceDesign checkpoint cannot clone"):
            design.speak("Hi.", ref_audio=NOISE, x_vector_only_mode=True)
        with pytest.raises(omnihal.InvalidRequest, match="no named voices"):
            design.speak("Hi.", voice="ryan")


def test_instructions_are_left_out_with_a_warning(base, caplog):
    plain = {"speaker_embedding": [0.5] * 48, **FEW}
    told = base.speak("Hi.", instructions="Slowly.", **plain)
    np.testing.assert_array_equal(told.codes, base.speak("Hi.", **plain).codes)
    assert "instructions are left out" in caplog.text
