"""Designed and cloned voices against what the official code computes."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import omnihal
from omnihal.models.protocols.speech import Clone
from omnihal.platforms import open_platform
from tests.engines import drive
from tests.speech_cases import ALL_CASES, BASE, TOLERANCES, VOICE_DESIGN, assert_matches, golden, options

pytestmark = pytest.mark.heavy
DESIGNED = [case for case in ALL_CASES.values() if case["task"] == "voice_design"]
CLONED = [case for case in ALL_CASES.values() if case["task"] == "base"]


def load(folder, target):
    return omnihal.load(folder, **target, dtype="float32", strict=True, max_batch=4)


def whole(model, case):
    speech = model.speak(**options(case), hidden_states=True)
    expected = golden(case)["talker_hidden"]
    np.testing.assert_allclose(speech.hidden_states, expected, rtol=0, atol=TOLERANCES["activations"])
    assert_matches(case, speech.codes, speech.audio, speech.finish_reason)
    assert speech.prompt_tokens >= case["expect"]["prompt_length"]


def live(model, case):
    arguments = options(case)
    chunks = list(model.stream_speech(iter(arguments.pop("text")), **arguments))
    assert len(chunks[0].codes) == 1
    codes, audio = np.concatenate([c.codes for c in chunks]), np.concatenate([c.audio for c in chunks])
    assert_matches(case, codes, audio, chunks[-1].finish_reason)


def together(model, way, cases):
    with ThreadPoolExecutor(16) as pool:
        for call in [pool.submit(way, model, case) for case in cases]:
            call.result()


@pytest.mark.parametrize(
    ("folder", "cases"), [(VOICE_DESIGN, DESIGNED), (BASE, CLONED)], ids=["design", "base"]
)
def test_every_case_matches_its_golden_whole_and_from_live_text(target, folder, cases):
    with load(folder, target) as model:
        together(model, whole, cases)
        together(model, live, cases)
        stats = model.stats()
    assert stats.free_pages == stats.total_pages and stats.cached_tokens > 0
    assert not open_platform(**target).info.graphs or stats.eager_decode_steps == 0


def test_clones_match_their_goldens_when_preempted_and_chunked(target):
    cases = [case for case in CLONED if "icl" in case["name"]]
    with drive(BASE, target, kv_tokens=80, prefill_chunk=7, prefix_cache=False) as driver:
        requests = []
        for case in cases:
            arguments, expected = options(case), golden(case)
            clone = Clone(expected["speaker_embedding"], expected["ref_codes"], arguments["ref_text"])
            requests.append(driver.processor.request(arguments.pop("text"), arguments, 80, False, clone))
        outputs = driver.run(*requests)
        assert driver.engine.stats().preemptions > 0
    for case, output in zip(cases, outputs, strict=True):
        assert_matches(case, output.ids, output.signal, output.finish_reason)


def test_the_prefix_cache_tells_two_speakers_of_one_text_apart(target):
    case = ALL_CASES["base_xvector_auto"]
    arguments = options(case) | {"ref_audio": None, "max_frames": 3, "text": "One page of rows, and more."}
    embedding = golden(case)["speaker_embedding"]
    with load(BASE, target) as model:
        first, other, again = (
            model.speak(**arguments, speaker_embedding=vector).codes.tolist()
            for vector in (embedding, -4 * embedding, embedding)
        )
        assert model.stats().cached_tokens == 16  # Only the third call's.
    assert first == again != other
