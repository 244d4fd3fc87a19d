"""The record of a quantised weight, and the reference of its product."""

import pytest
import torch
from torch.testing import assert_close

from omnihal.platforms.fallbacks import Fallbacks
from omnihal.platforms.ops import OPS, quantised_projection
from omnihal.platforms.ops.quantise import encode, quantise
from omnihal.platforms.ops.quantised_projection import QUANTISED_PROJECT, QuantisedSpec, random_quantised
from omnihal.platforms.ops.quantised_weight import QuantisedWeight, concatenate
from omnihal.platforms.ops.random_tensors import RandomTensors
from omnihal.platforms.ops.selection import Selector
from omnihal.platforms.ops.table import OpTable

F32 = torch.float32
each_layout = pytest.mark.parametrize("layout", ["fp8", "int8", "int4"])


def normal(*shape):
    return RandomTensors("cpu").normal(shape, F32, std=0.02)


def test_every_fp8_byte_reads_as_torch_reads_it(platform):
    codes = torch.tensor([[code for code in range(256) if code & 127 != 127]], dtype=torch.uint8)
    weight = QuantisedWeight(codes, torch.ones(1, 1), None, "fp8").apply(lambda t: t.to(platform.device))
    assert torch.equal(weight.dequantise(F32).cpu(), codes.view(torch.float8_e4m3fn).float())


def test_fp8_rounds_as_torch_does():
    levels = torch.arange(-(2**15), 2**15).short().view(torch.float16).float()
    levels = levels[levels.abs() <= 448]
    rounded = encode(levels, "fp8").view(torch.float8_e4m3fn)
    assert torch.equal(rounded.float(), levels.to(torch.float8_e4m3fn).float())


def test_the_low_nibble_comes_first():
    values, scales = torch.tensor([[0xF0, 0x19]], dtype=torch.uint8), torch.tensor([[1.0, -2]])
    assert QuantisedWeight(values, scales, None, "int4").dequantise(F32).tolist() == [[-8, 7, -2, 14]]
    zeros = torch.tensor([[0, 16]], dtype=torch.int8)
    assert QuantisedWeight(values, scales, zeros, "int4").dequantise(F32).tolist() == [[0, 15, 14, 30]]


@pytest.mark.parametrize("block", [(5, 12), (1, 12), (1, 4), (2, 8), (128, 128)])
def test_each_value_gets_the_scale_of_its_block(block):
    scales = normal(-(-5 // block[0]), -(-12 // block[1]))
    weight = QuantisedWeight.of_blocks(torch.ones(5, 12, dtype=torch.int8), scales, None, "int8", block)
    expected = [[scales[o // block[0], i // block[1]] for i in range(12)] for o in range(5)]
    assert torch.equal(weight.dequantise(F32), torch.tensor(expected))


@each_layout
@pytest.mark.parametrize("bounds", [(0, 64), (32, 96), (48, 96), (34, 40)])
def test_cutting_columns_loses_nothing(layout, bounds):
    weight = random_quantised(RandomTensors("cpu"), 6, 96, layout, 32, zeros=layout != "fp8")
    assert torch.equal(weight.columns(*bounds).dequantise(F32), weight.dequantise(F32)[:, slice(*bounds)])


@pytest.mark.parametrize("layout", ["int8", "int4"])
def test_stacking_unlike_weights_loses_nothing(layout):
    forms = [(96, torch.float16, False), (32, torch.bfloat16, True), (48, torch.float16, False)]
    parts = [random_quantised(RandomTensors("cpu"), 4, 96, layout, *form) for form in forms]
    assert torch.equal(concatenate(parts).dequantise(F32), torch.cat([p.dequantise(F32) for p in parts]))
    with pytest.raises(ValueError, match=f"{layout} and unquantised"):
        concatenate([parts[0], normal(4, 96)])


@pytest.mark.parametrize(("layout", "error"), [("fp8", 0.028), ("int8", 0.008), ("int4", 0.083)])
def test_quantising_leaves_the_error_of_the_layout(platform, layout, error):
    """Giving each group's largest weight the level -8, with no search, leaves 0.086 in int4."""
    weight = normal(64, 256)
    weight[3] = 0
    restored = quantise(weight.to(platform.device), layout).dequantise(F32).cpu()
    assert (restored - weight).norm() / weight.norm() < error
    assert not restored[3].any()


@each_layout
def test_a_weight_on_the_meta_device_has_the_real_sizes(layout):
    real, planned = (quantise(normal(8, 72).to(device), layout) for device in ("cpu", "meta"))
    assert (planned.shape, planned.group, planned.nbytes) == ((8, 72), real.group, real.nbytes)


@each_layout
def test_a_large_weight_is_dequantised_a_few_rows_at_a_time(layout, monkeypatch):
    spec = QuantisedSpec(F32, 4, 90, 64, layout, 32, bias=True, norm=True, gated=True, residual=True)
    x, weight, *rest = QUANTISED_PROJECT.sample(spec, RandomTensors("cpu"))
    sizes = []

    def run(op, *arguments):
        if op is OPS["project"]:
            sizes.append(arguments[1].numel())
        return op.reference(*arguments)

    monkeypatch.setattr(quantised_projection, "MOST_DEQUANTISED", 2048)
    expected = OPS["project"].reference(x, weight.dequantise(F32), *rest)
    assert_close(QUANTISED_PROJECT.definition(run, x, weight, *rest), expected)
    assert max(sizes) == 2048


@each_layout
def test_the_table_takes_a_quantised_weight_in_a_graph(platform, layout):
    if not platform.info.graphs:
        pytest.skip("the device has no graphs")
    ops, make = OpTable(Selector(platform, Fallbacks(strict=True))), RandomTensors(platform.device)
    weight = random_quantised(make, 40, 128, layout, 128)
    x, total = make.normal((2, 128), F32), make.normal((2, 40), F32)
    with ops.for_graph():
        ops.add_projection(total, x, weight, None)
        with platform.capture() as graph:
            result = ops.add_projection(total, x, weight, None)
    x.copy_(make.normal((2, 128), F32))
    graph.replay()
    assert_close(result.cpu(), total.cpu() + x.cpu() @ weight.dequantise(F32).cpu().T)
    graph.release()
