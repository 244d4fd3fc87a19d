"""The model rows excuse a near-tie and nothing else, and their warm-ups cover what they compile."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from omnihal.conformance import cloning, warm_ups
from omnihal.conformance.models import SUBJECTS, compare, model_rows
from omnihal.conformance.reference import Reference
from omnihal.conformance.results import Entry, Target
from omnihal.conformance.runner import schedule
from omnihal.models.qwen3_tts.codec_encoder import CodecEncoder
from omnihal.platforms import Kernel, Platform
from omnihal.platforms.conformance import Failed
from omnihal.platforms.ops import OPS
from tests.platforms.conformance_rows import one_thread  # noqa: F401
from tests.platforms.offering import Offering

SPEECH = SUBJECTS["speech"]


@pytest.fixture(scope="module")
def reference():
    return Reference(SPEECH.model, replace(SPEECH.request(SPEECH.greedy), max_outputs=3))


def diverging(reference, id):
    """The CPU's output, but for another id in the second frame and nonsense after it."""
    ids, signal = reference.output.ids.copy(), reference.output.signal.copy()
    ids[1, 5:], ids[2:], signal[len(signal) // 3 :] = id, 0, 0.5
    return replace(reference.output, ids=ids, signal=signal)


def test_a_near_tie_may_go_either_way_and_a_clear_choice_may_not(reference):
    logits = reference._recorder.draws[1, 5][0][0]
    (best, _), (_, runner_up) = logits.topk(2)
    output = diverging(reference, int(runner_up))
    with pytest.raises(Failed, match="id 5 of output 1; the CPU clearly prefers"):
        compare(output, reference, "float32", "it")
    with pytest.MonkeyPatch.context() as patch:
        tied = logits.clone()
        tied[runner_up] = best - 1e-6
        patch.setitem(reference._recorder.draws, (1, 5), (tied[None], *reference._recorder.draws[1, 5][1:]))
        compare(output, reference, "float32", "it")


def test_an_id_outside_the_vocabulary_is_no_near_tie(reference):
    with pytest.raises(Failed, match="clearly prefers"):
        compare(diverging(reference, 2**40), reference, "bfloat16", "it")


@pytest.mark.parametrize(
    ("spoil", "dtype", "detail"),
    [
        (lambda audio: audio * 1.01, "float32", "off the CPU's"),
        (lambda audio: audio[:-1], "float32", "samples of audio"),
        (lambda audio: audio * np.nan, "bfloat16", "NaN"),
    ],
)
def test_wrong_audio_fails_even_with_the_right_codes(reference, spoil, dtype, detail):
    compare(reference.output, reference, dtype, "it")
    with pytest.raises(Failed, match=detail):
        compare(replace(reference.output, signal=spoil(reference.output.signal)), reference, dtype, "it")


def test_rounding_cannot_change_the_codes_of_the_cloning_row(monkeypatch):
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
def test_a_wrong_op_in_either_encoder_fails_the_cloning_row(owner, op, detail, monkeypatch):
    device, encode = Platform(), cloning.encode

    def faulty(platform, dtype):
        with monkeypatch.context() as patch:
            if platform is device:
                patch.setattr(owner, op, lambda x: x.relu())
            return encode(platform, dtype)

    monkeypatch.setattr(cloning, "encode", faulty)
    with pytest.raises(Failed, match=detail):
        cloning.CLONING_ROW.run(device)


def test_the_warm_ups_meet_every_spec_of_the_model_rows():
    def specs_of(work):
        seen = set()
        kernels = {name: [Kernel("ours", op.reference, declines=seen.add)] for name, op in OPS.items()}
        work(Offering(**kernels))
        return seen

    def warm(platform):
        for share in range(warm_ups.SHARES):
            warm_ups.warm_up("text", "float32", share, platform)

    def serve(platform):
        for row in model_rows(platform, Target("cpu", False)):
            if row.name in ("model/text/float32/alone", "model/text/float32/batch"):
                row.run(platform)

    assert set() < specs_of(serve) <= specs_of(warm)


def test_warm_ups_run_first_and_only_for_selected_rows():
    rows = [Entry("platform/risky", "", last=True), Entry("kernel/a", ""), Entry("model/text/alone", "")]
    order = schedule(rows, [Entry("model/text/0", ""), Entry("model/speech/0", "")])
    assert [entry.name for entry in order] == [
        "model/text/0",
        "kernel/a",
        "model/text/alone",
        "platform/risky",
    ]
