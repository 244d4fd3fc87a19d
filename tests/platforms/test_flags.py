"""Process-wide flags are held while a worker needs them, and come back as the program had them."""

import itertools
from types import SimpleNamespace

import pytest
import torch

from omnihal.platforms import Platform, WorkerSettings, hold_flag
from omnihal.platforms.flags import hold_true_float32

backends = torch.backends
HAS_NEW_API = hasattr(backends, "fp32_precision")
new_api = pytest.mark.skipif(not HAS_NEW_API, reason="needs torch 2.9")


@pytest.fixture(autouse=True)
def default_precision():
    yield
    torch.set_float32_matmul_precision("highest")
    if HAS_NEW_API:
        for owner in (backends, backends.cuda.matmul, backends.mkldnn.matmul):
            owner.fp32_precision = "none"


def precision():
    """All that a program can read. torch refuses some reads once its two APIs are mixed."""
    readers = [torch.get_float32_matmul_precision, lambda: backends.cuda.matmul.allow_tf32]
    if HAS_NEW_API:
        readers += [
            lambda: backends.cuda.matmul.fp32_precision,
            lambda: backends.mkldnn.matmul.fp32_precision,
        ]
    values = []
    for read in readers:
        try:
            values.append(read())
        except RuntimeError:
            values.append("refused")
    return values


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_a_flag_comes_back_after_its_last_holder_in_any_order(order):
    owner = SimpleNamespace(fast=True)
    holds = [hold_flag(owner, "fast", False) for _ in order]
    for hold in holds:
        hold.__enter__()
    values = []
    for index in order:
        holds[index].__exit__(None, None, None)
        values.append(owner.fast)
    assert values == [False, False, True]


def test_a_flag_comes_back_after_an_error_and_is_read_afresh_next_time():
    owner = SimpleNamespace()
    for value in ("first", "second"):
        owner.mode = value
        with pytest.raises(KeyError), hold_flag(owner, "mode", "held"):
            raise KeyError
        assert owner.mode == value


def test_owners_are_held_apart():
    first, second = SimpleNamespace(mode=1), SimpleNamespace(mode=2)
    with hold_flag(first, "mode", 0):
        with hold_flag(second, "mode", 0):
            pass
        assert (first.mode, second.mode) == (0, 2)
    assert first.mode == 1


@pytest.mark.filterwarnings("ignore:.*TF32")
@pytest.mark.parametrize(
    "program",
    [
        pytest.param(lambda: None, id="untouched"),
        pytest.param(lambda: torch.set_float32_matmul_precision("high"), id="high"),
        pytest.param(lambda: torch.set_float32_matmul_precision("medium"), id="medium"),
        pytest.param(lambda: setattr(backends.cuda.matmul, "allow_tf32", True), id="allow_tf32"),
        pytest.param(
            lambda: setattr(backends.cuda.matmul, "fp32_precision", "tf32"), id="cuda", marks=new_api
        ),
        pytest.param(
            lambda: setattr(backends.mkldnn.matmul, "fp32_precision", "bf16"), id="cpu", marks=new_api
        ),
        pytest.param(lambda: setattr(backends, "fp32_precision", "tf32"), id="all", marks=new_api),
    ],
)
def test_float32_is_true_while_held_and_then_as_the_program_set_it(program):
    program()
    before = precision()
    first, second = hold_true_float32(), hold_true_float32()
    first.__enter__()
    with second:
        first.__exit__(None, None, None)
        held = precision()
    assert held == ["highest", False, "ieee", "ieee"][: len(held)]
    assert precision() == before


@new_api
def test_a_backend_that_followed_the_global_setting_still_follows_it():
    backends.fp32_precision = "tf32"
    with hold_true_float32():
        pass
    backends.fp32_precision = "ieee"
    assert backends.cuda.matmul.fp32_precision == "ieee"


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_worker_of_any_dtype_computes_true_float32(dtype):
    torch.set_float32_matmul_precision("high")
    with Platform().configure_worker(0, WorkerSettings(dtype)):
        assert torch.get_float32_matmul_precision() == "highest"
    assert torch.get_float32_matmul_precision() == "high"
