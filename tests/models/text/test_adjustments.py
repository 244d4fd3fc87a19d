"""What a caller may give as `logit_bias`, as a penalty and as `stop_token_ids`."""

import numpy as np
import pytest

from omnihal.models.families import find_checkpoint, open_processor
from omnihal.runtime.errors import InvalidRequest
from omnihal.runtime.messages import Adjustments


def request(**options):
    return open_processor(find_checkpoint("tiny-text", True), True).request([1], options, 99, False)


def test_ids_may_be_strings_and_a_large_bias_is_clamped():
    given = {"1": -np.inf, np.int64(2): np.float32(0.5), 3: 10**400, 4: 0}
    assert request(logit_bias=given).adjustments == Adjustments(bias={1: -100, 2: 0.5, 3: 100})


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"logit_bias": [(1, 2)]}, "must map token ids"),
        ({"logit_bias": {512: 1}}, "each id of logit_bias must be an integer from 0 to 511"),
        ({"logit_bias": {"9" * 5000: 1}}, "each id of logit_bias"),
        ({"logit_bias": {1: float("nan")}}, "each value of logit_bias"),
        ({"logit_bias": dict.fromkeys(range(1025), 1)}, "at most 1024"),
        ({"presence_penalty": 2.1}, "presence_penalty must be a number from -2 to 2"),
        ({"stop_token_ids": 5}, "must be a list"),
        ({"stop_token_ids": [512]}, "from 0 to 511"),
        ({"stop_token_ids": [1] * 1025}, "at most 1024"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_a_mistake_is_named(options, cause):
    with pytest.raises(InvalidRequest, match=cause):
        request(**options)
