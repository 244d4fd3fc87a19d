"""Pictures beside other work: their pages, their turns, and their failures."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image

from omnihal.models.sensenova.denoiser import Denoiser
from omnihal.platforms import Kernel, open_platform
from omnihal.platforms.ops.attention import PAGED_ATTENTION
from omnihal.runtime.diffusion_request import Progress
from omnihal.runtime.engine.urgency import TURNS
from omnihal.runtime.execution.graph_registry import GraphRegistry
from omnihal.runtime.messages import Failure, Output
from omnihal.runtime.stages.diffusion import stage as diffusion
from tests.engines import drive, forbid_waits_in_launches, record_schedules
from tests.image_cases import CASES, SMALL, TINY, TOLERANCE, assert_picture, call_of, draws

CPU = {"device": "cpu"}


def request_for(driver, name):
    prompt, options = call_of(CASES[name])
    return (driver.drawing if draws(CASES[name]) else driver.request)(prompt, **options)


def check(name, result):
    if isinstance(result, Output):
        assert result.ids[:, 0].tolist() == CASES[name]["expected"]["token_ids"]
    else:
        assert_picture(CASES[name], result[-1].sample)


def spy(monkeypatch, owner, name, note):
    method = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *arguments: (note(*arguments[1:]), method(*arguments))[1])


@pytest.mark.parametrize(
    "settings",
    [{}, {"overlap": False, "prefix_cache": False}, {"kv_tokens": 1040, "max_batch": 2, "prefill_chunk": 48}],
    ids=["default", "plain", "crowded"],
)
def test_requests_of_every_kind_at_once_give_their_goldens(settings):
    names = ["t2i_think", "t2t", "edit_think", "i2t", "t2i_think_im_end", "edit_one_image", "t2t_history"]
    with drive(TINY, CPU, **{"max_context": 1024, "kv_tokens": 4096} | settings) as driver:
        for name, result in zip(names, driver.run(*(request_for(driver, n) for n in names)), strict=True):
            check(name, result)
        driver.assert_idle()


@pytest.mark.parametrize("prefix_cache", [True, False])
def test_denoising_reuses_the_thoughts_pages_and_runs_its_branches_as_one_batch(prefix_cache, monkeypatch):
    schedules, batches = record_schedules(monkeypatch), []
    spy(
        monkeypatch, Denoiser, "forward", lambda x, positions, caches, batch: batches.append(len(batch.table))
    )
    with drive(TINY, CPU, **SMALL, prefix_cache=prefix_cache) as driver:
        drawing = request_for(driver, "t2i_think")
        (replies,) = driver.run(drawing)
    prompt, after_thought, unprompted = (chunks[0] for _, chunks in schedules if chunks)
    assert (prompt, unprompted) == tuple(map(len, drawing.prefixes))
    assert after_thought <= 16 + len(drawing.thought.suffix)
    assert batches == [2] * 6
    assert [reply.stage for reply in replies] == ["think"] * 19 + ["prefill"] + ["denoise"] * 6


def test_a_seed_gives_the_very_same_pixels_whatever_came_before():
    with drive(TINY, CPU, **SMALL, dtype="bfloat16") as driver:
        names = ("t2i_cfg", "t2i_think", "t2i_zero_star", "t2i_cfg")
        first, *_, again = driver.run(*(request_for(driver, name) for name in names))
    assert np.array_equal(first[-1].sample, again[-1].sample)


def test_thoughts_decode_in_one_batch(monkeypatch):
    schedules = record_schedules(monkeypatch)
    with drive(TINY, CPU, **SMALL) as driver:
        driver.run(*(request_for(driver, name) for name in ("t2i_think", "t2i_think_im_end", "t2t")))
    assert max(len(decodes) for decodes, _ in schedules) == 3


def test_small_pictures_of_one_size_share_their_steps_and_keep_their_pixels(monkeypatch):
    branches = []
    spy(
        monkeypatch,
        Denoiser,
        "forward",
        lambda x, positions, caches, batch: branches.append(len(batch.table)),
    )
    with drive(TINY, CPU, max_context=512, kv_tokens=4096) as driver:
        requests = [
            driver.drawing(
                f"{seed} foxes.",
                size=(64, height),
                steps=3 + seed,
                cfg_scale=1 + seed % 2,
                seed=seed,
                previews=1,
            )
            for seed, height in enumerate((32, 32, 32, 64))
        ]
        alone = [driver.run(request)[0] for request in requests]
        branches.clear()
        together = driver.run(*requests)
        driver.assert_idle()
    assert max(branches) == 4 and branches[-6:] == [2] * 6
    for replies, expected in zip(together, alone, strict=True):
        for reply, twin in zip(replies, expected, strict=True):
            assert (reply.step, reply.sample is None) == (twin.step, twin.sample is None)
            if reply.sample is not None:
                np.testing.assert_allclose(reply.sample, twin.sample, atol=TOLERANCE["image_atol"])


@pytest.mark.heavy
def test_a_small_pictures_steps_replay_where_attention_has_a_kernel(target, monkeypatch):
    platform = open_platform(**target)
    if not platform.info.graphs or platform.info.graph_rows:
        pytest.skip("the platform captures no step of this size")
    if platform.info.simulated:
        kernel = Kernel("planted", PAGED_ATTENTION.reference, follows_length=True)
        monkeypatch.setattr(type(platform), "kernels", lambda self, op: [kernel] * (op == "paged_attention"))
    with drive(TINY, target, max_context=384, kv_tokens=768) as driver:
        check("t2i_cfg", *driver.run(request_for(driver, "t2i_cfg")))
        monkeypatch.setattr(Denoiser, "forward", lambda *_: pytest.fail("a step ran with no graph"))
        check("t2i_cfg", *driver.run(request_for(driver, "t2i_cfg")))


def test_chat_and_denoising_take_turns():
    with drive(TINY, CPU, **SMALL) as driver:
        engine, order = driver.engine, ""
        engine.submit(0, driver.drawing("A fox.", size=(32, 32), steps=8))
        engine.submit(1, driver.request("Hi", True, max_tokens=100, ignore_eos=True))
        while engine.busy:
            order += "".join("t" if reply.id else "D" * (reply.stage == "denoise") for reply in engine.step())
    assert order.strip("t") == ("t" * TURNS).join("D" * 8) and order.endswith("t")


def test_a_chat_that_fits_beside_no_picture_waits_for_one_and_not_for_all():
    with drive(TINY, CPU, max_context=400, kv_tokens=400) as driver:
        engine, picture = driver.engine, driver.drawing("A fox.", size=(32, 32), steps=2)
        for id, request in enumerate([picture, picture, picture, driver.request("Hi " * 30, max_tokens=2)]):
            engine.submit(id, request)
        assert list(driver.drain()) == [0, 3, 1, 2]


def test_two_images_of_one_size_share_no_page():
    with drive(TINY, CPU, **SMALL) as driver:
        red, blue = (
            driver.request("What is it?", images=[Image.new("RGB", (256, 256), colour)], hidden_states=False)
            for colour in ("red", "blue")
        )
        driver.run(replace(red, max_outputs=1), replace(blue, max_outputs=1))
        assert driver.engine.stats().cached_tokens == 0
        driver.run(replace(blue, max_outputs=1))
        assert driver.engine.stats().cached_tokens >= 64


def test_cancelling_at_any_point_returns_every_page_and_spares_the_others():
    chance, names = random.Random(0), ["t2i_think_im_end", "t2i_zero_star", "t2i_think"]
    with drive(TINY, CPU, max_context=512, kv_tokens=800) as driver:
        engine = driver.engine
        for _ in range(12):
            chance.shuffle(names)
            for id, name in enumerate(names):
                engine.submit(id, request_for(driver, name))
            early = [reply for _ in range(chance.randrange(90)) for reply in engine.step()]
            engine.cancel(victim := chance.randrange(3))
            results = driver.drain() | {r.id: [r] for r in early if r.done}
            for id in {0, 1, 2} - {victim}:
                check(names[id], results[id])
            driver.assert_idle()


@pytest.mark.heavy
def test_a_request_that_runs_out_of_memory_fails_alone(target, monkeypatch):
    predict = Denoiser.predict

    def greedy(self, hidden, shape):
        if shape[1] == 128:
            torch.empty(2**46, device=hidden.device)
        return predict(self, hidden, shape)

    monkeypatch.setattr(Denoiser, "predict", greedy)
    with drive(TINY, target, **SMALL) as driver:
        large = driver.drawing("A fox.", size=(128, 128))
        failure, chat, picture = driver.run(large, request_for(driver, "t2t"), request_for(driver, "t2i_cfg"))
        assert isinstance(failure, Failure) and "memory" in str(failure.error).lower()
        check("t2t", chat)
        check("t2i_cfg", picture)
        driver.assert_idle()


@pytest.fixture
def noise_maker(monkeypatch):
    executor = ThreadPoolExecutor(1)
    monkeypatch.setattr(diffusion, "ThreadPoolExecutor", lambda *_: executor)
    return executor


def test_a_picture_needs_no_living_main_thread(noise_maker):
    with drive(TINY, CPU, **SMALL) as driver:
        noise_maker.shutdown()  # As the main thread's end does.
        check("t2i_cfg", *driver.run(request_for(driver, "t2i_cfg")))


def test_no_noise_is_made_for_a_picture_that_was_cancelled_in_time(monkeypatch, noise_maker):
    seeds, held, randn = [], threading.Event(), torch.randn
    with drive(TINY, CPU, **SMALL) as driver:
        monkeypatch.setattr(
            torch, "randn", lambda *a, **k: (seeds.append(k["generator"].initial_seed()), randn(*a, **k))[1]
        )
        noise_maker.submit(held.wait)
        driver.engine.submit(0, driver.drawing("A fox.", size=(32, 32), seed=1))
        driver.engine.cancel(0)
        held.set()
        driver.run(driver.drawing("A fox.", size=(32, 32), steps=1, seed=2))
    assert seeds == [2]


def test_a_size_that_cannot_fit_is_refused_before_any_work():
    with drive(TINY, CPU, **SMALL) as driver:
        scheduler = driver.engine.loop.stages.generator.scheduler
        scheduler.limits = replace(scheduler.limits, spare_bytes=2**20)
        with pytest.raises(ValueError, match="the device has 1 MiB beside the weights"):
            driver.engine.submit(0, driver.drawing("A fox.", size=(1024, 1024)))
        driver.engine.cancel(0)
        check("t2i_cfg", *driver.run(request_for(driver, "t2i_cfg")))


def test_a_result_that_is_not_finite_is_an_error():
    with drive(TINY, CPU, **SMALL) as driver:
        driver.pipeline.diffusion.head.second.bias[0] = torch.inf
        (failure,) = driver.run(driver.drawing("A fox.", size=(32, 32), steps=2))
        assert "NaN or infinite" in str(failure.error)
        check("t2t", *driver.run(request_for(driver, "t2t")))


@pytest.mark.heavy
def test_after_warm_up_no_drawing_captures_chooses_a_kernel_or_waits(target, monkeypatch):
    with drive(TINY, target, max_batch=1, max_context=700, kv_tokens=1100, prefill_chunk=64) as driver:
        driver.engine.warm_up()
        settled = driver.engine.kernels()
        monkeypatch.setattr(GraphRegistry, "capture", lambda *_: pytest.fail("a request captured a graph"))
        if driver.engine.ready.platform.simulated:
            forbid_waits_in_launches(monkeypatch)
        for name in ("edit_think", "i2t"):
            check(name, *driver.run(request_for(driver, name)))
        assert driver.engine.kernels() == settled


def test_previews_change_nothing():
    with drive(TINY, CPU, **SMALL) as driver:
        prompt, options = call_of(CASES["t2i_cfg"])
        (replies,) = driver.run(driver.drawing(prompt, **options, previews=2))
    shown = [reply for reply in replies if isinstance(reply, Progress) and reply.sample is not None]
    assert [(reply.step, reply.done) for reply in shown] == [(2, False), (4, False), (6, True)]
    assert not np.array_equal(shown[0].sample, shown[1].sample)
    check("t2i_cfg", replies)
