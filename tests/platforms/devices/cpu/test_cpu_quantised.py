"""What the C product with quantised weights promises beyond agreeing with the reference on its samples."""

import ctypes
import mmap
import sys

import pytest
import torch

from omnihal.platforms import open_platform
from omnihal.platforms.devices.cpu import quantised_projection
from omnihal.platforms.devices.cpu.pool import map_memory
from omnihal.platforms.ops.quantised_projection import random_quantised
from omnihal.platforms.ops.quantised_weight import QuantisedWeight
from omnihal.platforms.ops.random_tensors import RandomTensors

F32 = torch.float32
each_form = pytest.mark.parametrize(
    "form",
    [
        (200, "fp8", 200),
        (256, "fp8", 128, torch.bfloat16),
        (131, "int8", 131),
        (384, "int8", 128, torch.float16, True),
        (130, "int4", 130),
        (576, "int4", 32, torch.float16),
        (288, "int4", 96, torch.bfloat16, True),
    ],
    ids=str,
)


@pytest.fixture(autouse=True)
def make():
    if not open_platform("cpu").info.graphs:
        pytest.skip("this machine has no native kernels")
    return RandomTensors("cpu")


def product(x, weight):
    return quantised_projection.project(x, weight, None, None, False, None)


@each_form
@pytest.mark.parametrize("size", [1e-20, 1, 1e20])
def test_the_inputs_keep_float32s_precision(make, form, size):
    weight, x = random_quantised(make, 37, *form), make.normal((5, form[0]), F32, std=size)
    x[1, 7], x[2, :64] = 3000 * size, 0
    exact = x.double() @ weight.dequantise(F32).double().T
    assert ((product(x, weight) - exact).norm(dim=1) / exact.norm(dim=1)).max() < 1e-6


@each_form
def test_a_rows_product_does_not_depend_on_its_batch(make, form):
    weight, x = random_quantised(make, 37, *form), make.normal((55, form[0]), F32)
    assert torch.equal(product(x, weight), torch.cat([product(row[None], weight) for row in x]))


@each_form
@pytest.mark.parametrize("fault", [torch.nan, torch.inf])
def test_an_input_that_is_not_finite_reaches_its_own_row_alone(make, form, fault):
    weight, x = random_quantised(make, 37, *form), make.normal((3, form[0]), F32)
    x[1, -1] = fault
    assert product(x, weight).isfinite().sum(1).tolist() == [37, 0, 37]


@pytest.mark.parametrize("layout", ["int8", "int4"])
def test_the_largest_values_overflow_no_sum(layout):
    values = torch.tensor([[127], [-128]]).char() if layout == "int8" else torch.tensor([[255], [0]]).byte()
    weight = QuantisedWeight(values.repeat(1, 256), torch.ones(2, 1), None, layout)
    x = torch.tensor([[1.0], [-1.0]]).repeat(1, weight.shape[1])
    torch.testing.assert_close(product(x, weight), x @ weight.dequantise(F32).T)


def before_a_locked_page(tensor):
    size = -(-tensor.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    whole = torch.frombuffer(map_memory(size + mmap.PAGESIZE), dtype=torch.uint8)
    end = ctypes.c_void_p(whole.data_ptr() + size)
    assert ctypes.CDLL(None).mprotect(end, ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
    return whole[size - tensor.nbytes : size].view(tensor.dtype).view(tensor.shape).copy_(tensor)


@pytest.mark.skipif(sys.platform == "win32", reason="needs mprotect")
@each_form
def test_no_load_passes_a_tensors_end(make, form):
    weight, x = random_quantised(make, 37, *form), make.normal((2, form[0]), F32)
    guarded = product(before_a_locked_page(x), weight.apply(before_a_locked_page))
    assert torch.equal(guarded, product(x, weight))
