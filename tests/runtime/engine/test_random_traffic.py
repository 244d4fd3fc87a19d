"""Requests of every kind come, are fed and are cancelled at random, in a pool too small for them."""

import random
from collections import defaultdict
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from omnihal.models.protocols.speech import Clone
from omnihal.runtime.engine import loop
from omnihal.runtime.execution.snapshot_ring import StagingBuffers
from omnihal.runtime.messages import Adjustments, Encoded, Failure, Feed, Output, Request
from tests.engines import drive
from tests.image_cases import TINY, TOLERANCE
from tests.runtime.stages.test_drafts import guess_from, sometimes_wrong
from tests.runtime.stages.test_extra_outputs import PLAIN, assert_same, stand_ins  # noqa: F401
from tests.speech_cases import BASE

pytestmark = pytest.mark.heavy
SEEDS = range(2)


def text_requests(driver, dice):
    prefix = dice.choices(range(512), k=20)
    asked = {"logprobs": 2, "prompt_logprobs": 1, "hidden_states": True, "temperature": 0.5}
    for seed in range(7):
        request = driver.request(
            prefix[: dice.choice([0, 0, 20])] + dice.choices(range(512), k=dice.randint(1, 14)),
            streamed=dice.random() < 0.5,
            max_tokens=1 + 6 * seed,
            repetition_penalty=dice.choice([1, 1.5]),
            seed=seed,
            **{name: value for name, value in asked.items() if dice.random() < 0.5},
        )
        grammar = "fragile" if seed == 1 else "cycle" if seed % 2 else None
        adjustments = Adjustments(0.5, -0.25, {seed: 1.0}) if seed % 3 == 0 else None
        stop_ids = frozenset(dice.sample(range(512), 2))
        yield replace(request, grammar=grammar, stop_ids=stop_ids, adjustments=adjustments)


def speech_requests(driver, dice):
    processor, context = driver.processor, driver.engine.ready.limits.max_context
    shape = driver.pipeline.generator.shape
    for seed in range(4):
        numbers = np.random.default_rng(dice.randrange(2))
        embedding = numbers.standard_normal(shape.hidden, np.float32)
        codes = numbers.integers(8, size=(3, shape.output_width))
        options = {"seed": seed, "max_frames": dice.randint(1, 10), "ignore_eos": dice.random() < 0.7}
        options |= dice.choice([{}, {"logprobs": 1}, {"hidden_states": True}])
        clone = Clone(embedding, codes, dice.choice([None, "a"]))
        yield processor.request("Bus 12, then 7.", options, context, dice.random() < 0.5, clone)


def picture_requests(driver):
    """No two pictures fit in the pool together, and not all the chats."""
    photo = Image.linear_gradient("L")
    for seed, (think, scale) in enumerate([(True, 4), (False, 4), (True, 1)]):
        drawing = driver.drawing("A fox.", size=(64, 32), steps=2, think=think, cfg_scale=scale, seed=seed)
        yield replace(drawing, thought=replace(drawing.thought, max_outputs=5)) if think else drawing
        yield driver.request("What is it?", think, images=[photo] * seed, max_tokens=6, temperature=0)


def run_traffic(driver, requests, dice, first_id):
    """Gives the replies of the requests that were not cancelled, by their index."""
    engine, replies, cancelled = driver.engine, defaultdict(list), set()
    unsent, unfed = list(enumerate(requests, first_id)), {}
    for turn in range(20_000):
        if not (unsent or unfed or engine.loop.requests or engine.busy):
            break
        roll, results = dice.random(), []
        if unsent and roll < 0.2:
            id, request = unsent.pop()
            if isinstance(request, Request) and request.streamed_text.size and dice.random() < 0.6:
                unfed[id] = request.streamed_text, request.max_outputs
                request = replace(request, streamed_text=request.streamed_text[:0], live=True)
            engine.submit(id, request)
        elif unfed and roll < 0.26:
            id, count = dice.choice(list(unfed)), dice.randint(1, 4)
            streamed_text, most = unfed.pop(id)
            if count < len(streamed_text):
                unfed[id] = streamed_text[count:], most
            engine.feed(Feed(id, streamed_text[:count], None if id in unfed else most))
        elif 0.3 < roll < 0.305 and engine.loop.requests:
            cancelled.add(id := dice.choice(sorted(engine.loop.requests)))
            engine.cancel(id)
        elif 0.4 < roll < 0.41 and driver.pipeline.encoder and unsent:
            engine.encode(-first_id - turn, driver.pipeline.encoder.example)
        elif 0.5 < roll < 0.52:
            results = engine.settle()
        elif engine.busy or unfed:
            results = engine.step()
        else:
            assert not engine.loop.requests, "the engine rests while it has work"
        for reply in results:
            if not isinstance(reply, Encoded):
                assert reply.id not in cancelled
                replies[reply.id].append(reply)
    driver.assert_idle()
    return {i: replies[first_id + i] for i in range(len(requests)) if first_id + i not in cancelled}


@pytest.mark.parametrize(
    ("model", "make", "room"),
    [
        ("tiny-text", text_requests, {"max_batch": 4, "kv_tokens": 96}),
        ("tiny-text", text_requests, {"max_batch": 4, "kv_tokens": 96, "draft": "tiny-text"}),
        (BASE, speech_requests, {"max_batch": 2, "kv_tokens": 80}),
        (
            "tiny-text",
            text_requests,
            {"max_batch": 4, "kv_tokens": 80, "draft": "ngram", "host_kv_tokens": 192},
        ),
    ],
    ids=["text", "draft-model", "speech", "ngram-and-host-tier"],
)
def test_each_request_gives_what_it_gives_alone(target, monkeypatch, model, make, room):
    with drive(model, {"device": "cpu"}, **PLAIN) as driver:
        requests = list(make(driver, random.Random(SEEDS[0])))
        alone = [driver.run(request)[0] for request in requests]
    if room.get("draft") == "ngram":  # Random weights seldom repeat themselves.
        guess_from(monkeypatch, requests, alone, sometimes_wrong())
    monkeypatch.setattr(loop, "PAUSE_SECONDS", 0)
    with drive(model, target, prefill_chunk=9, **room) as driver:
        for seed in SEEDS:
            dice = random.Random(seed)
            monkeypatch.setattr(StagingBuffers, "has_completed", lambda self, dice=dice: dice.random() < 0.2)
            for index, parts in run_traffic(driver, requests, dice, 1 + 100_000 * seed).items():
                twin = alone[index]
                if isinstance(twin, Failure):
                    assert str(parts[-1].error) == str(twin.error)
                    continue
                output = Output.join(parts)
                assert output.finish_reason == twin.finish_reason
                assert_same([output], [twin])
                if twin.signal is not None:
                    np.testing.assert_allclose(output.signal, twin.signal, atol=1e-4)
        stats = driver.engine.stats()
        assert stats.preemptions > 0
        assert (0 < stats.accepted_tokens < stats.drafted_tokens) == ("draft" in room)
        assert (stats.restored_tokens > 0) == ("host_kv_tokens" in room)


@pytest.mark.parametrize("host", [0, 800])
def test_pictures_thoughts_and_photos_give_what_they_give_alone_between_sleeps(monkeypatch, host):
    with drive(TINY, {"device": "cpu"}, **PLAIN, max_context=512) as driver:
        requests = list(picture_requests(driver))
        alone = [driver.run(request)[0] for request in requests]
    with drive(
        TINY, {"device": "cpu"}, prefill_chunk=48, max_batch=3, kv_tokens=400, host_kv_tokens=host
    ) as driver:
        for seed in range(3 if host else 6):
            dice = random.Random(seed)
            monkeypatch.setattr(StagingBuffers, "has_completed", lambda self, dice=dice: dice.random() < 0.2)
            for index, parts in run_traffic(driver, requests, dice, 1 + 100_000 * seed).items():
                if isinstance(twin := alone[index], Output):
                    assert Output.join(parts).ids.tolist() == twin.ids.tolist()
                    continue
                assert [(part.stage, part.ids) for part in parts] == [(part.stage, part.ids) for part in twin]
                np.testing.assert_allclose(parts[-1].sample, twin[-1].sample, atol=TOLERANCE["image_atol"])
            assert driver.engine.sleep(1 + seed % 2) == []
            driver.engine.wake()
        assert (driver.engine.stats().restored_tokens > 0) == bool(host)
