"""Any thread may close a stream, as a voice agent does when its user interrupts."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import omnihal
from omnihal.runtime.engine.engine import Engine
from tests.image_cases import TINY
from tests.servers import wait_until
from tests.speech_cases import CUSTOM_VOICE


@pytest.fixture(scope="module")
def models():
    small = {"device": "cpu", "max_batch": 1, "max_context": 1024, "kernels": "reference", "graphs": False}
    with omnihal.load(TINY, **small) as painter, omnihal.load(CUSTOM_VOICE, **small) as speaker:
        yield {"text": painter, "image": painter, "speech": speaker, "live": speaker}


@pytest.mark.parametrize("kind", ["text", "image", "speech", "live"])
def test_a_close_ends_the_loop_of_a_reader_that_is_waiting(models, monkeypatch, kind):
    model, submit = models[kind], Engine.submit
    waiting, go = threading.Event(), threading.Event()

    def held(*arguments):
        waiting.set()
        go.wait(60)
        submit(*arguments)

    def words():
        waiting.set()
        go.wait(60)
        yield "Hello."

    monkeypatch.setattr(Engine, "submit", held)
    stream = {
        "text": lambda: model.stream_text("Hi", max_tokens=500, ignore_eos=True),
        "image": lambda: model.stream_image("A fox", size=(64, 64), steps=500),
        "speech": lambda: model.stream_speech("Hello.", ignore_eos=True),
        "live": lambda: model.stream_speech(words()),
    }[kind]()
    with ThreadPoolExecutor() as pool:
        try:
            chunks = pool.submit(list, stream)
            assert waiting.wait(60)
            stream.close()
            assert chunks.result(30) == []
        finally:
            go.set()
    wait_until(lambda: (now := model.stats()).running == 0 and now.free_pages == now.total_pages)
    assert list(stream) == []
