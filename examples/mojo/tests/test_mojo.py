"""A small text model on torch-mojo-backend's CPU device, against torch's own CPU."""

from collections import Counter
from contextlib import contextmanager

import pytest
import torch
from omnihal_mojo import MojoPlatform
from torch.utils._python_dispatch import TorchDispatchMode

import omnihal

PROMPTS = ["Hello", "A prompt that is long enough to fill more than one page of the cache."]
TOKENS = 20


class DeviceTally(TorchDispatchMode):
    """Counts calls by the aten op's name and its result's device."""

    def __init__(self):
        super().__init__()
        self.calls = Counter()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor):
            self.calls[op.overloadpacket.__name__, result.device.type] += 1
        return result


def greedy_tokens(device):
    with omnihal.load(
        "tiny-text", device=device, random_weights=True, strict=True, max_batch=2, max_context=256
    ) as model:
        options = {"temperature": 0, "max_tokens": TOKENS, "ignore_eos": True}
        return [model.generate(prompt, **options).token_ids for prompt in PROMPTS]


@pytest.fixture(scope="module")
def mojo():
    MojoPlatform()
    return str(torch.mojo.cpu())


def test_greedy_tokens_equal_those_of_the_cpu(mojo):
    expected = greedy_tokens("cpu")
    assert len(set(expected[0])) > 5  # A model that repeats itself would hide a broken cache.
    assert greedy_tokens(mojo) == expected


def test_only_sampling_runs_on_the_host(mojo, monkeypatch):
    tally, mode = DeviceTally(), MojoPlatform.execution_mode

    @contextmanager
    def tallied(platform):
        with mode(platform), tally:  # A dispatch mode covers one thread, and this is the engine's.
            yield

    monkeypatch.setattr(MojoPlatform, "execution_mode", tallied)
    greedy_tokens(mojo)
    for op in ("embedding", "linear", "rsqrt", "cos", "index_copy_", "index_select", "matmul", "silu"):
        assert tally.calls[op, "mojo"] >= len(PROMPTS) * TOKENS, op
    assert not any(tally.calls[op, "cpu"] for op in ("linear", "matmul", "mm", "bmm"))
    assert tally.calls["argmax", "cpu"] >= len(PROMPTS) * TOKENS
