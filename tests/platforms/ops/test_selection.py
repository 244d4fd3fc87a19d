"""How a kernel is chosen, what counts as a fallback, and when an earlier verdict stands."""

import functools
import importlib.util
from dataclasses import replace

import pytest
import torch

from omnihal.platforms import Kernel
from omnihal.platforms.errors import FallbackRefused
from omnihal.platforms.fallbacks import Fallbacks
from omnihal.platforms.ops import OPS, selection, verdict_cache
from omnihal.platforms.ops.attention import PAGED_ATTENTION, ROPE_STORE, SELF_ATTENTION, PagedSpec
from omnihal.platforms.ops.convolution import CAUSAL_CONV, ConvSpec
from omnihal.platforms.ops.projection import PROJECT, RMS_NORM, ProjectSpec, RowSpec, rms_norm
from omnihal.platforms.ops.random_tensors import RandomTensors
from omnihal.platforms.ops.sampling import SAMPLE, SampleSpec
from omnihal.platforms.ops.selection import Selector
from omnihal.platforms.ops.table import OpTable
from omnihal.platforms.ops.verify import Verdict, verify
from tests.platforms.offering import Offering

F32, BF16 = torch.float32, torch.bfloat16
ROW, PAGED = RowSpec(F32, 4, 72), PagedSpec(F32, 2, 1, 4, 2, 16)
GOOD = Kernel("good", rms_norm)


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


def raises(*arguments):
    raise RuntimeError("no kernel image\nand a long trace")


def scaled(x, weight, eps, factor=1.0):
    return rms_norm(x, weight, eps) * factor


def choose(*kernels, spec=ROW, strict=False):
    return Selector(Offering(rms_norm=kernels), Fallbacks(strict)).choose(RMS_NORM, spec)


def test_absent_and_declining_kernels_are_no_fallback():
    choice = choose(
        Kernel.absent("a", "not installed"),
        Kernel("b", raises, dtypes=(BF16,)),
        Kernel("c", raises, declines=lambda spec: f"not {spec.width} wide"),
        GOOD,
        Kernel("never tried", raises),
        strict=True,
    )
    assert choice.kernel is GOOD
    assert choice.passed_over == ("a: not installed", "b: does not take float32", "c: not 72 wide")


@pytest.mark.parametrize(
    ("bad", "dtype", "cause"),
    [
        (Kernel("bad", raises), F32, "RuntimeError: no kernel image"),
        (Kernel("bad", rms_norm, declines=raises), F32, "RuntimeError: no kernel image"),
        (Kernel("bad", functools.partial(scaled, factor=1.001)), F32, "the reference by"),
        (Kernel("bad", functools.partial(scaled, factor=1.02)), BF16, "the reference by"),
        (Kernel("bad", functools.partial(scaled, factor=torch.nan)), F32, "the reference by"),
        (Kernel("bad", lambda x, weight, eps: rms_norm(x, weight, 0)), BF16, "the reference by"),
        (Kernel("bad", lambda *arguments: rms_norm(*arguments).float()), BF16, "it gives torch.float32"),
    ],
)
def test_a_failing_kernel_gives_way_is_logged_once_and_is_fatal_when_strict(caplog, bad, dtype, cause):
    fallbacks, spec = Fallbacks(), ROW._replace(dtype=dtype)
    selector = Selector(Offering(rms_norm=(bad, GOOD)), fallbacks)
    for tokens in (1, 4, 4):
        assert selector.choose(RMS_NORM, spec._replace(tokens=tokens)).kernel is GOOD
    (fallback,) = fallbacks.all()
    assert fallback.subject.startswith("bad rms_norm") and cause in fallback.cause
    assert caplog.messages == [f"falling back from {fallback}"]
    with pytest.raises(FallbackRefused, match=cause):
        choose(bad, GOOD, spec=spec, strict=True)


@pytest.mark.parametrize(("dtype", "factor"), [(F32, 1.001), (BF16, 1.02)])
@pytest.mark.parametrize("name", [name for name in OPS if name != "sample"])
def test_no_tolerance_admits_a_slightly_wrong_kernel(name, dtype, factor):
    op = OPS[name]
    wrong = Kernel("wrong", lambda *arguments: op.reference(*arguments) * factor)
    spec = op.examples[-1]._replace(dtype=dtype)
    assert verify(Offering(), op, Kernel("right", op.reference), spec, False) == Verdict()
    assert "the reference by" in verify(Offering(), op, wrong, spec, False).failure


def test_running_out_of_memory_in_a_comparison_costs_no_kernel():
    room = []

    def hungry(*arguments):
        if not room:
            raise torch.OutOfMemoryError("no room")
        return rms_norm(*arguments)

    selector = Selector(Offering(rms_norm=(Kernel("hungry", hungry), GOOD)), Fallbacks(strict=True))
    with pytest.raises(torch.OutOfMemoryError):
        selector.choose(RMS_NORM, ROW)
    room.append(True)
    assert selector.choose(RMS_NORM, ROW).provider == "hungry"


def test_a_failure_in_one_dtype_leaves_the_others_fused():
    kernel = Kernel("half", lambda x, *rest: raises() if x.dtype == F32 else rms_norm(x, *rest))
    fallbacks = Fallbacks()
    selector = Selector(Offering(rms_norm=(kernel,)), fallbacks)
    providers = [selector.choose(RMS_NORM, ROW._replace(dtype=dtype)).provider for dtype in (F32, BF16)]
    assert providers == ["reference", "half"]
    assert [fallback.subject for fallback in fallbacks.all()] == ["half rms_norm in float32"]


def test_a_platform_that_cannot_list_its_kernels_falls_back(monkeypatch):
    platform, fallbacks = Offering(), Fallbacks()
    monkeypatch.setattr(platform, "kernels", raises)
    assert Selector(platform, fallbacks).choose(RMS_NORM, ROW).provider == "reference"
    assert [fallback.subject for fallback in fallbacks.all()] == ["the kernels for rms_norm"]


@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize(
    ("op", "spec", "parts"),
    [
        (PROJECT, ProjectSpec(F32, 2, 24, 16, norm=True, gated=True), ["rms_norm", "swiglu"]),
        (SELF_ATTENTION, PAGED, ["rope_store", "attention"]),
    ],
)
def test_kernels_of_small_ops_serve_the_fused_ones(op, spec, parts, fused):
    calls = []

    def counted(name, *arguments):
        calls.append(name)
        return OPS[name].reference(*arguments)

    platform = Offering(**{name: [Kernel("counted", functools.partial(counted, name))] for name in parts})
    table = OpTable(Selector(platform, Fallbacks(strict=True), fused=fused))
    table.run(op, *op.sample(spec, RandomTensors("cpu")))
    calls.clear()
    result = table.run(op, *op.sample(spec, RandomTensors("cpu")))
    assert calls == (parts if fused else [])
    assert torch.equal(result, op.reference(*op.sample(spec, RandomTensors("cpu"))))


@pytest.mark.parametrize(
    ("op", "spec", "damage", "cause"),
    [
        (RMS_NORM, ROW, lambda x, *rest: x[-1, -1].add_(1), "changes an input"),
        (
            PROJECT,
            ProjectSpec(BF16, 1, 2048, 1024),
            lambda x, w, *rest: w[-1, -1].add_(1),
            "changes an input",
        ),
        (PAGED_ATTENTION, PAGED, lambda q, cache, batch: cache.values.nan_to_num_(), "changes an input"),
        (PAGED_ATTENTION, PAGED, lambda q, cache, batch: batch.lengths.add_(1), "changes an input"),
        (PAGED_ATTENTION, PAGED, lambda q, cache, batch: batch.host_lengths.pop(), "changes an input"),
        (SAMPLE, SampleSpec(F32, 2, 37), lambda logits, draw, *rest: draw.step.add_(1), "changes an input"),
        (SAMPLE, SampleSpec(F32, 2, 37, True), lambda *a: a[3].seen.fill_(True), "writes where"),
        (ROPE_STORE, PAGED, lambda *arguments: arguments[3].keys.nan_to_num_(), "writes where"),
        (ROPE_STORE, PAGED, lambda *arguments: arguments[3].values.fill_(torch.nan), "writes where"),
        (CAUSAL_CONV, ConvSpec(F32, 8, 8, 3, 8), lambda *a: a[4].before.zero_(), "changes an input"),
        (CAUSAL_CONV, ConvSpec(F32, 8, 8, 3, 8), lambda *a: a[4].after.zero_(), "the reference by"),
    ],
)
def test_a_right_result_does_not_excuse_a_stray_write(op, spec, damage, cause):
    def run(*arguments):
        result = op.reference(*arguments)
        damage(*arguments)
        return result

    assert cause in (verify(Offering(), op, Kernel("stray", run), spec, False).failure or "passed")


def test_a_write_that_rounds_differently_is_no_stray_write():
    def run(*arguments):
        result = CAUSAL_CONV.reference(*arguments)
        arguments[4].after[:, ::20].view(torch.int16).add_(1)
        return result

    spec = ConvSpec(BF16, 8, 4, 7, 512, dilation=9, snake=True)
    assert verify(Offering(), CAUSAL_CONV, Kernel("one step off", run), spec, False) == Verdict()


@pytest.fixture
def compared(monkeypatch):
    """The provider of each kernel that is compared with its reference."""
    providers = []

    def recording(platform, op, kernel, *rest):
        providers.append(kernel.provider)
        return verify(platform, op, kernel, *rest)

    monkeypatch.setattr(selection, "verify", recording)
    return providers


def test_a_pass_is_remembered_and_a_failure_is_not(compared):
    for _ in range(2):
        assert choose(Kernel("bad", raises), GOOD).kernel is GOOD
    assert compared == ["bad", "good", "bad"]


def test_a_new_version_spec_or_device_is_compared_again(compared, monkeypatch):
    choose(GOOD)
    choose(replace(GOOD, version="2"))
    choose(GOOD, spec=ROW._replace(width=80))
    info = Offering().info
    for change in ({"hardware": "another card"}, {"versions": (("torch", "9"),)}, {}):
        monkeypatch.setattr(Offering, "info", replace(info, **change))
        choose(GOOD)
    assert len(compared) == 5


def test_a_change_to_a_file_beside_the_kernel_is_compared_again(compared, tmp_path):
    (tmp_path / "fast.py").write_text("def run(*arguments):\n    return inner(*arguments)\n")
    module_spec = importlib.util.spec_from_file_location("fast", tmp_path / "fast.py")
    module = importlib.util.module_from_spec(module_spec)
    module_spec.loader.exec_module(module)
    module.inner = rms_norm
    counts = []
    for source in ("BLOCK = 64", "BLOCK = 64", "BLOCK = 32"):
        (tmp_path / "tuning.py").write_text(source)
        verdict_cache._source_digest.cache_clear()  # A process reads each folder once.
        choose(Kernel("fast", module.run))
        counts.append(len(compared))
    assert counts == [1, 1, 2]


@pytest.mark.parametrize(
    "make",
    [
        lambda factor: lambda *arguments: scaled(*arguments, factor),
        lambda factor: lambda *arguments, factor=factor: scaled(*arguments, factor),
        lambda factor: functools.partial(scaled, factor=factor),
    ],
    ids=["closure", "default", "partial"],
)
def test_a_pass_does_not_cover_the_same_source_with_other_values(make):
    assert choose(Kernel("fast", make(1.0))).provider == "fast"
    assert choose(Kernel("fast", make(1.5))).provider == "reference"


def test_a_cache_that_cannot_be_written_only_costs_a_comparison(compared, tmp_path):
    (tmp_path / "cache").write_text("a file, where the folder should be")
    assert [choose(GOOD, strict=True).kernel for _ in range(2)] == [GOOD, GOOD]
    assert compared == ["good", "good"]
