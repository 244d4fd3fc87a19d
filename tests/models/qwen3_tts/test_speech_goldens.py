"""Qwen3-TTS against what the official code computes."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import omnihal
from omnihal.models.families import open_processor
from omnihal.platforms import open_platform
from omnihal.platforms.ops.sampling import Draw, Penalty, adjusted_logits, final_scores
from omnihal.runtime.layers.sampler import Sampler
from omnihal.runtime.loading.checkpoint import Checkpoint
from tests.engines import drive
from tests.speech_cases import CASES, CUSTOM_VOICE, INDEX, TOLERANCES, assert_matches, golden, options

# The interpreter takes seconds a frame, so it runs the shortest case alone.
EACH_CASE = [pytest.param(n, marks=() if n == "cv_eos_earliest" else pytest.mark.heavy) for n in CASES]


@pytest.fixture(scope="module")
def model(target):
    with omnihal.load(CUSTOM_VOICE, **target, dtype="float32", strict=True, max_batch=8) as model:
        yield model
        stats = model.stats()
    assert stats.free_pages == stats.total_pages
    if open_platform(**target).info.graphs:
        assert stats.graph_replays > 0 and stats.eager_decode_steps == 0


@pytest.mark.parametrize("name", EACH_CASE)
def test_a_whole_clip_matches_the_golden(model, name):
    speech = model.speak(**options(CASES[name]))
    assert_matches(CASES[name], speech.codes, speech.audio, speech.finish_reason)
    assert speech.sample_rate == INDEX["sample_rate"]


@pytest.mark.heavy
@pytest.mark.parametrize("name", CASES)
def test_a_stream_starts_with_one_frame_and_joins_into_the_golden(model, name):
    chunks = list(model.stream_speech(**options(CASES[name])))
    assert len(chunks[0].codes) == 1
    assert all(len(chunk.audio) == len(chunk.codes) * INDEX["samples_per_frame"] for chunk in chunks)
    assert all(chunk.finish_reason is None for chunk in chunks[:-1])
    codes, audio = np.concatenate([c.codes for c in chunks]), np.concatenate([c.audio for c in chunks])
    assert_matches(CASES[name], codes, audio, chunks[-1].finish_reason)


def request(driver, case, streamed=False):
    arguments = options(case)
    return driver.request(arguments.pop("text"), streamed, **arguments)


@pytest.mark.heavy
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"graphs": False, "overlap": False, "prefix_cache": False, "kernels": "reference"},
        {"max_batch": 3, "prefill_chunk": 7},
    ],
    ids=["default", "plain", "queued and chunked"],
)
def test_all_cases_at_once_match_their_goldens(target, settings):
    with drive(CUSTOM_VOICE, target, **settings) as driver:
        outputs = driver.run(*(request(driver, case, i % 3 > 0) for i, case in enumerate(CASES.values())))
        driver.assert_idle()
    for case, output in zip(CASES.values(), outputs, strict=True):
        assert_matches(case, output.ids, output.signal, output.finish_reason)


@pytest.mark.heavy
def test_preempted_speech_resumes_with_no_audio_lost_or_sent_twice(target):
    cases = [
        CASES[name] for name in ("cv_auto_streaming_max", "cv_strong_penalty", "cv_dialect_auto_streaming")
    ]
    with drive(CUSTOM_VOICE, target, kv_tokens=64, prefix_cache=False) as driver:
        outputs = driver.run(*(request(driver, case, streamed=True) for case in cases))
        assert driver.engine.stats().preemptions > 0
        driver.assert_idle()
    for case, output in zip(cases, outputs, strict=True):
        assert_matches(case, output.ids, output.signal, output.finish_reason)


@pytest.mark.heavy
def test_a_frame_is_one_replay(target):
    with drive(CUSTOM_VOICE, target) as driver:
        if not driver.engine.graphs.enabled:
            pytest.skip("the platform has no graphs")
        driver.run(replace(driver.request("Hello.", max_frames=6, ignore_eos=True), decode=False))
        assert (
            driver.engine.stats().graph_replays == 2 + 5
        )  # The prompt and its sample, then five more frames.


@pytest.mark.parametrize("name", CASES)
def test_the_prompt_has_the_official_length_and_tokens(name):
    processor, arguments = open_processor(Checkpoint.find(CUSTOM_VOICE), False), options(CASES[name])
    built = processor.request(arguments.pop("text"), arguments, 1000, False)
    assert len(built.prompt) == CASES[name]["expect"]["prompt_length"]
    text_ids = [*built.prompt.inputs[:, 0], *built.streamed_text[:, 0]]
    body = golden(CASES[name])["input_ids"][3:-5].tolist()
    assert any(text_ids[start : start + len(body)] == body for start in range(len(text_ids)))


@pytest.mark.parametrize("entry", INDEX["sampling"], ids=lambda entry: entry["name"])
def test_the_sampler_has_the_official_probabilities(target, entry):
    expected, settings = golden(entry), entry["settings"]
    with drive(CUSTOM_VOICE, target) as driver:
        allowed = driver.pipeline.generator._allowed.cpu()
        min_outputs = driver.request("Hello.").min_outputs
    rows, vocabulary = expected["logits"].shape
    seen = torch.zeros(rows, vocabulary, dtype=torch.bool)
    for row in range(rows):
        seen[row, expected["talker_tokens"][:row]] = True
    zeros, steps = torch.zeros(rows, dtype=torch.int64), torch.arange(rows)
    each = {name: torch.full((rows,), value) for name, value in settings.items()}
    draw = Draw(each["temperature"], each["top_k"], each["top_p"], zeros, steps, zeros.clone())
    penalty = Penalty(each["repetition_penalty"], seen, steps)
    scores = adjusted_logits(
        torch.tensor(expected["logits"]), draw, penalty, allowed[(steps >= min_outputs).long()]
    )
    probabilities = final_scores(scores, draw).softmax(-1)
    np.testing.assert_allclose(
        probabilities, expected["probabilities"], rtol=0, atol=TOLERANCES["probabilities"]
    )


def logits_with_golden_codes(target, monkeypatch, case, **settings):
    """[frames, 16, codes]: the logits of every sample, when each sample gives the golden's code."""
    device, codes = open_platform(**target).device, torch.tensor(golden(case)["codes"])
    with drive(CUSTOM_VOICE, target, **settings) as driver:
        size = driver.processor.model_config.talker.codebook_size
        forced, logged = codes.T.contiguous().to(device), torch.zeros(16, len(codes) + 1, size, device=device)

        def sample(self, logits, codebook=0, sampler=0, allowed=None):
            step = self._inputs["step"]
            row = step.masked_fill(self._inputs["slots"] == 0, len(codes))  # Warm-up writes a spare row.
            logged[codebook].index_copy_(0, row, logits[:, :size].float())
            return forced[codebook].index_select(0, step)

        monkeypatch.setattr(Sampler, "sample", sample)
        driver.run(replace(request(driver, case), decode=False, max_outputs=len(codes)))
        return logged[:, :-1].transpose(0, 1).cpu()


@pytest.mark.heavy
def test_tuned_bfloat16_logits_are_as_close_to_float32_as_the_reference_ones(target, monkeypatch):
    if torch.bfloat16 not in open_platform(**target).info.dtypes:
        pytest.skip("the platform has no bfloat16")
    case = CASES["cv_english_eos"]
    exact = logits_with_golden_codes(target, monkeypatch, case)
    expected = golden(case)
    np.testing.assert_allclose(
        exact[:, 0], expected["step_logits"][:-1, :-1], rtol=0, atol=TOLERANCES["logits"]
    )
    np.testing.assert_allclose(exact[:2, 1:], expected["predictor_logits"], rtol=0, atol=TOLERANCES["logits"])

    def error(**settings):
        logits = logits_with_golden_codes(target, monkeypatch, case, dtype="bfloat16", **settings)
        return float((logits - exact).norm() / exact.norm())

    tuned, reference = error(), error(kernels="reference", graphs=False)
    print(f"relative error of bfloat16 logits: tuned {tuned:.4f}, reference {reference:.4f}")
    assert 0 < tuned <= 1.25 * reference < 0.1
