"""The model rows excuse a near-tie and nothing else, and their warm-ups cover what they compile."""

from dataclasses import replace

import numpy as np
import pytest

from omnihal.conformance import warm_ups
from omnihal.conformance.models import SUBJECTS, compare, model_rows
from omnihal.conformance.reference import Reference
from omnihal.conformance.results import Entry, Target
from omnihal.conformance.runner import schedule
from omnihal.platforms import Kernel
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
