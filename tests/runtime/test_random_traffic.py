"""Requests of every kind come, are fed and are cancelled at random, in a pool too small for them."""

import random
from collections import defaultdict
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from omnihal.models.qwen3_tts.front_end import Clone
from omnihal.runtime import engine as engine_module
from omnihal.runtime.messages import Encoded, Failure, Feed, Output, Request
from omnihal.runtime.snapshot_ring import Lease
from tests.engines import drive
from tests.image_cases import TINY, TOLERANCE
from tests.runtime.test_readings import PLAIN, assert_same, stand_ins  # noqa: F401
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
        yield replace(request, grammar=grammar, stop_ids=frozenset(dice.sample(range(512), 2)))


def speech_requests(driver, dice):
    front_end, context = driver.front_end, driver.engine.ready.limits.max_context
    shape = driver.engine._stages.generator.steps._model.shape
    for seed in range(4):
        numbers = np.random.default_rng(dice.randrange(2))
        embedding = numbers.standard_normal(shape.hidden, np.float32)
        codes = numbers.integers(8, size=(3, shape.output_width))
        options = {"seed": seed, "max_frames": dice.randint(1, 10), "ignore_eos": dice.random() < 0.7}
        options |= dice.choice([{}, {"logprobs": 1}, {"hidden_states": True}])
        clone = Clone(embedding, codes, dice.choice([None, "a"]))
        yield front_end.request("Bus 12, then 7.", options, context, dice.random() < 0.5, clone)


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
        if not (unsent or unfed or engine._open or engine.busy):
            break
        roll, results = dice.random(), []
        if unsent and roll < 0.2:
            id, request = unsent.pop()
            if isinstance(request, Request) and request.cues.size and dice.random() < 0.6:
                unfed[id] = request.cues, request.max_outputs
                request = replace(request, cues=request.cues[:0], live=True)
            engine.submit(id, request)
        elif unfed and roll < 0.26:
            id, count = dice.choice(list(unfed)), dice.randint(1, 4)
            cues, most = unfed.pop(id)
            if count < len(cues):
                unfed[id] = cues[count:], most
            engine.feed(Feed(id, cues[:count], None if id in unfed else most))
        elif 0.3 < roll < 0.305 and engine._open:
            cancelled.add(id := dice.choice(sorted(engine._open)))
            engine.cancel(id)
        elif 0.4 < roll < 0.41 and engine._stages.encoder and unsent:
            engine.encode(-first_id - turn, engine._stages.encoder._encoder.example)
        elif 0.5 < roll < 0.52:
            results = engine.settle()
        elif engine.busy or unfed:
            results = engine.step()
        else:
            assert not engine._open, "the engine rests while it has work"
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
        (BASE, speech_requests, {"max_batch": 2, "kv_tokens": 80}),
    ],
    ids=["text", "speech"],
)
def test_each_request_gives_what_it_gives_alone(target, monkeypatch, model, make, room):
    with drive(model, {"device": "cpu"}, **PLAIN) as driver:
        requests = list(make(driver, random.Random(SEEDS[0])))
        alone = [driver.run(request)[0] for request in requests]
    monkeypatch.setattr(engine_module, "PAUSE_SECONDS", 0)
    with drive(model, target, prefill_chunk=9, **room) as driver:
        for seed in SEEDS:
            dice = random.Random(seed)
            monkeypatch.setattr(Lease, "has_landed", lambda self, dice=dice: dice.random() < 0.2)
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
        assert driver.engine.stats().preemptions > 0


def test_pictures_thoughts_and_photos_give_what_they_give_alone_between_sleeps(monkeypatch):
    with drive(TINY, {"device": "cpu"}, **PLAIN, max_context=512) as driver:
        requests = list(picture_requests(driver))
        alone = [driver.run(request)[0] for request in requests]
    with drive(TINY, {"device": "cpu"}, prefill_chunk=48, max_batch=3, kv_tokens=400) as driver:
        for seed in range(6):
            dice = random.Random(seed)
            monkeypatch.setattr(Lease, "has_landed", lambda self, dice=dice: dice.random() < 0.2)
            for index, parts in run_traffic(driver, requests, dice, 1 + 100_000 * seed).items():
                if isinstance(twin := alone[index], Output):
                    assert Output.join(parts).ids.tolist() == twin.ids.tolist()
                    continue
                assert [(part.stage, part.ids) for part in parts] == [(part.stage, part.ids) for part in twin]
                np.testing.assert_allclose(parts[-1].sample, twin[-1].sample, atol=TOLERANCE["image_atol"])
            assert driver.engine.sleep(1 + seed % 2) == []
            driver.engine.wake()
