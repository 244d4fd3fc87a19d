"""An encoder-decoder model on the engine. Every fast path gives the outputs of a plain run alone."""

from dataclasses import replace

import numpy as np
import pytest

import omnihal
from omnihal.models.whisper.rules import CHANCE, DETECT, TOKEN, prompt_rows
from omnihal.runtime.messages import Request
from omnihal.runtime.tokens import Tokens
from tests.engines import drive

CPU = {"device": "cpu", "simulate": False}
SOURCE_TOKENS = 352


def request(seed, prompt=1, outputs=6):
    source = np.random.default_rng(seed).normal(0, 3, (700, 128)).astype(np.float32) + seed
    rows = prompt_rows(range(prompt), [DETECT, 7], timestamps=bool(seed % 2))
    return Request(Tokens.causal(rows), outputs, source=source)


REQUESTS = [request(0, 17, 20), request(1, 17, 20), request(2)]
"""The first two have a full page of equal tokens."""


@pytest.fixture(scope="module")
def plain():
    settings = {"kernels": "reference", "graphs": False, "overlap": False, "prefix_cache": False}
    with drive("tiny-whisper", CPU, **settings) as driver:
        return [driver.run(each)[0].ids for each in REQUESTS]


def assert_same(outputs, expected):
    for output, rows in zip(outputs, expected, strict=True):
        assert output.ids[:, TOKEN].tolist() == rows[:, TOKEN].tolist()
        np.testing.assert_allclose(output.ids[:, CHANCE], rows[:, CHANCE], rtol=1e-4)


@pytest.mark.heavy
def test_a_golden_batch_of_sources_is_encoded_together_and_decoded_in_graphs(target, plain):
    with drive("tiny-whisper", target, prefill_chunk=700, max_batch=4) as driver:
        assert_same(driver.run(*REQUESTS), plain)
        driver.assert_idle()
        assert not (driver.engine.graphs.enabled and driver.engine.stats().eager_decode_steps)


def test_equal_prompts_with_other_sources_share_no_page(plain):
    other = replace(REQUESTS[0], source=REQUESTS[2].source)
    with drive("tiny-whisper", CPU) as driver:
        (before,) = driver.run(other)
        assert not np.allclose(before.ids[:, CHANCE], plain[0][:, CHANCE], rtol=1e-3)
        assert_same(driver.run(REQUESTS[0]), plain[:1])
        assert driver.engine.stats().cached_tokens == 0


def test_a_preempted_sequence_is_encoded_again(plain):
    with drive("tiny-whisper", CPU, kv_tokens=2 * SOURCE_TOKENS + 5 * 16, prefill_chunk=8) as driver:
        assert_same(driver.run(*REQUESTS), plain)
        assert driver.engine.stats().preemptions
        driver.assert_idle()


def test_a_request_cancelled_at_any_step_gives_its_pages_back(plain):
    with drive("tiny-whisper", CPU) as driver:
        for steps in range(4):
            driver.engine.submit(8, REQUESTS[2])
            driver.engine.submit(9, REQUESTS[0])
            for _ in range(steps):
                driver.engine.step()
            driver.engine.cancel(9)
            assert_same([driver.drain()[8]], plain[2:])
            driver.assert_idle()


def test_a_pool_too_small_for_one_source_is_refused():
    with pytest.raises(omnihal.InvalidRequest, match="output alone takes 352; raise it to 400"):
        omnihal.load("tiny-whisper", device="cpu", random_weights=True, kv_tokens=256)
