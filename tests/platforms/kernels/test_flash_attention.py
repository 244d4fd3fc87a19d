"""Which attention library serves, with which page size, and why the others do not."""

import subprocess
import sys
from dataclasses import replace
from importlib import metadata
from types import SimpleNamespace

import pytest
import torch

from omnihal.platforms import Kernel
from omnihal.platforms.devices import musa
from omnihal.platforms.fallbacks import Fallbacks
from omnihal.platforms.kernels.flash_attention import flash_attention_kernels
from omnihal.platforms.ops import OPS
from omnihal.platforms.ops.attention import PAGED_ATTENTION, PagedSpec
from omnihal.platforms.ops.random_tensors import RandomTensors
from omnihal.platforms.ops.selection import Selector
from omnihal.platforms.ops.table import OpTable
from tests.platforms.kernels.flash_stand_ins import MODULES, install
from tests.platforms.offering import Offering

DECODE = PagedSpec(torch.bfloat16, 4, 1, 4, 2, 16)
PREFILL = PagedSpec(torch.float16, 2, 8, 4, 2, 16)
WHOLE = PREFILL._replace(causal=False, whole=True)
AMPERE, HOPPER, BLACKWELL, S5000 = ("cuda", 8, 0), ("cuda", 9, 0), ("cuda", 10, 0), ("musa", 3, 1)

SERVING = [
    ("FA2 2.5.0", AMPERE, "flash-attn 2 kvcache", 256),
    ("FA2 2.6.3", AMPERE, "flash-attn 2 varlen", 256),
    ("FA2 2.8.3", BLACKWELL, "flash-attn 2 varlen", 256),
    ("FA2 main", HOPPER, "flash-attn 2 varlen", 256),
    ("FA3 2.7.2", HOPPER, "flash-attn 3 varlen", 256),
    ("FA3 2.7.4", HOPPER, "flash-attn 3 kvcache", 256),
    ("FA3 2.7.4", AMPERE, "flash-attn 3 kvcache", 256),
    ("FA3 2.8.3", ("cuda", 8, 9), "flash-attn 3 kvcache", 16),
    ("FA3 2.8.1", HOPPER, "flash-attn 3 kvcache", 16),
    ("FA3 2.8.3", HOPPER, "flash-attn 3 kvcache", 16),
    ("FA3 as a package", HOPPER, "flash-attn 3 kvcache", 16),
    ("FA4 old", BLACKWELL, "flash-attn 4 varlen", 128),
    ("FA4 beta27", HOPPER, "flash-attn 4 varlen", 16),
    ("FA4 beta27", ("cuda", 11, 0), "flash-attn 4 varlen", 16),
    ("MATE 0.1.3", S5000, "mate kvcache", 64),
    ("MATE 0.2.2", S5000, "mate kvcache", 64),
]
each_release = pytest.mark.parametrize(
    ("release", "card", "provider", "page_size"), SERVING, ids=[case[0] for case in SERVING]
)


@pytest.fixture
def offered(monkeypatch):
    """The candidates on a machine with this card and these releases."""

    def candidates(card, *releases):
        install(monkeypatch, *releases)
        if not hasattr(torch, card[0]):
            monkeypatch.setattr(torch, card[0], SimpleNamespace(), raising=False)
        module = getattr(torch, card[0])
        monkeypatch.setattr(module, "get_device_capability", lambda device=None: card[1:], raising=False)
        return flash_attention_kernels("paged_attention", card[0])

    return candidates


def settle(kernels, spec=DECODE):
    """The choice at the page size that an engine would take, and the fallbacks on the way."""
    fallbacks = Fallbacks()
    table = OpTable(Selector(Offering(paged_attention=kernels), fallbacks))
    choice = table.selector.choose(PAGED_ATTENTION, spec._replace(page_size=table.page_size(spec)))
    return choice, [str(fallback) for fallback in fallbacks.all()]


@each_release
def test_a_release_serves_with_its_page_size(offered, release, card, provider, page_size):
    kernels = offered(card, release)
    for spec in (DECODE, PREFILL, DECODE._replace(window=9), PREFILL._replace(window=3), WHOLE):
        choice, fallbacks = settle(kernels, spec)
        assert (choice.provider, choice.spec.page_size, fallbacks) == (provider, page_size, [])
        assert choice.kernel.follows_length and choice.kernel.native


@each_release
def test_front_padding_and_stale_host_lengths_change_nothing(offered, release, card, provider, page_size):
    choice, _ = settle(offered(card, release), PREFILL)
    q, cache, batch = PAGED_ATTENTION.sample(choice.spec, RandomTensors("cpu", whole_pages=True))
    batch.lengths[1] = 3
    cache.values[batch.table[1, 0]] = cache.values[batch.table[1, 0]].nan_to_num()
    batch = batch._replace(host_lengths=[1, 1])
    real = [*range(7), 11, 12, 13]
    result, expected = choice.kernel.run(q, cache, batch), PAGED_ATTENTION.reference(q, cache, batch)
    torch.testing.assert_close(result[real], expected[real], atol=2e-3, rtol=2e-3)


@pytest.mark.parametrize(
    ("card", "provider"), [(HOPPER, "flash-attn 3 kvcache"), (BLACKWELL, "flash-attn 2 varlen")]
)
def test_the_best_library_for_the_card_is_taken(offered, card, provider):
    choice, fallbacks = settle(offered(card, "FA2 2.8.3", "FA3 2.8.3", "FA4 beta27"))
    assert (choice.provider, fallbacks) == (provider, [])


@pytest.mark.parametrize(
    ("release", "card", "change", "reason"),
    [
        ("FA2 2.8.3", ("cuda", 7, 5), {"page_size": 256}, "has no paged attention for architecture 7.5"),
        ("FA3 2.7.2", AMPERE, {"page_size": 256}, "3 varlen: has no paged attention for architecture 8.0"),
        ("FA3 2.8.3", BLACKWELL, {}, "3 kvcache: has no paged attention for architecture 10.0"),
        ("FA4 old", HOPPER, {}, "4 varlen: needs pages of 128 tokens"),
        ("FA4 old", BLACKWELL, {"page_size": 256}, "4 varlen: needs pages of exactly 128 tokens"),
        ("FA4 old", HOPPER, {"page_size": 128}, "4 varlen: has no paged attention for architecture 9.0"),
        ("FA4 beta27", ("cuda", 12, 0), {}, "4 varlen: has no paged attention for architecture 12.0"),
        ("MATE 0.2.2", ("musa", 2, 2), {"page_size": 64}, "has no paged attention for architecture 2.2"),
        ("MATE 0.2.2", S5000, {}, "mate kvcache: needs pages of 64 tokens"),
        ("FA3 2.8.3", HOPPER, {"dtype": torch.float32}, "3 kvcache: does not take float32"),
        ("FA3 2.8.3", HOPPER, {"head_dim": 20}, "multiples of 8, up to 256"),
        ("FA3 2.8.3", HOPPER, {"head_dim": 320}, "multiples of 8, up to 256"),
        ("FA3 2.8.3", HOPPER, {"causal": False}, "takes only causal batches"),
        ("FA3 2.8.3", HOPPER, {"causal": False, "whole": True, "window": 8}, "whole ones without a window"),
        ("MATE without windows", S5000, {"window": 8, "page_size": 64}, "has no sliding window"),
        ("FA2 without pages", AMPERE, {}, "flash-attn 2: this release has no paged entry point"),
        ("FA4 beta27", AMPERE, {}, "flash-attn 2: flash_attn has no flash_attn_varlen_func"),
        ("FA3 2.8.3", S5000, {}, "mate: not installed"),
    ],
)
def test_a_library_that_does_not_apply_says_why_and_is_no_fallback(offered, release, card, change, reason):
    spec = DECODE._replace(**change)
    selector = Selector(Offering(paged_attention=offered(card, release)), Fallbacks(strict=True))
    choice = selector.choose(PAGED_ATTENTION, spec)
    assert choice.kernel is None
    assert reason in "\n".join(choice.passed_over)


@pytest.mark.parametrize("release", ["FA3 2.8.3", "FA4 beta27"])
def test_a_release_that_takes_any_page_size_passes_with_large_pages(offered, release):
    selector = Selector(Offering(paged_attention=offered(HOPPER, release)), Fallbacks(strict=True))
    assert selector.choose(PAGED_ATTENTION, PREFILL._replace(page_size=256)).kernel


def test_a_kernel_that_works_only_at_a_later_ones_page_size_serves_there():
    reference = PAGED_ATTENTION.reference
    first = Kernel("first", reference, declines=lambda spec: "small pages" if spec.page_size < 64 else None)
    choice, _ = settle([first, Kernel("second", reference, page_size=64)])
    assert (choice.provider, choice.spec.page_size) == ("first", 64)


def test_on_musa_mate_outranks_tritons_fused_attention(offered, monkeypatch):
    def triton_kernels(op):
        return (Kernel("triton", OPS[op].reference, fp8_cache=True),)

    offered(S5000, "MATE 0.2.2")
    monkeypatch.setattr(musa, "triton_kernels", triton_kernels)
    card = SimpleNamespace(_architecture=S5000[1:])
    names = ("self_attention", "paged_attention")
    host = Offering(**{name: musa.MusaPlatform.kernels(card, name) for name in names})
    table = OpTable(Selector(host, Fallbacks(strict=True)))

    def providers(spec):
        spec = spec._replace(page_size=table.page_size(spec))
        return [table.selector.choose(OPS[name], spec).provider for name in names]

    assert providers(DECODE) == ["its parts", "mate kvcache"]
    assert providers(DECODE._replace(dtype=torch.float32)) == ["triton", "triton"]
    assert providers(DECODE._replace(fp8_cache=True)) == ["triton", "triton"]


def test_with_no_library_pages_keep_their_own_size(offered):
    choice, fallbacks = settle(offered(HOPPER))
    assert (choice.kernel, choice.spec.page_size, fallbacks) == (None, 16, [])
    assert choice.passed_over == tuple(f"flash-attn {n}: not installed" for n in (3, 2, 4))


def test_a_fault_that_no_signature_shows_gives_way_and_is_reported(offered):
    choice, (fallback,) = settle(offered(HOPPER, "FA3 without paging", "FA2 2.8.3"))
    assert (choice.provider, choice.spec.page_size) == ("flash-attn 2 varlen", 256)
    assert fallback.startswith("flash-attn 3 kvcache paged_attention in bfloat16")
    assert "does not support paged KV" in fallback


@pytest.mark.parametrize("claim", [{"whole_pages_from": None}, {"page_size": 1, "whole_pages_from": 1}])
def test_a_kernel_that_reads_further_than_it_declares_is_turned_away(offered, claim):
    (mate,) = offered(S5000, "MATE 0.2.2")
    choice, (fallback,) = settle([replace(mate, **claim)])
    assert choice.kernel is None and "the reference by nan" in fallback


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("raise ImportError('undefined symbol: _ZN3c10')", "ImportError: undefined symbol"),
        ("raise OSError('libcudart.so.12 is missing')", "OSError: libcudart"),
        ("import flash_attn_3_missing_binary", "No module named 'flash_attn_3_missing_binary'"),
    ],
)
def test_a_library_that_fails_at_import_is_absent(offered, monkeypatch, tmp_path, source, cause):
    offered(HOPPER, "FA2 2.8.3")
    (tmp_path / "flash_attn_interface.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "flash_attn_interface")
    choice, fallbacks = settle(flash_attention_kernels("paged_attention", "cuda"))
    assert (choice.provider, fallbacks) == ("flash-attn 2 varlen", [])
    assert (
        choice.passed_over[0].startswith("flash-attn 3: does not import") and cause in choice.passed_over[0]
    )


def test_the_version_is_the_distributions(offered, monkeypatch):
    monkeypatch.setattr(metadata, "version", {"flash-attn-4": "4.0.0b27"}.get)
    assert offered(HOPPER, "FA4 beta27")[-1].version == "4.0.0b27"


@pytest.mark.slow
def test_no_library_is_imported_until_paged_attention_is_asked_for(tmp_path, pytestconfig):
    for name in {module.partition(".")[0] for module in MODULES}:
        (tmp_path / f"{name}.py").write_text("print('imported', __name__)")
    program = (
        f"import sys; sys.path.insert(0, {str(tmp_path)!r})\n"
        "from omnihal.platforms.kernels.flash_attention import flash_attention_kernels\n"
        "print(flash_attention_kernels('project', 'cuda'))\n"
        "flash_attention_kernels('paged_attention', 'musa')"
    )
    output = subprocess.check_output([sys.executable, "-c", program], cwd=pytestconfig.rootpath, text=True)
    assert output.splitlines() == ["()", "imported mate"]


@pytest.fixture
def graphed(platform):
    """Asks before a test pretends to have another card."""
    if not platform.info.graphs:
        pytest.skip("needs graphs")
    return platform


def choose_on_device(platform, monkeypatch, kernels, spec, graphs=True):
    plain = [replace(kernel, native=False) for kernel in kernels]
    monkeypatch.setattr(platform, "kernels", lambda op: plain)
    return Selector(platform, Fallbacks(), graphs=graphs).choose(PAGED_ATTENTION, spec)


@each_release
def test_a_release_replays_with_new_lengths(
    graphed, monkeypatch, offered, release, card, provider, page_size
):
    spec = PREFILL._replace(page_size=page_size)
    choice = choose_on_device(graphed, monkeypatch, offered(card, release), spec)
    assert choice.provider == provider, choice.passed_over


def test_a_read_on_the_host_is_usable_but_not_in_a_graph(graphed, monkeypatch, offered):
    kvcache = [kernel for kernel in offered(AMPERE, "FA2 main") if kernel.provider.endswith("kvcache")]
    spec = PREFILL._replace(page_size=256)
    captured = choose_on_device(graphed, monkeypatch, kvcache, spec)
    assert captured.kernel is None and "usable, but not in a graph" in captured.passed_over[0]
    eager = choose_on_device(graphed, monkeypatch, kvcache, spec, graphs=False)
    assert eager.provider == "flash-attn 2 kvcache"
