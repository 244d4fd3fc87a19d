"""A seeded, sampled request gives the same codes whatever else the engine is doing."""

from dataclasses import replace

import numpy as np
import pytest

from omnihal.models.protocols.speech import Clone
from tests.engines import drive
from tests.speech_cases import ALL_CASES, BASE, CUSTOM_VOICE, golden

pytestmark = pytest.mark.heavy
TEXT = "The ferry leaves at nine, and it is back by five."
CLIP = golden(ALL_CASES["base_icl_codes_longer"])


def requests(driver):
    """Each prompt has two seeds, so that one can reuse the other's pages. Base clones in both ways."""
    clones = [Clone(CLIP["speaker_embedding"], CLIP["ref_codes"], words) for words in ("So.", None)]
    built = []
    for seed in range(4):
        options = {"seed": seed, "max_frames": 20, "ignore_eos": True, "repetition_penalty": 1.5}
        clone = clones[seed % 2] if driver.processor.task == "base" else None
        options["non_streaming_mode"] = bool(seed % 2)
        built.append(replace(driver.processor.request(TEXT, options, 1000, False, clone), decode=False))
    assert all(sampler.temperature > 0 for sampler in built[0].sampling)
    return built


def codes(outputs):
    return np.stack([output.ids for output in outputs])


@pytest.mark.parametrize("folder", [CUSTOM_VOICE, BASE], ids=["built in", "cloned"])
def test_alone_in_a_batch_and_preempted_with_prefix_reuse_on_or_off(target, platform, folder):
    if platform.info.simulated and not platform.info.graphs:
        pytest.skip("too slow in the simulator without graphs; the CPU covers the eager path")
    with drive(folder, target, prefix_cache=False) as driver:
        alone = codes(driver.run(request)[0] for request in requests(driver))
    assert len({each.tobytes() for each in alone}) == 4
    for prefix_cache, kv_tokens in ((True, None), (True, 112), (False, 112)):
        with drive(folder, target, prefix_cache=prefix_cache, kv_tokens=kv_tokens) as driver:
            np.testing.assert_array_equal(codes(driver.run(*requests(driver))), alone)
            stats = driver.engine.stats()
            driver.assert_idle()
        assert (stats.cached_tokens > 0, stats.preemptions > 0) == (prefix_cache, bool(kv_tokens))
