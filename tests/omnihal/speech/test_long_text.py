"""A long text is spoken in parts that run together and arrive in order, within bounds."""

import itertools
import threading

import numpy as np
import pytest

import omnihal
from omnihal.runtime.messages import NEWCOMER_SLACK
from omnihal.runtime.worker.client import Client
from tests.speech_cases import CUSTOM_VOICE, SHORT_CLIP, TOLERANCES, VOICE_DESIGN

SENTENCES = ["The ferry leaves at nine.", "It is back by five.", "Mind the gap, please!", "Thank you."]
TEXT = " ".join(SENTENCES)


@pytest.fixture
def submitted(monkeypatch):
    requests, submit = [], Client.submit

    def logged(self, request, cancellation=None):
        requests.append(request)
        return submit(self, request, cancellation)

    monkeypatch.setattr(Client, "submit", logged)
    return requests


@pytest.mark.usefixtures("short_parts")
def test_it_is_its_parts_in_order_whole_or_streamed(model):
    parts = [model.speak(sentence, seed=1, voice="ryan") for sentence in SENTENCES]
    whole = model.speak(TEXT, seed=1, voice="ryan")
    chunks = list(model.stream_speech(TEXT, seed=1, voice="ryan"))
    for pieces in ([whole], chunks):
        np.testing.assert_array_equal(*(np.concatenate([p.codes for p in each]) for each in (pieces, parts)))
        audio, expected = (np.concatenate([p.audio for p in each]) for each in (pieces, parts))
        np.testing.assert_allclose(audio, expected, rtol=0, atol=TOLERANCES["waveform"])
    assert [bool(chunk.finish_reason) for chunk in chunks] == [False] * (len(chunks) - 1) + [True]
    progress = [chunk.characters for chunk in chunks]
    assert progress == sorted(progress) and len(set(progress)) == 5 and progress[-1] == len(TEXT)
    assert whole.prompt_tokens == sum(part.prompt_tokens for part in parts)


def test_only_a_few_parts_run_ahead_of_the_listener_and_closing_stops_them(model, submitted):
    stream = model.stream_speech("All work and no play. " * 5000, ignore_eos=True)
    next(stream)
    stats = model.stats()
    assert len(submitted) == stats.running + stats.waiting == 4
    stream.close()
    assert model.stats().running == 0


@pytest.mark.usefixtures("short_parts")
def test_a_part_queues_behind_newcomers_while_its_listener_has_others_to_hear(model, submitted):
    list(model.stream_speech("Mind the gap. " * 6, seed=0))
    first, *later = (request.slack for request in submitted)
    assert first == NEWCOMER_SLACK < later[0] < later[1] < later[2] and min(later) > NEWCOMER_SLACK


@pytest.mark.usefixtures("short_parts")
def test_a_part_goes_ahead_of_newcomers_when_its_listener_has_run_dry(model, submitted):
    heard = threading.Event()

    def pieces():
        yield "Mind the gap. M"
        heard.wait()
        yield "ind the gap. Mind the gap."

    for chunk in model.stream_speech(pieces(), seed=0):
        if chunk.characters:
            heard.set()
    assert submitted[0].slack == NEWCOMER_SLACK > submitted[1].slack


@pytest.mark.usefixtures("short_parts")
def test_a_designed_voice_keeps_its_description_and_one_drawn_seed(submitted):
    with omnihal.load(VOICE_DESIGN, device="cpu", max_batch=4) as model:
        model.speak(TEXT, instructions="An old sailor.", max_frames=1)
    assert len(submitted) > 1 and len({request.seed for request in submitted}) == 1
    assert len({request.prompt.inputs[:20].tobytes() for request in submitted}) == 1


@pytest.mark.usefixtures("short_parts")
@pytest.mark.parametrize("live", [False, True])
def test_every_part_of_a_clone_continues_from_the_same_reference(base, live):
    options = {"ref_audio": SHORT_CLIP, "ref_text": "Hi.", "seed": 1}
    parts = [base.speak(sentence, **options) for sentence in SENTENCES[2:]]
    text = " ".join(SENTENCES[2:])
    whole = base.speak(iter(text) if live else text, **options)
    np.testing.assert_array_equal(whole.codes, np.concatenate([part.codes for part in parts]))
    expected = np.concatenate([part.audio for part in parts])
    np.testing.assert_allclose(whole.audio, expected, rtol=0, atol=TOLERANCES["waveform"])


@pytest.mark.usefixtures("short_parts")
@pytest.mark.parametrize("streamed", [False, True])
def test_max_frames_bounds_all_the_parts_together(model, streamed):
    full = model.speak(TEXT, seed=2, ignore_eos=True)
    bound = len(full.codes) // 2
    options = {"seed": 2, "ignore_eos": True, "max_frames": bound, "logprobs": 0, "hidden_states": True}
    chunks = list(model.stream_speech(TEXT, **options)) if streamed else [model.speak(TEXT, **options)]
    np.testing.assert_array_equal(np.concatenate([chunk.codes for chunk in chunks]), full.codes[:bound])
    assert [entry.token_id for chunk in chunks for entry in chunk.logprobs] == full.codes[:bound, 0].tolist()
    assert sum(len(chunk.hidden_states) for chunk in chunks) == bound
    assert (sum(len(chunk.audio) for chunk in chunks), chunks[-1].finish_reason) == (bound * 1920, "length")


def test_speech_that_never_ends_is_cut_off_by_the_length_of_its_text(model):
    speech = model.speak("1", ignore_eos=True)
    assert (len(speech.codes), speech.finish_reason) == (112, "length")


@pytest.mark.usefixtures("short_parts")
def test_a_part_that_was_cut_off_is_reported_though_the_last_one_ends_well(model, caplog):
    def ends(seed):
        return [model.speak(text, seed=seed).finish_reason for text in SENTENCES[1:3]]

    seed = next(seed for seed in range(100) if ends(seed) == ["length", "stop"])
    assert model.speak(" ".join(SENTENCES[1:3]), seed=seed).finish_reason == "length"
    assert "was cut off" in caplog.text


def test_a_later_part_that_cannot_fit_is_refused_before_any_work(submitted):
    with (
        omnihal.load(CUSTOM_VOICE, device="cpu", max_batch=1, max_context=400) as model,
        pytest.raises(omnihal.InvalidRequest, match="context of 400"),
    ):
        model.stream_speech("All work and no play. " * 15 + "龘" * 300)
    assert not submitted


def test_a_text_past_the_limit_is_refused(model):
    with pytest.raises(omnihal.InvalidRequest, match="10000001 characters"):
        model.stream_speech("a" * 10_000_001)
    with pytest.raises(omnihal.InvalidRequest, match="10000001 characters"):
        next(model.stream_speech(["a" * 10_000_001]))


@pytest.mark.parametrize("text", ["a" * 1001, itertools.repeat(" ")], ids=["whole", "endless"])
def test_speak_does_not_gather_audio_without_end(model, text, monkeypatch):
    monkeypatch.setattr("omnihal.speech.order.MAX_HELD_CHARACTERS", 1000)
    with pytest.raises(omnihal.InvalidRequest, match="at most 1000 characters; use stream_speech"):
        model.speak(text, max_frames=1)


@pytest.mark.parametrize("text", ["...", "1次", "?" * 601])
def test_text_with_nothing_to_say_gives_a_clip(model, text):
    speech = model.speak(text, seed=0, max_frames=3)
    assert len(speech.audio) == 1920 * len(speech.codes) >= 2 * 1920


@pytest.mark.parametrize("text", ["", " \r\n\u3000", "\ufeff", "\u200b\u00ad"], ids=ascii)
def test_blank_text_is_refused_at_the_call(model, text):
    with pytest.raises(omnihal.InvalidRequest, match="the text is empty"):
        model.stream_speech(text)


def test_a_speed_out_of_range_is_refused_at_the_call(model):
    with pytest.raises(omnihal.InvalidRequest, match=r"speed must be a number from 0\.25 to 4"):
        model.stream_speech("Hello.", speed=4.1)


def test_marks_line_ends_and_blank_lines_change_nothing(model):
    clean = model.speak("One.\nTwo.", seed=3, max_frames=6)
    messy = model.speak("\ufeff\r\n\r\nOne.\r\nTwo.\r\n\r\n", seed=3, max_frames=6)
    np.testing.assert_array_equal(messy.audio, clean.audio)


@pytest.mark.parametrize("speed", [0.25, 1.5, 4])
def test_speed_scales_the_length_alike_whole_and_streamed(model, speed):
    options = {"seed": 4, "ignore_eos": True, "max_frames": 12, "speed": speed}
    whole = model.speak("Hello.", **options)
    streamed = sum(len(chunk.audio) for chunk in model.stream_speech("Hello.", **options))
    assert len(whole.codes) == 12
    assert len(whole.audio) == streamed == pytest.approx(12 * 1920 / speed, rel=0.02)


def test_a_close_from_another_thread_ends_the_request(model):
    stream = model.stream_speech("Hi.", ignore_eos=True, max_frames=30_000)
    threading.Timer(0.05, stream.close).start()
    assert sum(len(chunk.codes) for chunk in stream) < 30_000
    assert model.stats().running == 0
