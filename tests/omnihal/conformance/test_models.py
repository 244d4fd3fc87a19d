"""The model checks excuse a near-tie and nothing else, and their warm-ups cover what they compile."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from omnihal.conformance import cloning, warm_ups
from omnihal.conformance.models import SUBJECTS, compare, model_checks
from omnihal.conformance.reference import Reference, built_in_job, could_sample
from omnihal.conformance.results import Entry, Target
from omnihal.conformance.runner import schedule
from omnihal.models.qwen3_tts.codec_encoder import CodecEncoder
from omnihal.platforms import Kernel, Platform
from omnihal.platforms.conformance import Failed
from omnihal.platforms.ops import OPS
from omnihal.platforms.ops.sampling import Draw, sample
from tests.platforms.conformance.running import one_thread  # noqa: F401
from tests.platforms.offering import Offering

SPEECH = SUBJECTS["speech"]


@pytest.fixture(scope="module")
def reference():
    return Reference(
        built_in_job(SPEECH.model, "float32"), replace(SPEECH.request(SPEECH.greedy), max_outputs=3)
    )


def diverging(reference, id):
    """The CPU's output, but for another id in the second frame and nonsense after it."""
    ids, signal = reference.output.ids.copy(), reference.output.signal.copy()
    ids[1, 5:], ids[2:], signal[len(signal) // 3 :] = id, 0, 0.5
    return replace(reference.output, ids=ids, signal=signal)


def test_nothing_after_an_excused_id_is_compared_and_a_clear_choice_is_not_excused(reference):
    output = diverging(reference, reference.output.ids[1, 5] ^ 1)
    assert reference.agreed_outputs(output, 10, "it") == 1
    with pytest.raises(Failed, match="id 5 of output 1; the CPU clearly prefers"):
        compare(output, reference, "float32", "it")


def draw(seeds, temperature=0.9, top_k=20, top_p=0.9):
    settings = (torch.full(seeds.shape, value) for value in (temperature, top_k, top_p))
    return Draw(*settings, seeds, torch.zeros_like(seeds), torch.zeros_like(seeds))


def test_a_greedy_id_is_excused_only_if_moving_two_logits_by_the_slack_makes_it_best():
    logits, greedy = torch.tensor([[1, 0.901, 0.899, 0]]), draw(torch.tensor([0]), temperature=0.0)
    assert [id for id in range(4) if could_sample(id, 0.05, logits, greedy, 0, None, None)] == [0, 1]


def test_rounding_within_the_slack_is_always_excused_even_where_top_k_or_top_p_cuts():
    generator, seeds = torch.Generator().manual_seed(0), torch.arange(600)
    logits, signs = torch.randn(2, 600, 64, generator=generator)
    exact, rounded = (
        sample(0.6 * logits + by * signs.sign(), draw(seeds), 0, None, None) for by in (0, 0.049)
    )
    rows = (exact != rounded).nonzero()
    assert len(rows) > 30
    for row in rows:
        assert could_sample(int(rounded[row]), 0.05, 0.6 * logits[row], draw(row), 0, None, None)


def test_an_id_past_top_p_is_excused_only_if_the_slack_can_move_the_cut_to_it():
    logits = torch.tensor([[0.5, 0.3, 0.15, 0.05]]).log()
    alone = [draw(seed, 1.0, 0, 1.0) for seed in torch.arange(50)[:, None]]
    favours_the_third = next(each for each in alone if sample(logits, each, 0, None, None) == 2)
    for top_p, excused in ((0.79, True), (0.77, False)):  # The first two hold 0.8, or at least 0.784.
        cut = favours_the_third._replace(top_p=torch.tensor([top_p]))
        assert could_sample(2, 0.05, logits, cut, 0, None, None) == excused


def test_an_id_outside_the_vocabulary_is_no_near_tie(reference):
    with pytest.raises(Failed, match="clearly prefers"):
        compare(diverging(reference, 2**40), reference, "bfloat16", "it")


@pytest.mark.parametrize(
    ("spoil", "dtype", "detail"),
    [
        (lambda audio: audio * 1.01, "float32", "off the CPU's"),
        (lambda audio: audio * 1.1, "bfloat16", "off the CPU's"),
        (lambda audio: audio[:-1], "float32", "samples of audio"),
        (lambda audio: audio * np.nan, "bfloat16", "NaN"),
    ],
)
def test_wrong_audio_fails_even_with_the_right_codes(reference, spoil, dtype, detail):
    compare(reference.output, reference, dtype, "it")
    with pytest.raises(Failed, match=detail):
        compare(replace(reference.output, signal=spoil(reference.output.signal)), reference, dtype, "it")


def test_rounding_cannot_change_the_codes_of_the_cloning_check(monkeypatch):
    quantize, generator = CodecEncoder.quantize, torch.Generator().manual_seed(0)
    expected = cloning.encode(Platform(), "float32")["codes"]

    def shaken(self, latent):
        copies = torch.cat([latent] * 100)
        return quantize(self, copies + 1e-4 * torch.randn(copies.shape, generator=generator))

    monkeypatch.setattr(CodecEncoder, "quantize", shaken)
    assert np.array_equal(cloning.encode(Platform(), "float32")["codes"], np.tile(expected, (100, 1)))


@pytest.mark.parametrize(
    ("owner", "op", "detail"), [(torch.Tensor, "sigmoid", "embedding"), (torch.nn.functional, "elu", "codes")]
)
def test_a_wrong_op_in_either_encoder_fails_the_cloning_check(owner, op, detail, monkeypatch):
    device, encode = Platform(), cloning.encode

    def faulty(platform, dtype):
        with monkeypatch.context() as patch:
            if platform is device:
                patch.setattr(owner, op, lambda x: x.relu())
            return encode(platform, dtype)

    monkeypatch.setattr(cloning, "encode", faulty)
    with pytest.raises(Failed, match=detail):
        cloning.CLONING_CHECK.run(device)


def test_the_warm_ups_meet_every_spec_of_the_model_checks():
    def specs_of(work):
        seen = set()
        kernels = {name: [Kernel("ours", op.reference, declines=seen.add)] for name, op in OPS.items()}
        work(Offering(**kernels))
        return seen

    def warm(platform):
        for share in range(warm_ups.SHARES):
            warm_ups.warm_up("text", "float32", share, platform)

    def serve(platform):
        for check in model_checks(platform, Target("cpu", False)):
            if check.name in ("model/text/float32/alone", "model/text/float32/batch"):
                check.run(platform)

    assert set() < specs_of(serve) <= specs_of(warm)


def test_the_models_run_in_every_dtype_that_the_platform_claims():
    names = {check.name for check in model_checks(Platform(), Target("cpu", False))}
    for kind in ("text/{}/alone", "text/{}/batch", "speech/{}/alone", "speech/{}/batch", "image/{}/edited"):
        assert {f"model/{kind.format(dtype)}" for dtype in ("float32", "bfloat16", "float16")} <= names


def test_a_check_that_needs_unused_kernels_runs_before_even_the_warm_ups():
    checks = [Entry("kernel/a/scratch", "", first=True), Entry("model/text/alone", "")]
    assert schedule(checks, [Entry("model/text/0", "")])[0] == checks[0]


def test_warm_ups_run_first_and_only_for_selected_checks():
    checks = [Entry("platform/risky", "", last=True), Entry("kernel/a", ""), Entry("model/text/alone", "")]
    order = schedule(checks, [Entry("model/text/0", ""), Entry("model/speech/0", "")])
    assert [entry.name for entry in order] == [
        "model/text/0",
        "kernel/a",
        "model/text/alone",
        "platform/risky",
    ]
