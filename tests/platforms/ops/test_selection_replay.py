"""A kernel goes in a graph only if a replay follows the batch's new lengths."""

import pytest
import torch

from omnihal.platforms import Kernel
from omnihal.platforms.fallbacks import Fallbacks
from omnihal.platforms.ops.attention import PAGED_ATTENTION, PagedSpec
from omnihal.platforms.ops.selection import Selector

SPEC = PagedSpec(torch.float32, 1, 1, 4, 2, 16)


@pytest.fixture
def choose(platform, monkeypatch):
    if not platform.info.graphs:
        pytest.skip("needs graphs")

    def choice(kernel, graphs=True):
        monkeypatch.setattr(platform, "kernels", lambda op: [kernel])
        fallbacks = Fallbacks()
        return Selector(platform, fallbacks, graphs=graphs).choose(PAGED_ATTENTION, SPEC), fallbacks.all()

    return choice


def test_a_kernel_that_bakes_in_the_host_lengths_serves_only_without_graphs(choose):
    def run(q, cache, batch):
        lengths = torch.full_like(batch.lengths, batch.host_lengths[0])
        return PAGED_ATTENTION.reference(q, cache, batch._replace(lengths=lengths))

    choice, (fallback,) = choose(Kernel("baked", run))
    assert choice.kernel is None and fallback.cause.startswith("usable, but not in a graph")
    assert choose(Kernel("baked", run), graphs=False)[0].provider == "baked"


def test_a_kernel_may_refresh_the_host_lengths_before_each_replay(choose, platform):
    lengths = torch.zeros(1, dtype=torch.int32, device=platform.device)
    calls = []

    def refresh(q, cache, batch):
        lengths.fill_(batch.host_lengths[0])

    def run(q, cache, batch):
        if not calls:  # The first call is the eager one.
            refresh(q, cache, batch)
        calls.append(batch)
        return PAGED_ATTENTION.reference(q, cache, batch._replace(lengths=lengths))

    choice, fallbacks = choose(Kernel("planned", run, before_replay=refresh))
    assert (choice.provider, fallbacks) == ("planned", ())


def test_a_kernel_that_says_it_cannot_be_captured_is_no_fallback(choose):
    choice, fallbacks = choose(Kernel("eager", PAGED_ATTENTION.reference, capturable=False))
    assert (choice.passed_over, fallbacks) == (("eager: cannot be captured",), ())
