"""The Triton kernels for quantised weights agree with the references."""

from dataclasses import replace
from functools import partial

import pytest
import torch

from omnihal.platforms import Kernel, Platform
from omnihal.platforms.cross_compile.cards import CARDS
from omnihal.platforms.fallbacks import Fallbacks
from omnihal.platforms.ops.fp8_projection import FP8_PROJECT
from omnihal.platforms.ops.quantised_projection import QUANTISED_PROJECT, QuantisedSpec
from omnihal.platforms.ops.random_tensors import RandomTensors
from omnihal.platforms.ops.selection import Selector
from omnihal.platforms.ops.table import OpTable
from omnihal.platforms.ops.verify import Verdict, verify
from tests.platforms.offering import Offering

F16, F32 = torch.float16, torch.float32
FUSED = dict.fromkeys(("bias", "norm", "gated", "residual"), True)
PREFILL = QuantisedSpec(F16, 128, 32, 384, "fp8", 384)


FORMS = [("fp8", 0, False), ("fp8", 128, False), ("int8", 48, True), ("int4", 32, False), ("int4", 128, True)]


@pytest.fixture
def check(platform):
    kernel = next((k for k in platform.kernels("quantised_project") if k.provider == "triton"), None)
    if kernel is None or not kernel.native or platform.info.simulated:
        pytest.skip("this platform runs no Triton kernel")

    def check(tokens, outputs, inputs, layout, group, zeros, **extras):
        dtype = torch.bfloat16 if torch.bfloat16 in platform.info.dtypes else F16
        spec = QuantisedSpec(dtype, tokens, outputs, inputs, layout, group or inputs, F16, zeros, **extras)
        assert kernel.declines(spec) is None
        assert verify(platform, QUANTISED_PROJECT, kernel, spec, platform.info.graphs) == Verdict()

    return check


@pytest.mark.parametrize("form", FORMS, ids=str)
def test_few_tokens_in_one_piece_of_a_row_and_in_several(check, monkeypatch, form):
    check(4, 6, 384, *form)
    monkeypatch.setattr("omnihal.platforms.triton.quantised_tiles.SMALL", 0)
    check(1, 14, 8448, *form, **FUSED)


@pytest.mark.parametrize("tokens", [1, 2, 4, 16])
def test_a_small_fp8_weight_with_a_scale_for_each_row(check, tokens):
    check(tokens, 38, 1536, *FORMS[0], **FUSED)


@pytest.mark.parametrize("form", FORMS, ids=str)
def test_tiles_that_share_a_rows_inputs(check, form):
    check(8, 70, 384, *form, **FUSED)


def test_several_tiles_of_tokens(check):
    check(256, 24, 128, "int4", 32, True)


@pytest.mark.parametrize("form", FORMS[1:], ids=str)
def test_a_weight_that_is_unpacked_in_runs_of_rows(check, monkeypatch, form):
    monkeypatch.setattr("omnihal.platforms.triton.quantised_tiles.TILED_TOKENS", 0)
    monkeypatch.setattr("omnihal.platforms.triton.quantised_matmul.MOST_UNPACKED", 1 << 15)
    check(8, 138, 384, *form)


def scaled_by_blocks(x, weight, x_scales, weight_scales, out_dtype):
    """Stands in for torch on Hopper, which takes the scales of 128 inputs only in this layout."""
    assert len(x) % 4 == 0 and x_scales.stride() == (1, len(x)) and weight_scales.is_contiguous()
    x, weight = x.float() * x_scales.repeat_interleave(128, 1), weight.float()
    return (x @ (weight * weight_scales.repeat_interleave(128, 0))).to(out_dtype)


@pytest.mark.parametrize(
    "more", [{}, FUSED | {"dtype": F32}, {"group": 128, "norm": True}], ids=["rows", "fused", "blocks"]
)
def test_activations_are_rounded_as_the_reference_rounds_them(monkeypatch, more):
    """float32 stands for bfloat16, which the interpreter lacks, where unscaled sums need its range."""
    spec = PREFILL._replace(tokens=8, **more)
    pytest.importorskip("triton", minversion="3.6")
    pytest.importorskip("torch", minversion="2.13", reason="older ones scale no rows on the CPU")
    from omnihal.platforms.devices.interpreter.interpreting import interpret

    if spec.group == 128:
        monkeypatch.setattr(torch, "_scaled_mm", scaled_by_blocks)
    (kernel,) = CARDS["sm_89"].kernels("fp8_project")
    kernel = replace(kernel, run=partial(interpret, kernel.run))
    assert verify(Platform(), FP8_PROJECT, kernel, spec, capture=False) == Verdict()
    assert "off the reference" in verify(Platform(), QUANTISED_PROJECT, kernel, spec, capture=False).failure


@pytest.mark.parametrize(
    ("spec", "offered", "op"),
    [
        (PREFILL, True, FP8_PROJECT),
        (PREFILL, False, QUANTISED_PROJECT),
        (PREFILL._replace(dtype=F32), True, QUANTISED_PROJECT),
        (PREFILL._replace(layout="int8"), True, QUANTISED_PROJECT),
    ],
)
def test_activations_are_rounded_only_in_16_bits_and_for_a_kernel(spec, offered, op):
    platform = Offering(fp8_project=[Kernel("units", FP8_PROJECT.reference)] * offered)
    x, weight, *rest = op.sample(spec, RandomTensors(platform.device))
    result = OpTable(Selector(platform, Fallbacks(strict=True))).project(x, weight)
    assert torch.equal(result, op.reference(x, weight, *rest))


def test_rounding_the_activations_moves_a_result_by_a_few_percent():
    arguments = FP8_PROJECT.sample(
        PREFILL._replace(dtype=F32, norm=True), RandomTensors("cpu", outliers=True)
    )
    exact = QUANTISED_PROJECT.reference(*arguments)
    assert 0.02 < (FP8_PROJECT.reference(*arguments) - exact).norm() / exact.norm() < 0.03
