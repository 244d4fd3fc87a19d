"""No stage of a speech model keeps another's work waiting for ever."""

import itertools

from omnihal.runtime.engine import urgency
from omnihal.runtime.stages.codec import steps
from tests.engines import drive
from tests.speech_cases import BASE, CUSTOM_VOICE

CPU = {"device": "cpu"}


def test_a_listener_that_has_run_dry_is_heard_beside_many_younger_whole_clips(monkeypatch):
    monkeypatch.setattr(urgency, "DRY_MARGIN", 1000)
    monkeypatch.setattr(steps, "LAUNCH_FRAMES", 16)  # Two streams' chunks.
    with drive(CUSTOM_VOICE, CPU, max_batch=4, max_context=256) as driver:
        engine, options = driver.engine, {"ignore_eos": True, "max_frames": 100}
        engine.submit(0, driver.request("Hi.", streamed=True, **options))
        heard = 0
        while heard < 15:
            heard += sum(len(output.ids) for output in engine.step())
        for id in range(1, 4):
            engine.submit(id, driver.request("Hi.", **options))
        heard += sum(len(output.ids) for _ in range(40) for output in engine.step())
    assert heard >= 15 + 24


def test_a_new_clip_is_encoded_while_prompts_keep_coming():
    with drive(BASE, CPU, max_context=256) as driver:
        engine, embedding = driver.engine, [0] * driver.pipeline.generator.shape.hidden
        request, ids = driver.request("Hi.", speaker_embedding=embedding, max_frames=50), itertools.count(1)
        engine.encode(0, driver.pipeline.encoder.example)
        answered = set()
        for _ in range(8):
            engine.submit(next(ids), request)
            answered |= {reply.id for reply in engine.step()}
    assert 0 in answered
