"""Every kernel that the platform offers agrees with its op's reference."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from omnihal.platforms import Kernel
from omnihal.platforms.devices.cpu import CpuPlatform
from omnihal.platforms.fallbacks import Fallbacks
from omnihal.platforms.ops import OPS
from omnihal.platforms.ops.projection import Norm, ProjectSpec, rms_norm
from omnihal.platforms.ops.random_tensors import RandomTensors
from omnihal.platforms.ops.selection import Selector, reason_to_decline
from omnihal.platforms.ops.table import OpTable
from omnihal.platforms.ops.verify import Verdict, verify
from tests.platforms.ops.specs import SEEDS, SPECS

each_op = pytest.mark.parametrize("op", OPS.values(), ids=OPS)


@each_op
def test_a_sample_has_the_spec_that_it_was_made_for(op):
    for spec in op.examples:
        arguments = op.sample(spec, RandomTensors("cpu"))
        assert op.spec(*arguments) == spec
        assert not op.reference(*arguments).isnan().any()


@pytest.mark.heavy
@each_op
def test_no_kernel_fails_on_the_examples(platform, op):
    fallbacks = Fallbacks()
    selector = Selector(platform, fallbacks)
    for dtype in platform.info.dtypes:
        for spec in op.examples:
            selector.choose(op, spec._replace(dtype=dtype))
    assert fallbacks.all() == ()


@pytest.mark.heavy
@each_op
def test_every_kernel_agrees_with_the_reference_on_random_specs(platform, op):
    kernels, info, compared = platform.kernels(op.name), platform.info, set()

    @settings(max_examples=25)
    @given(SPECS[op.name], st.sampled_from(info.dtypes), SEEDS)
    def check(spec, dtype, seed):
        spec = spec._replace(dtype=dtype)
        for kernel in kernels:
            if reason_to_decline(kernel, spec, info.simulated) is None:
                verdict = verify(platform, op, kernel, spec, info.graphs and kernel.capturable, seed)
                assert verdict == Verdict(), kernel.provider
                compared.add(kernel.provider)

    check()
    if not compared:
        pytest.skip(f"no kernel for {op.name} runs on {info.name}")


def test_verification_holds_one_copy_of_a_large_weight(platform, monkeypatch):
    project, weights = OPS["project"], []

    def sample(spec, make):
        arguments = project.sample(spec, make)
        weights.append(arguments[1])
        return arguments

    def verdict(run):
        spec, op = ProjectSpec(torch.float32, 1, 40, 32), replace(project, sample=sample)
        return verify(platform, op, Kernel("ours", run), spec, platform.info.graphs)

    monkeypatch.setattr("omnihal.platforms.ops.random_tensors._LARGE", 1000)
    assert verdict(project.reference) == Verdict()
    assert len(weights) > 1 and all(weight is weights[0] for weight in weights)
    assert "off the reference" in verdict(lambda *arguments: project.reference(*arguments) * 2).failure


def share_misrounded(norm, dtype):
    """The share of results that are not the 16-bit value nearest to the float64 one."""
    make = RandomTensors("cpu")
    x, weight = make.normal((7, 1024), dtype), make.normal((1024,), dtype, std=0.3, mean=1)
    exact = x.double() / (x.double().square().mean(-1, keepdim=True) + 1e-6).sqrt() * weight.double()
    return (norm(x, weight, 1e-6) != exact.to(dtype)).float().mean()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_rms_norm_rounds_once(platform, dtype):
    if dtype not in platform.info.dtypes:
        pytest.skip(f"the device has no {dtype}")
    table, device = OpTable(Selector(platform, Fallbacks(strict=True))), platform.device

    def chosen(x, weight, eps):
        return table.rms_norm(x.to(device), Norm(weight.to(device), eps)).cpu()

    def rounding_before_the_weight(x, weight, eps):
        return rms_norm(x, torch.ones_like(weight), eps) * weight

    # float32's own error tips a few values over a rounding boundary. A second rounding tips a quarter.
    assert share_misrounded(rms_norm, dtype) < 0.005
    assert share_misrounded(chosen, dtype) < 0.005
    assert share_misrounded(rounding_before_the_weight, dtype) > 0.1


@pytest.mark.parametrize("accumulates", [False, True])
def test_a_projection_is_added_in_place_only_where_the_platform_says_that_works(accumulates):
    class Port(CpuPlatform):
        @property
        def info(self):
            return replace(super().info, accumulates=accumulates)

        def kernels(self, op):
            return [Kernel("few tokens", None, declines=lambda spec: "too many")]

    ops, x, weight = OpTable(Selector(Port(), Fallbacks())), torch.randn(3, 8), torch.randn(4, 8)
    total = torch.randn(3, 4)
    expected = total + x @ weight.T
    result = ops.add_projection(total, x, weight, None)
    torch.testing.assert_close(result, expected)
    assert (result is total) == accumulates
