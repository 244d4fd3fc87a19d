"""`model.aio` gives what the blocking calls give, with no thread for a request."""

import asyncio
import itertools
import threading
from contextlib import aclosing

import numpy as np
import pytest

import omnihal
from omnihal.models.text.processor import TextProcessor
from omnihal.runtime.engine.engine import Engine
from tests.image_cases import TINY
from tests.servers import wait_until
from tests.speech_cases import BASE, CUSTOM_VOICE, SHORT_CLIP, TOLERANCES

SMALL = {"device": "cpu", "dtype": "float32", "max_batch": 4, "max_context": 1024, "kernels": "reference"}
ENDLESS = {"max_tokens": 900, "ignore_eos": True}


@pytest.fixture(scope="module")
def painter():
    with omnihal.load(TINY, **SMALL) as model:
        yield model


@pytest.fixture(scope="module")
def speaker():
    with omnihal.load(CUSTOM_VOICE, **SMALL) as model:
        yield model


async def listed(chunks):
    return [chunk async for chunk in chunks]


async def written(*pieces):
    for piece in pieces:
        await asyncio.sleep(0)
        yield piece


def wait_idle(model):
    wait_until(lambda: not (now := model.stats()).running + now.waiting, 10)


def test_text_is_the_same_and_many_requests_take_no_thread(painter):
    options, threads = {"max_tokens": 6, "logprobs": 1, "ignore_eos": True}, threading.active_count()
    expected = painter.generate("Hi", **options)

    async def main():
        streams = [listed(painter.aio.stream_text("Hi", **options)) for _ in range(20)]
        return await asyncio.gather(painter.aio.generate("Hi", **options), *streams)

    whole, *streams = asyncio.run(main())
    assert (whole.text, whole.token_ids, len(whole.logprobs)) == (expected.text, expected.token_ids, 6)
    for chunks in streams:
        assert [chunk.token_ids for chunk in chunks] == [[id] for id in expected.token_ids]
        assert "".join(chunk.text for chunk in chunks) == expected.text
    assert threading.active_count() <= threads


def test_a_picture_is_the_same(painter):
    options = {"size": (64, 64), "steps": 2, "seed": 1}
    expected = painter.image("A fox", **options).pixels
    chunks = asyncio.run(listed(painter.aio.stream_image("A fox", **options)))
    for picture in (asyncio.run(painter.aio.image("A fox", **options)), chunks[-1].picture):
        np.testing.assert_allclose(picture.pixels, expected, atol=1e-5)


@pytest.mark.parametrize("source", [lambda *pieces: "".join(pieces), lambda *pieces: iter(pieces), written])
def test_long_speech_is_the_same_whole_or_live(speaker, source, monkeypatch):
    monkeypatch.setattr("omnihal.models.qwen3_tts.script.BASE_FRAMES", 3)
    monkeypatch.setattr("omnihal.models.qwen3_tts.script.FRAMES_PER_TOKEN", 1)
    monkeypatch.setattr("omnihal.speech.parts.SHORTEST", 12)
    monkeypatch.setattr("omnihal.speech.parts._LOOKBACK", 12)
    pieces = ("The ferry lea", "ves at nine. It is back by five. Mind", " the gap. Thank you.")
    options = {"seed": 1, "non_streaming_mode": False, "speed": 1.5}
    expected = speaker.speak("".join(pieces), **options)
    chunks = asyncio.run(listed(speaker.aio.stream_speech(source(*pieces), **options)))
    np.testing.assert_array_equal(np.concatenate([chunk.codes for chunk in chunks]), expected.codes)
    whole = asyncio.run(speaker.aio.speak(source(*pieces), **options))
    np.testing.assert_array_equal(whole.codes, expected.codes)
    assert len(whole.audio) == len(expected.audio)


def test_a_chats_stream_is_live_text_only_for_aio(painter, speaker):
    options = {"seed": 2, "max_frames": 5}
    expected = speaker.speak(painter.stream_text("Hi", max_tokens=8), **options)
    spoken = asyncio.run(speaker.aio.speak(painter.aio.stream_text("Hi", max_tokens=8), **options))
    np.testing.assert_allclose(spoken.audio, expected.audio, rtol=0, atol=TOLERANCES["waveform"])
    with pytest.raises(omnihal.InvalidRequest, match=r"use model\.aio"):
        speaker.speak(painter.aio.stream_text("Hi"))


def test_a_call_takes_over_a_clip_whose_first_caller_was_cancelled(monkeypatch):
    options = {"ref_audio": SHORT_CLIP, "ref_text": "Hi.", "max_frames": 2, "ignore_eos": True}
    asked, encode = threading.Event(), Engine.encode
    monkeypatch.setattr(Engine, "encode", lambda *given: encode(*given) if asked.is_set() else asked.set())

    async def main(model):
        first = asyncio.create_task(model.aio.speak("One.", **options))
        await asyncio.to_thread(asked.wait, 60)
        second = asyncio.create_task(model.aio.speak("Two.", **options))
        await asyncio.sleep(0.1)
        first.cancel()
        return await asyncio.wait_for(second, 60)

    with omnihal.load(BASE, **SMALL) as model:
        assert len(asyncio.run(main(model)).codes) == 2


@pytest.mark.parametrize("way", ["whole", "reading", "between reads", "break", "aclose", "another thread"])
def test_leaving_a_call_cancels_its_request(painter, monkeypatch, way):
    begun, cancelled, submit, cancel = threading.Event(), threading.Event(), Engine.submit, Engine.cancel
    monkeypatch.setattr(Engine, "submit", lambda *given: (submit(*given), begun.set()))
    monkeypatch.setattr(Engine, "cancel", lambda *given: (cancel(*given), cancelled.set()))

    async def main():
        kept = painter.aio.stream_text("Hi", **ENDLESS)

        async def call():
            if way == "whole":
                await painter.aio.generate("Hi", **ENDLESS)
            elif way == "break":
                async for _ in painter.aio.stream_text("Hi", **ENDLESS):
                    break
            elif way == "aclose":
                async with aclosing(kept):
                    await anext(kept)
            else:
                async for _ in kept:
                    await asyncio.sleep(60 if way == "between reads" else 0)

        task = asyncio.create_task(call())
        await asyncio.to_thread(begun.wait, 60)
        if way == "another thread":
            await asyncio.to_thread(kept.close)
            await task
        elif way not in ("break", "aclose"):
            await asyncio.sleep(0.02)
            task.cancel()
        assert await asyncio.to_thread(cancelled.wait, 30)

    asyncio.run(main())
    wait_idle(painter)


@pytest.mark.parametrize("call", ["speak", "stream_speech", "image", "stream_image"])
def test_cancelling_the_task_cancels_speech_and_pictures(painter, speaker, monkeypatch, call):
    begun, cancelled, submit, cancel = threading.Event(), threading.Event(), Engine.submit, Engine.cancel
    monkeypatch.setattr(Engine, "submit", lambda *given: (submit(*given), begun.set()))
    monkeypatch.setattr(Engine, "cancel", lambda *given: (cancel(*given), cancelled.set()))
    model = painter if "image" in call else speaker
    options = (
        {"size": (64, 64), "steps": 1000} if "image" in call else {"max_frames": 900, "ignore_eos": True}
    )

    async def main():
        work = getattr(model.aio, call)("Hi", **options)
        task = asyncio.create_task(listed(work) if "stream" in call else work)
        await asyncio.to_thread(begun.wait, 60)
        task.cancel()
        assert await asyncio.to_thread(cancelled.wait, 30)

    asyncio.run(main())
    wait_idle(model)


def test_an_endless_source_is_read_only_a_little_ahead_and_left_with_the_stream(speaker):
    count, left = itertools.count(), threading.Event()

    async def lines():
        try:
            while True:
                yield f"Line {next(count)}. "
        finally:
            left.set()

    async def main():
        async with aclosing(speaker.aio.stream_speech(lines(), ignore_eos=True)) as chunks:
            await anext(chunks), await anext(chunks)
        assert await asyncio.to_thread(left.wait, 30)

    asyncio.run(main())
    assert next(count) < 300
    wait_idle(speaker)


@pytest.mark.parametrize(
    ("prompt", "options"),
    [
        ("a" * 5000, {}),
        ([{"role": "user", "content": "a"}] * 100, {}),
        ("a", {"regex": "a"}),
        ("a", {"images": [b""]}),
    ],
    ids=["long", "chat", "grammar", "photo"],
)
def test_a_slow_check_leaves_the_event_loop_free(painter, monkeypatch, prompt, options):
    def refuse(*_):
        raise omnihal.InvalidRequest(threading.current_thread().name)

    monkeypatch.setattr(TextProcessor, "request", refuse)
    with pytest.raises(omnihal.InvalidRequest, match=r"^omnihal "):
        asyncio.run(painter.aio.generate(prompt, **options))


def test_closing_the_model_fails_the_calls_that_wait():
    async def silent():
        yield await asyncio.Event().wait()

    async def main():
        model = omnihal.load(CUSTOM_VOICE, **SMALL)
        call = asyncio.create_task(model.aio.speak(silent()))
        await asyncio.to_thread(model.close)
        await asyncio.wait_for(call, 30)

    with pytest.raises(omnihal.Error, match="closed"):
        asyncio.run(main())
