"""The kit's kernel and chain checks, and what kernels excuse."""

# ruff: noqa: F811 (the `device` fixture is imported)

from dataclasses import replace

import pytest
import torch

from omnihal.platforms import Kernel
from omnihal.platforms.conformance import Failed, Unsupported
from omnihal.platforms.conformance.kernels import SINGLE_ROW_SEEDS
from omnihal.platforms.ops import OPS
from omnihal.platforms.ops.random_tensors import RandomTensors
from omnihal.platforms.ops.verdict_cache import VerdictCache
from tests.platforms.conformance.running import device, on_device, one_thread, passes, run  # noqa: F401
from tests.platforms.offering import Offering


def offer(platform, patch, **kernels):
    patch.setattr(platform, "kernels", lambda op: (kernels[op],) if op in kernels else ())


def test_a_missing_aten_op_is_excused_only_by_kernels_for_every_dtype(device, monkeypatch):
    def missing(real, *call):
        raise NotImplementedError("no cumsum")

    on_device("cumsum", missing)(device, monkeypatch)
    sampler, experts = (Kernel("ours", OPS[op].reference) for op in ("sample", "experts"))
    offer(device, monkeypatch, sample=sampler, experts=experts)
    with pytest.raises(Unsupported, match="kernels for sample and experts make it unnecessary"):
        run(device, "aten/cumsum/float32")
    for too_few in (
        {"sample": replace(sampler, dtypes=(torch.float32,)), "experts": experts},
        {"sample": sampler},
    ):
        offer(device, monkeypatch, **too_few)
        with pytest.raises(NotImplementedError):
            run(device, "aten/cumsum/float32")


@pytest.mark.parametrize(
    ("kernel", "reason"),
    [
        (Kernel.absent("ours", "not installed"), "not installed"),
        (Kernel("ours", torch.neg, dtypes=(torch.float16,)), "does not take float32"),
        (Kernel("ours", torch.neg, declines=lambda spec: "too narrow"), "too narrow"),
    ],
)
@pytest.mark.parametrize("name", ["kernel/swiglu/ours/float32", "chain/ours/float32"])
def test_a_kernel_that_stands_aside_is_unsupported(kernel, reason, name):
    with pytest.raises(Unsupported, match=reason):
        run(Offering(swiglu=[kernel]), name)


def test_every_candidate_is_compared_whatever_its_cached_verdict(monkeypatch):
    monkeypatch.setattr(VerdictCache, "has_passed", lambda *key: True)
    right = OPS["swiglu"].reference
    platform = Offering(swiglu=[Kernel("ours", right), Kernel("ours", lambda x: right(x) * 1.001)])
    assert passes(platform, "kernel/swiglu/ours/float32")
    with pytest.raises(Failed, match="off the reference"):
        run(platform, "kernel/swiglu/ours-2/float32")


def test_a_kernel_is_compared_at_the_page_size_that_it_asks_for():
    op, sizes = OPS["paged_attention"], []

    def attend(q, cache, batch):
        sizes.append(cache.keys.shape[1])
        return op.reference(q, cache, batch)

    run(
        Offering(paged_attention=[Kernel("ours", attend, page_size=64)]),
        "kernel/paged_attention/ours/float32",
    )
    assert set(sizes) == {64, 256} and len(sizes) >= len(op.examples)


def test_a_kernel_that_drops_the_end_of_a_long_context_fails_the_long_check():
    def attend(q, cache, batch):
        return OPS["paged_attention"].reference(
            q, cache, batch._replace(lengths=batch.lengths.clamp(max=8192))
        )

    platform = Offering(paged_attention=[Kernel("ours", attend)])
    with pytest.raises(Failed, match="off the reference"):
        run(platform, "kernel/paged_attention/ours/long")


def test_the_seeds_give_a_single_draw_every_kind_of_settings():
    op = OPS["sample"]

    def kinds(seeds):
        draws = (op.sample(op.examples[0], RandomTensors(torch.device("cpu"), seed))[1] for seed in seeds)
        return {(float(draw.temperature), int(draw.top_k), float(draw.top_p)) for draw in draws}

    assert kinds(SINGLE_ROW_SEEDS) == kinds(range(100))


def test_a_kernel_that_bakes_in_a_length_fails_in_a_graph(device, monkeypatch):
    if not device.info.graphs:
        pytest.skip("this architecture has no graphs")

    def attend(q, cache, batch):
        lengths = torch.cat([batch.lengths.new_full((1,), length) for length in batch.host_lengths])
        return OPS["paged_attention"].reference(q, cache, batch._replace(lengths=lengths))

    offer(device, monkeypatch, paged_attention=Kernel("ours", attend))
    with pytest.raises(Failed, match="in a graph, it is off"):
        run(device, "kernel/paged_attention/ours/float32")


def test_a_kernel_that_misses_a_wait_passes_alone_and_fails_in_the_chain(device, monkeypatch):
    if not device.info.graphs:
        pytest.skip("this architecture has no graphs")
    latest = {}

    def producer(*arguments):
        latest["result"] = OPS["causal_conv"].reference(*arguments)
        return latest["result"]

    def hasty(x, weight, eps):
        """Straight after the producer in a graph, it reads what that wrote one replay ago."""
        if latest and x.data_ptr() == latest["result"].data_ptr():
            stale = latest.setdefault(x.shape, x.clone())
            result = OPS["rms_norm"].reference(stale, weight, eps)
            stale.copy_(x)
            return result
        return OPS["rms_norm"].reference(x, weight, eps)

    patient = Kernel("ours", OPS["rms_norm"].reference)
    offer(device, monkeypatch, causal_conv=Kernel("ours", producer), rms_norm=patient)
    assert passes(device, "chain/ours/float32")
    latest.clear()
    offer(device, monkeypatch, causal_conv=Kernel("ours", producer), rms_norm=Kernel("ours", hasty))
    assert passes(device, "kernel/rms_norm/ours/float32")
    with pytest.raises(Failed, match=r"rms_norm, kernel \d+ of"):
        run(device, "chain/ours/float32")
