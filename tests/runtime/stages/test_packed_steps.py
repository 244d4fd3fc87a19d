"""Prompts share steps with each other and with decoding sequences, fairly, and no token changes."""

from dataclasses import replace

import pytest
import torch

from omnihal.models.text.decoder import TextDecoder
from omnihal.platforms import Kernel, open_platform
from omnihal.platforms.ops.attention import SELF_ATTENTION
from omnihal.platforms.ops.paged_batch import PagedBatch
from omnihal.runtime.errors import EngineError
from omnihal.runtime.kv.page_pool import PagePool
from tests.engines import drive, record_schedules
from tests.text_cases import smollm_folder

CPU = {"device": "cpu"}


@pytest.fixture
def schedules(monkeypatch):
    return record_schedules(monkeypatch)


def staggered(driver):
    """Each round's prompts arrive while the earlier ones decode."""
    outputs = {}
    for first, lengths in ((0, (5, 1, 19)), (3, (40, 2)), (5, (1,))):
        for id, length in enumerate(lengths, first):
            options = {"max_tokens": 6, "temperature": 0.05 * id, "repetition_penalty": 1.3, "seed": id}
            driver.engine.submit(id, driver.request([*range(id, id + length)], **options, ignore_eos=True))
        outputs |= {reply.id: reply for _ in range(2) for reply in driver.engine.step()}
    return {id: output.ids.tolist() for id, output in (outputs | driver.drain()).items()}


def test_packed_steps_give_the_tokens_of_runs_alone(target, schedules):
    with drive("tiny-text", CPU, max_batch=1, graphs=False, kernels="reference") as driver:
        alone = staggered(driver)
    schedules.clear()
    with drive("tiny-text", target, max_context=64) as driver:
        assert staggered(driver) == alone
        driver.assert_idle()
    assert schedules[0] == ([], {0: 5, 1: 1, 2: 19})
    assert any(len(decodes) == 3 and chunks for decodes, chunks in schedules)


@pytest.mark.heavy
def test_packed_steps_replay_where_their_attention_has_a_kernel(target, monkeypatch):
    platform = open_platform(**target)
    if not platform.info.graphs or platform.info.graph_rows or not platform.kernels("packed_attention"):
        pytest.skip("the platform captures no packed step")
    if platform.info.simulated:
        # A simulated card's class is made anew each time that it is opened.
        owner = next(each for each in type(platform).__mro__ if "kernels" in vars(each))
        monkeypatch.setattr(owner, "kernels", lambda self, op: [MASKED] * (op == "packed_attention"))
    with drive("tiny-text", CPU, max_batch=1, graphs=False) as driver:
        alone = staggered(driver)
    with drive("tiny-text", target, max_context=64, prefill_chunk=64) as driver:
        driver.engine.warm_up()
        monkeypatch.setattr(TextDecoder, "forward", lambda *_: pytest.fail("a step ran with no graph"))
        assert staggered(driver) == alone


@pytest.mark.slow
@pytest.mark.heavy
def test_a_real_model_gives_the_same_tokens_packed_alone_preempted_and_from_cached_pages(target, schedules):
    if open_platform(**target).info.simulated:
        pytest.skip("a real model is too slow in the simulator")
    questions = (
        "Name three rivers.",
        "What is 12 times 12?",
        "Write a haiku about snow.",
        "Why is the sky blue?",
    )

    def tokens(outputs):
        return [output.ids[:, 0].tolist() for output in outputs]

    with drive(smollm_folder(), target, max_batch=4, kv_tokens=192, prefill_chunk=64) as driver:
        requests = [
            driver.request(question, max_tokens=40, temperature=0.4 * seed, seed=seed, ignore_eos=True)
            for seed, question in enumerate(questions)
        ]
        unshared = [replace(request, cache_salt=b"%d" % index) for index, request in enumerate(requests)]
        alone = tokens(driver.run(request)[0] for request in unshared)
        assert driver.engine.stats().cached_tokens == 0
        assert tokens(driver.run(*requests)) == alone
        stats = driver.engine.stats()
    assert stats.preemptions and stats.cached_tokens
    assert any(decodes and chunks for decodes, chunks in schedules)


def test_a_short_chat_overtakes_a_long_prompt_which_still_moves_at_every_step(schedules):
    with drive("tiny-text", CPU) as driver:
        driver.engine.submit(0, driver.request([1] * 3000, max_tokens=1))
        driver.engine.step()
        driver.engine.submit(1, driver.request([2] * 20, max_tokens=10, ignore_eos=True))
        assert list(driver.drain()) == [1, 0]
    assert schedules[1] == ([], {0: 492, 1: 20})
    assert schedules[2:11] == [([1], {0: 32})] * 9


def test_short_chats_do_not_wait_for_a_long_prompt_that_begins_as_they_do(schedules):
    system = [1] * 32
    with drive("tiny-text", CPU) as driver:
        driver.engine.submit(0, driver.request(system + [2] * 3000, max_tokens=1))
        driver.engine.step()
        for id in (1, 2):
            driver.engine.submit(id, driver.request(system + [id + 2] * 8, max_tokens=1))
        assert list(driver.drain()) == [1, 2, 0]
    assert [sum(chunks.get(id, 0) for _, chunks in schedules) for id in (1, 2)] == [40, 8]


def test_short_prompts_cannot_starve_a_long_one(schedules):
    with drive("tiny-text", CPU, prefill_chunk=16) as driver:
        driver.run(*(driver.request([id] * (7 if id else 80), max_tokens=1) for id in range(20)))
    assert all(chunks[0] >= 8 for _, chunks in schedules[:9])


@pytest.mark.parametrize(("kind", "budget"), [({"streamed": True}, 32), ({"watched": True}, 96), ({}, 96)])
def test_a_stream_keeps_the_steps_short_however_many_prompts_wait(schedules, kind, budget):
    with drive("tiny-text", CPU) as driver:
        driver.engine.submit(9, replace(driver.request([9], max_tokens=4, ignore_eos=True), **kind))
        driver.engine.step()
        driver.run(*(driver.request([id] * 400, max_tokens=1) for id in range(3)))
    assert [sum(chunks.values()) for decodes, chunks in schedules if decodes] == [budget] * 3


def test_requests_are_admitted_in_the_order_that_they_are_due(schedules):
    with drive("tiny-text", CPU, max_batch=1) as driver:
        newcomer = driver.request([1], max_tokens=1)
        driver.run(replace(newcomer, slack=600), newcomer, replace(newcomer, slack=-60), newcomer)
    assert [id for _, chunks in schedules for id in chunks] == [2, 1, 3, 0]


def test_an_idle_engine_that_has_lost_a_page_says_so(monkeypatch):
    with drive("tiny-text", CPU) as driver:
        monkeypatch.setattr(PagePool, "release", lambda *_: None)
        with pytest.raises(EngineError, match="holds a request, a slot or a page"):
            driver.run(driver.request([1], max_tokens=1))


def masked_packed_attention(qkv, norms, rope, cache, packed):
    """A kernel in plain torch that reads no offset on the host: each token is a sequence of its own."""
    token = torch.arange(len(qkv), dtype=torch.int32, device=qkv.device)
    sequence = (token[:, None] >= packed.offsets[None, 1:]).sum(1)
    behind = packed.offsets[1:].index_select(0, sequence) - 1 - token
    lengths = (packed.lengths.index_select(0, sequence) - behind).clamp(min=1)
    batch = PagedBatch(packed.table.index_select(0, sequence), lengths, packed.write_at, [])
    return SELF_ATTENTION.reference(qkv, norms, rope, cache, batch)


MASKED = Kernel("planted", masked_packed_attention)
