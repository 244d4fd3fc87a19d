"""The talker's logprobs and hidden states against what the official code computes."""

from dataclasses import replace

import numpy as np
import pytest

from omnihal import InvalidRequest
from omnihal.runtime.extra_outputs import OutputOptions
from omnihal.runtime.messages import Output
from tests.engines import drive
from tests.speech_cases import CASES, CUSTOM_VOICE, TOLERANCES, golden, options

pytestmark = pytest.mark.heavy


@pytest.fixture(scope="module")
def driver(target):
    with drive(CUSTOM_VOICE, target, prefill_chunk=16) as driver:
        yield driver


@pytest.mark.parametrize(
    ("name", "decode", "streamed"),
    [("cv_eos_earliest", False, False), ("cv_eos_earliest", True, False), ("cv_english_eos", True, True)],
)
def test_extra_outputs_match_the_golden_frame_by_frame(driver, name, decode, streamed):
    arguments, expected = options(CASES[name]), golden(CASES[name])
    request = driver.request(arguments.pop("text"), streamed, **arguments)
    named = (*range(0, expected["step_logits"].shape[1] - 1, 9), *request.stop_ids)
    driver.engine.submit(
        0, replace(request, decode=decode, output_options=OutputOptions(2, 0, named, hidden_states=True))
    )
    parts = []
    while driver.engine.busy:
        parts += driver.engine.step()
    for part in parts:
        assert [entry.token_id for entry in part.extras.logprobs] == part.ids[:, 0].tolist()
        assert len(part.extras.hidden_states) == len(part.ids)
    whole, frames = Output.join(parts), len(expected["codes"])
    assert (whole.finish_reason, len(whole.ids)) == ("stop", frames + (not decode))  # A stop is no frame.
    assert len(whole.prompt_extras.hidden_states) == len(request.prompt) - 1
    assert len(whole.prompt_extras.logprobs) == len(request.prompt) - 1
    assert all(part.prompt_extras.hidden_states is None for part in parts[1:])
    np.testing.assert_allclose(
        whole.extras.hidden_states[:frames], expected["talker_hidden"], atol=TOLERANCES["activations"]
    )
    # The golden has every logit of the first step, and of the others only the codes' and the stop's.
    logprobs = np.array([list(entry.named.values()) for entry in whole.extras.logprobs])
    logits = expected["step_logits"][: len(logprobs), [*named[:-1], -1]]
    np.testing.assert_allclose(logprobs - logprobs[:, :1], logits - logits[:, :1], atol=TOLERANCES["logits"])
    first = expected["first_logits"] - np.logaddexp.reduce(expected["first_logits"])
    np.testing.assert_allclose(logprobs[0], first[list(named)], atol=TOLERANCES["logits"])


def test_no_grammar_constrains_speech(driver):
    with pytest.raises(InvalidRequest, match="not text"):
        driver.engine.submit(0, replace(driver.request("Hi"), grammar=""))
    driver.engine.cancel(0)
    driver.assert_idle()
