"""Text that is still being written."""

import gc
import itertools
import random
import threading
import time
from queue import SimpleQueue

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import omnihal
from omnihal.models.families import open_processor
from omnihal.models.qwen3_tts.live_tokens import LiveTokens
from omnihal.runtime.loading.checkpoint import Checkpoint
from tests.speech_cases import CUSTOM_VOICE, SHORT_CLIP, TOLERANCES

TEXT = "The ferry leaves at 9, don't be late. 今天很热，喝茶吧。 It is back by five."
ENCODE = open_processor(Checkpoint.find(CUSTOM_VOICE), False).layout.encode
WORDS = [
    "the",
    " ferry",
    "'s",
    "'",
    " ",
    "\n",
    "12",
    ".",
    "，",
    "茶",
    "e",
    "\u0301",
    "\u0958",
    "<think>",
    "🙂",
]


def cut(text, seed, pause=0.0):
    chance, start = random.Random(seed), 0
    while start < len(text):
        end = start + chance.randrange(7)
        time.sleep(pause)
        yield text[start:end]
        start = end


def assert_same(chunks, expected):
    np.testing.assert_array_equal(np.concatenate([chunk.codes for chunk in chunks]), expected.codes)
    audio = np.concatenate([chunk.audio for chunk in chunks])
    np.testing.assert_allclose(audio, expected.audio, rtol=0, atol=TOLERANCES["waveform"])
    assert chunks[-1].finish_reason == expected.finish_reason


@settings(derandomize=True, max_examples=200, deadline=None, database=None)
@given(st.lists(st.sampled_from(WORDS)).map("".join), st.integers(0, 9))
def test_pieces_give_the_tokens_of_the_whole_text(text, seed):
    tokens = LiveTokens(ENCODE)
    for piece in cut(text, seed):
        tokens.add(piece, last=False)
    tokens.add("", last=True)
    assert tokens.ids == ENCODE(text)


@pytest.mark.usefixtures("short_parts")
@pytest.mark.parametrize(("seed", "pause"), [(0, 0), (1, 0.03), (2, 0.003)])
def test_the_result_is_the_whole_texts_however_it_is_cut_and_timed(model, seed, pause):
    expected = model.speak(TEXT, seed=seed, non_streaming_mode=False)
    assert_same(list(model.stream_speech(cut(TEXT, seed, pause), seed=seed)), expected)


@pytest.mark.usefixtures("short_parts")
@pytest.mark.parametrize("text_first", [False, True])
def test_a_clone_in_context_takes_live_text_in_both_layouts(base, text_first):
    options = {"ref_audio": SHORT_CLIP, "ref_text": "Hi.", "seed": 5, "non_streaming_mode": text_first}
    assert_same([base.speak(cut(TEXT, 0, 0.002), **options)], base.speak(TEXT, **options))


def test_audio_starts_before_the_text_ends_and_a_pause_holds_up_no_other_call(model):
    pieces, readers = SimpleQueue(), set()

    def text():
        readers.add(threading.current_thread().name)
        yield from iter(pieces.get, None)

    options = {"seed": 6, "ignore_eos": True, "max_frames": 20}
    stream = model.stream_speech(text(), **options)
    pieces.put("The ferry leaves ")
    first = next(stream)
    expected = model.speak("The ferry leaves at nine.", non_streaming_mode=False, **options)
    pieces.put("at nine.")
    pieces.put(None)
    assert_same([first, *stream], expected)
    assert readers == {"omnihal live text"}


@pytest.mark.device
@pytest.mark.heavy
def test_a_long_pause_gives_the_only_slot_away_and_resumes_exactly(target, monkeypatch):
    monkeypatch.setattr("omnihal.runtime.engine.loop.PAUSE_SECONDS", 0.05)
    pieces, options = SimpleQueue(), {"seed": 7, "ignore_eos": True, "max_frames": 16}
    with omnihal.load(CUSTOM_VOICE, **target, dtype="float32", max_batch=1) as model:
        stream = model.stream_speech(iter(pieces.get, None), **options)
        pieces.put("Bus 12, then ")
        first = next(stream)
        expected = model.speak("Bus 12, then 7.", non_streaming_mode=False, **options)
        pieces.put("7.")
        pieces.put(None)
        assert_same([first, *stream], expected)
        assert model.stats().preemptions == 1


def test_a_chat_models_chunks_are_pieces(model):
    with omnihal.load("tiny-text", device="cpu", random_weights=True) as chat:
        expected = model.speak(iter([chat.generate("Hi", max_tokens=8).text]), seed=8, max_frames=9)
        assert_same([model.speak(chat.stream_text("Hi", max_tokens=8), seed=8, max_frames=9)], expected)


def test_an_error_in_the_source_reaches_the_listener(model):
    def text():
        yield "The ferry leaves at "
        raise ConnectionError("the chat model went away")

    with pytest.raises(ConnectionError, match="went away"):
        model.speak(text(), ignore_eos=True)


@pytest.mark.parametrize(
    ("pieces", "cause"), [([], "empty"), ([" ", "\n"], "empty"), (["Hi there, ", 7], "must be a string")]
)
def test_bad_pieces_name_the_cause(model, pieces, cause):
    with pytest.raises(omnihal.InvalidRequest, match=cause):
        model.speak(iter(pieces))


def test_an_endless_source_is_read_only_a_little_ahead_and_left_when_the_stream_closes(model):
    count = itertools.count()
    stream = model.stream_speech((f"Line {next(count)}. " for _ in itertools.repeat(0)), ignore_eos=True)
    next(stream), next(stream)
    stream.close()
    for thread in threading.enumerate():
        if thread.name == "omnihal live text":
            thread.join(30)
            assert not thread.is_alive()
    assert next(count) < 300


def test_closing_the_stream_lets_go_of_its_source_at_once(model):
    go_on, closed = threading.Event(), threading.Event()

    def text():
        try:
            yield "The ferry leaves "
            go_on.wait()
            yield "at nine."
        finally:
            closed.set()

    gc.disable()
    try:
        stream = model.stream_speech(text(), ignore_eos=True)
        next(stream)
        stream.close()
        go_on.set()
        assert closed.wait(10)
    finally:
        gc.enable()


def test_text_that_comes_after_its_speech_has_ended_still_counts(model):
    text, pieces = "All work and no play. " * 15, SimpleQueue()
    # Each part ends after 5 frames.
    options = {"seed": 3, "non_streaming_mode": False, "min_frames": 2, "max_frames": 20}
    expected = model.speak(text, **options)
    stream = model.stream_speech(iter(pieces.get, None), **options)
    pieces.put(text[:200])
    chunks = [next(stream)]
    while model.stats().running:
        time.sleep(0.01)
    threading.Timer(0.1, lambda: (pieces.put(text[200:]), pieces.put(None))).start()
    chunks += stream
    assert_same(chunks, expected)
    assert chunks[-1].prompt_tokens == expected.prompt_tokens
    assert {chunk.characters for chunk in chunks} == {0, 307, len(text)}


def test_closing_the_model_fails_a_listener_who_waits_for_text():
    pieces, model = SimpleQueue(), omnihal.load(CUSTOM_VOICE, device="cpu", max_batch=1)
    threading.Timer(0.05, model.close).start()
    with pytest.raises(omnihal.Error, match="closed"):
        model.speak(iter(pieces.get, None))
    pieces.put(None)
