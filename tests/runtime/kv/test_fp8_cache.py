"""`kv_dtype="fp8"`: keys and values are rounded to 8 bits, and nothing else changes."""

import numpy as np
import pytest
import torch

import omnihal
from omnihal.platforms import Kernel
from omnihal.platforms.fallbacks import Fallbacks
from omnihal.platforms.ops import OPS
from omnihal.platforms.ops.attention import PagedSpec
from omnihal.platforms.ops.float8 import from_fp8
from omnihal.platforms.ops.random_tensors import RandomTensors
from omnihal.platforms.ops.selection import Selector
from omnihal.platforms.ops.table import OpTable
from omnihal.runtime.engine.footprint import footprint
from omnihal.runtime.limits import HOST, resolve_limits
from omnihal.runtime.settings import Settings
from tests.engines import drive
from tests.image_cases import SMALL, TINY
from tests.platforms.offering import Offering
from tests.ranks import forked_ranks
from tests.text_cases import save_random

PROMPT = list(range(10, 45))
SETTINGS = {"dtype": "float32", "strict": True, "max_batch": 2, "max_context": 64, "kv_dtype": "fp8"}
SPEC = PagedSpec(torch.float32, 1, 1, 2, 1, 16, fp8_cache=True)


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    """Its folder, and transformers' logprobs of some ids with every key and value rounded by torch."""
    from transformers import DynamicCache

    class Rounding(DynamicCache):
        def update(self, keys, values, *rest, **options):
            rounded = (x.to(torch.float8_e4m3fn).float() for x in (keys, values))
            return super().update(*rounded, *rest, **options)

    def logprobs(ids):
        logits = model(torch.tensor([PROMPT + ids]), past_key_values=Rounding()).logits[0]
        return logits.log_softmax(-1)[range(len(PROMPT) - 1, len(logits) - 1), ids]

    model = save_random(folder := tmp_path_factory.mktemp("fp8-cache"))
    return folder, logprobs


def check(model, logprobs):
    reply = model.generate(PROMPT, max_tokens=3, temperature=0, ignore_eos=True, logprobs=0)
    np.testing.assert_allclose([x.logprob for x in reply.logprobs], logprobs(reply.token_ids), atol=1e-4)
    return reply


@pytest.mark.heavy
def test_logprobs_are_those_of_a_rounded_cache_also_after_reuse_and_sleep(target, checkpoint):
    folder, logprobs = checkpoint
    with omnihal.load(folder, **target, **SETTINGS) as model:
        assert [check(model, logprobs).cached_tokens for _ in range(2)] == [0, 32]
        for level in (1, 2):
            model.sleep(level)
            model.wake()
            check(model, logprobs)


@pytest.mark.slow
def test_two_ranks_round_their_caches_as_one_does(checkpoint):
    folder, logprobs = checkpoint
    with forked_ranks(), omnihal.load(folder, device="cpu", tensor_parallel=2, **SETTINGS) as model:
        check(model, logprobs)


def test_a_picture_is_that_of_a_float_cache_with_rounded_keys_and_values(monkeypatch):
    def draw(kv_dtype):
        settings = SETTINGS | SMALL | {"kv_dtype": kv_dtype, "kernels": "reference", "worker": "thread"}
        with omnihal.load(TINY, device="cpu", **settings) as model:
            model.warm_up()
            return model.image("A fox.", size=(64, 64), steps=2, seed=1).pixels

    def rounding(pool, dim, index, source):
        is_cache = pool.is_floating_point() and pool.dim() == 3
        return store(pool, dim, index, source.to(torch.float8_e4m3fn).float() if is_cache else source)

    pixels, store = draw("fp8"), torch.Tensor.index_copy_
    assert not np.allclose(pixels, draw("auto"), rtol=0, atol=1e-4)
    monkeypatch.setattr(torch.Tensor, "index_copy_", rounding)
    np.testing.assert_allclose(pixels, draw("auto"), rtol=0, atol=1e-4)


def test_the_same_memory_holds_twice_the_tokens_of_16_bits():
    def pages(kv_dtype):
        with drive("tiny-text", {"device": "cpu"}, dtype="float16", kv_dtype=kv_dtype) as driver:
            needs, caches = footprint(driver.pipeline, 4096), driver.engine.loop.stages.generator.steps.caches
        assert sum(2 * cache.keys[0, 0].nbytes for cache in caches) == needs.kv_bytes_per_token
        return resolve_limits(Settings(), HOST, needs, 16, free_bytes=1 << 20).pages

    assert pages("fp8") == 2 * pages("auto")


def test_values_past_the_range_saturate_in_the_cache(platform):
    ops = OpTable(Selector(platform, Fallbacks(strict=True)))
    qkv, norms, rope, cache, batch = OPS["self_attention"].sample(SPEC, RandomTensors(platform.device))
    result = ops.self_attention(qkv * 1e6, norms, rope, cache, batch)
    for part in (cache.keys, cache.values):
        written = part.cpu().flatten(0, 1)[batch.write_at.cpu()]
        assert (from_fp8(written, torch.float32).abs() == 448).all()
    assert result.cpu().isfinite().all()


@pytest.mark.parametrize("name", ["rope_store", "paged_attention", "self_attention"])
def test_a_kernel_is_offered_such_a_cache_only_if_it_asks(name):
    def provider(kernel):
        selector = Selector(Offering(**{name: [kernel]}), Fallbacks(strict=True))
        return selector.choose(OPS[name], SPEC).provider

    assert provider(Kernel("plugin", pytest.fail, declines=pytest.fail)) != "plugin"
    assert provider(Kernel("plugin", OPS[name].reference, fp8_cache=True)) == "plugin"
