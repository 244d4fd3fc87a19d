"""Banned ids, a least length and min_p, alone and beside requests that ask for none of them."""

from dataclasses import replace

import numpy as np
import pytest

from omnihal.runtime.errors import InvalidRequest
from omnihal.runtime.messages import Sampling
from tests.engines import drive

pytestmark = pytest.mark.heavy


@pytest.fixture(scope="module")
def driver(target):
    with drive("tiny-text", target) as driver:
        yield driver


def ids(driver, *requests):
    return [output.ids[:, 0].tolist() for output in driver.run(*requests)]


def test_a_banned_id_gives_way_to_the_next_likeliest(driver):
    plain = driver.request([1, 2, 3], max_tokens=8, temperature=0, logprobs=2)
    (output,) = driver.run(plain)
    best, second = output.extras.logprobs[0].top
    always, at_first, beside = ids(
        driver, replace(plain, banned=((best,),)), replace(plain, banned_first=frozenset([best])), plain
    )
    assert always[0] == at_first[0] == second and best not in always
    assert beside == output.ids[:, 0].tolist()


def test_a_banned_run_is_never_completed_even_from_the_prompt(driver):
    plain = driver.request([1, 2, 3], max_tokens=8, temperature=0)
    (free,) = ids(driver, plain)
    runs = [(2, 3, free[0]), (3, *free[:4]), (9, free[0])]
    from_prompt, later, unmet = ids(driver, *(replace(plain, banned=(run,)) for run in runs))
    assert from_prompt[0] != free[0]
    assert later[:3] == free[:3] and later[3] != free[3]
    assert unmet == free


def test_no_stop_comes_before_the_least_length(driver):
    eager = replace(driver.request([1, 2, 3], max_tokens=9, temperature=0), stop_ids=frozenset(range(1, 512)))
    (held,) = ids(driver, replace(eager, min_outputs=5))
    assert held[:5] == [0] * 5 and held[-1] != 0
    driver.assert_idle()


def test_banning_every_id_is_an_error(driver):
    request = replace(driver.request([1]), banned=tuple((id,) for id in range(512)))
    with pytest.raises(InvalidRequest, match="every token"):
        driver.engine.submit(0, request)
    driver.engine.cancel(0)


def test_min_p_keeps_the_ids_that_are_likely_enough_after_top_p(driver):
    base = driver.request([1, 2, 3], max_tokens=1, logprobs=20)
    top = driver.run(base)[0].extras.logprobs[0].top
    ranked, gaps = list(top), np.array(list(top.values())) - max(top.values())
    temperature = -float(gaps[5])  # So that the six likeliest have similar shares.
    min_p = float(np.exp((gaps[2] + gaps[3]) / 2 / temperature))
    shares = np.exp(gaps[:6] / temperature) / np.exp(gaps[:6] / temperature).sum()

    def seen(**settings):
        sampling = (Sampling(temperature, min_p=min_p, **settings),)
        return {id for (id,) in ids(driver, *(replace(base, sampling=sampling, seed=n) for n in range(24)))}

    assert seen() == set(ranked[:3])
    assert seen(top_k=6, top_p=float(shares[:2].sum()) + 0.01) == set(ranked[:3])
    assert seen(top_k=6, top_p=float(shares[:2].sum()) - 0.01) == set(ranked[:2])


def test_only_requests_with_one_salt_share_pages(driver):
    request, before = driver.request(list(range(200, 240)), max_tokens=1), driver.engine.stats().cached_tokens
    for salt, cached in [(b"", 0), (b"a", 0), (b"b", 0), (b"a", 32)]:
        driver.run(replace(request, cache_salt=salt))
        assert driver.engine.stats().cached_tokens - before == cached
