"""Ranks' messages arrive as they were sent, and reading one runs nothing."""

import pickle
import sys

import numpy as np
import pytest

from omnihal.runtime.distributed.encoding import decode, encode
from omnihal.runtime.errors import NonFiniteLogits
from omnihal.runtime.limits import HOST
from omnihal.runtime.messages import Adjustments, Request, Submit
from omnihal.runtime.tokens import Tokens


def test_a_command_arrives_with_its_types():
    prompt = Tokens.causal(np.arange(12).reshape(6, 2)[::2, :1])
    options = {
        "stop_ids": frozenset({3}),
        "banned": ((1, 2),),
        "cache_salt": b"\n\xff",
        "grammar": "é\n\ud800",
    }
    sent = Submit(7, Request(prompt, 5, seed=2**70, adjustments=Adjustments(bias={4: -np.inf}), **options))
    arrived = decode(encode(sent))
    assert repr(arrived) == repr(sent) and arrived.request.prompt.inputs.flags.writeable


def test_errors_and_named_tuples_arrive_with_their_types():
    error, device, number = decode(encode([NonFiniteLogits(3), HOST, np.int64(5)]))
    assert (type(error), error.count, type(device), device, number) == (
        NonFiniteLogits,
        3,
        type(HOST),
        HOST,
        5,
    )


@pytest.mark.parametrize(
    "data",
    [
        pickle.dumps([1]),
        b'["builtins:print","text"]\n',
        b'["pathlib:Path","."]\n',
        b'["this:Zen"]\n',
        b'["urllib.parse:DefragResult","a","b"]\n',
        b'["array",8,"|O",1]\n12345678',
    ],
)
def test_what_is_not_a_record_is_refused(data):
    with pytest.raises(ValueError):
        decode(data)
    assert "this" not in sys.modules
