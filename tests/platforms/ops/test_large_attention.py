"""Attention over thousands of rows: no needless mask, no copy of K and V for each head, bounded scores."""

import importlib

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from omnihal.platforms import Kernel
from omnihal.platforms.fallbacks import Fallbacks
from omnihal.platforms.kernels.sdpa import SDPA
from omnihal.platforms.ops.attention import ATTENTION, PAGED_ATTENTION, AttentionSpec, PagedSpec
from omnihal.platforms.ops.op import LARGEST_BUCKET
from omnihal.platforms.ops.random_tensors import RandomTensors
from omnihal.platforms.ops.selection import Selector

WHOLE = PagedSpec(torch.float32, 4, 8, 8, 2, 16, causal=False, whole=True)
each_attention = pytest.mark.parametrize("attend", [ATTENTION.reference, SDPA.run], ids=["reference", "sdpa"])


class Largest(TorchDispatchMode):
    """The most elements in any tensor made inside."""

    elements = 0

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        result = function(*arguments, **keywords or {})
        if isinstance(result, torch.Tensor):
            self.elements = max(self.elements, result.numel())
        return result


def unfused(attend, *arguments):
    """The result and the largest tensor, on a backend that has no fused attention."""
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH), Largest() as largest:
        return attend(*arguments), largest.elements


def test_a_whole_batch_attends_to_each_sequences_own_keys_without_a_mask():
    q, cache, batch = PAGED_ATTENTION.sample(WHOLE, RandomTensors("cpu"))
    calls = []

    def run(op, q, k, v, mask):
        calls.append((k.shape[1:3], mask))
        return op.reference(q, k, v, mask)

    result = PAGED_ATTENTION.definition(run, q, cache, batch)
    assert calls == [((length, WHOLE.kv_heads), None) for length in batch.host_lengths]
    torch.testing.assert_close(result, PAGED_ATTENTION.reference(q, cache, batch._replace(whole=False)))


@each_attention
def test_keys_and_values_are_not_copied_for_each_head(attend):
    q, k, v, mask = ATTENTION.sample(AttentionSpec(torch.float32, 4, 8, 2, 64, False), RandomTensors("cpu"))
    assert unfused(attend, q, k, v, mask)[1] == k.numel()


@pytest.mark.parametrize(
    ("attend", "masked"), [(ATTENTION.reference, True), (ATTENTION.reference, False), (SDPA.run, True)]
)
def test_many_rows_are_scored_a_block_at_a_time(monkeypatch, attend, masked):
    arguments = ATTENTION.sample(AttentionSpec(torch.float32, 128, 4, 2, 8, masked), RandomTensors("cpu"))
    expected, unbounded = unfused(attend, *arguments)
    module = importlib.import_module("omnihal.platforms.ops.attention")
    monkeypatch.setattr(module, "_MOST_SCORES", 50_000)
    result, largest = unfused(attend, *arguments)
    assert largest <= 50_000 < unbounded
    torch.testing.assert_close(result, expected)


def test_the_largest_bucket_is_verified_on_its_fewest_rows():
    spec = AttentionSpec(torch.float32, LARGEST_BUCKET, 1, 1, 8, masked=False)
    arguments = ATTENTION.sample(spec, RandomTensors("cpu"))
    assert (ATTENTION.spec(*arguments), arguments[0].shape[1]) == (spec, LARGEST_BUCKET // 2 + 1)


def test_a_kernel_that_cannot_be_captured_serves_whole_batches(platform, monkeypatch):
    if not platform.info.graphs:
        pytest.skip("needs graphs")
    kernel = Kernel("ours", PAGED_ATTENTION.reference, capturable=False)
    monkeypatch.setattr(platform, "kernels", lambda op: (kernel,))
    selector = Selector(platform, Fallbacks(strict=True))
    assert selector.choose(PAGED_ATTENTION, WHOLE).kernel is kernel
    assert selector.choose(PAGED_ATTENTION, WHOLE._replace(whole=False)).kernel is None
