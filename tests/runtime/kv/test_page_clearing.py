"""A kernel that reads whole pages gives the reference's results, whatever the pages held before."""

from contextlib import contextmanager

import numpy as np
import pytest
import torch

from omnihal.platforms import Kernel, open_platform
from omnihal.platforms.ops import OPS
from omnihal.runtime.layers.pipeline import AttentionShape
from omnihal.runtime.stages.drafts.lookup import Lookup
from tests.engines import drive

pytestmark = pytest.mark.heavy


def reading_whole_pages(q, cache, batch):
    """The reference, plus zero times every value in each sequence's last page."""
    last = batch.table.gather(1, ((batch.lengths - 1) // cache.values.shape[1]).long()[:, None])[:, 0]
    nothing = (cache.values.index_select(0, last) * 0).flatten(1).sum(1)
    result = OPS["paged_attention"].reference(q, cache, batch)
    return (result.view(len(last), -1) + nothing[:, None]).view(result.shape)


@pytest.fixture
def engine(target, monkeypatch):
    """Opens an engine with that kernel. Gives it, and a function that fills every cache with NaN."""
    kernel = Kernel("whole pages", reading_whole_pages, whole_pages_from=1)
    offered = {"paged_attention": (kernel,)}
    monkeypatch.setattr(type(open_platform(**target)), "kernels", lambda self, op: offered.get(op, ()))
    caches, allocate = [], AttentionShape.allocate

    def recording(*arguments):
        made = allocate(*arguments)
        caches.extend(made)
        return made

    def spoil():
        for cache in caches:
            cache.values.fill_(torch.nan)

    @contextmanager
    def opened(model, **settings):
        caches.clear()
        with drive(
            model, target, **{"graphs": False, "kv_tokens": 1024, "max_batch": 2} | settings
        ) as driver:
            yield driver, spoil

    monkeypatch.setattr(AttentionShape, "allocate", recording)
    return opened


def test_text_survives_nan_in_free_pages_and_keeps_shared_ones(engine):
    def run(**settings):
        with engine("tiny-text", **settings) as (driver, spoil):
            spoil()
            requests = [driver.request([*range(20), last], max_tokens=14) for last in (1, 2)]
            outputs = driver.run(*requests)
            assert driver.engine.stats().cached_tokens == 16
        return [output.ids.tolist() for output in outputs]

    assert run(graphs=True) == run(kernels="reference")


def test_speech_survives_nan_left_in_the_talker_the_predictor_and_the_codec(engine):
    with engine("tiny-speech", prefix_cache=False) as (driver, spoil):
        request = driver.request("Hi.", True, max_frames=3, ignore_eos=True, seed=1)
        (first,) = driver.run(request)
        spoil()
        (second,) = driver.run(request)
    np.testing.assert_array_equal(second.ids, first.ids)
    np.testing.assert_array_equal(second.signal, first.signal)


def test_a_picture_survives_nan_in_free_pages(engine):
    with engine("tiny-image", prefix_cache=False, kv_tokens=8192) as (driver, spoil):
        request = driver.drawing("A cat.", size=(32, 32), steps=1, seed=1)
        spoil()
        (replies,) = driver.run(request)
    assert np.isfinite(replies[-1].sample).all()


def test_text_survives_the_nan_that_a_wrong_draft_leaves_past_its_end(engine, monkeypatch):
    poison = 500
    monkeypatch.setattr(Lookup, "guess", lambda self, sequence: [poison] * 3)
    monkeypatch.setattr(Lookup, "chances", lambda self, sequence, most: [0.95] * most)

    def run(**settings):
        with engine("tiny-text", **settings) as (driver, _):
            model = driver.pipeline.generator
            embed = model.embed
            model.embed = lambda ids: embed(ids).masked_fill(ids == poison, torch.nan)
            (output,) = driver.run(driver.request([1, 2, 3], max_tokens=6))
            assert bool(driver.engine.stats().drafted_tokens) == bool(settings)
        return output.ids.tolist()

    assert run(draft="ngram") == run()
