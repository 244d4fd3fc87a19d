"""Kernels that compile at first use do so side by side, and are still compared before they run."""

import threading

import pytest
import torch

from omnihal.platforms import Kernel, Platform
from omnihal.platforms.fallbacks import Fallbacks
from omnihal.platforms.ops import OPS
from omnihal.platforms.ops.precompile import blank_result
from omnihal.platforms.ops.projection import Norm, rms_norm
from omnihal.platforms.ops.random_tensors import RandomTensors
from omnihal.platforms.ops.selection import Selector
from omnihal.platforms.ops.table import OpTable


@pytest.mark.parametrize("op", OPS.values(), ids=OPS)
def test_a_rehearsed_op_gives_zeros_like_its_result(op):
    arguments = op.sample(op.examples[-1], RandomTensors(torch.device("cpu")))
    assert torch.equal(blank_result(op, arguments), torch.zeros_like(op.reference(*arguments)))


def test_two_sizes_compile_at_once_and_a_wrong_one_is_still_caught(monkeypatch):
    both, compiled, met = threading.Barrier(2), set(), []

    def compiling(x, weight, eps):
        if x.shape[1] not in compiled:
            compiled.add(x.shape[1])
            met.append(both.wait(30))
        return rms_norm(x, weight, eps) * (2 if x.shape[1] == 48 else 1)

    class Compiling(Platform):
        def kernels(self, op):
            return [Kernel("compiler", compiling, jit=True)] * (op == "rms_norm")

    def work():
        return [ops.rms_norm(torch.ones(1, width), Norm(torch.ones(width), 0.0)).max() for width in (32, 48)]

    monkeypatch.setattr("omnihal.platforms.ops.precompile.host_cores", lambda: 2)
    ops = OpTable(Selector(Compiling(), fallbacks := Fallbacks()))
    with ops.compiling_together():
        assert work() == [0, 0]
    assert sorted(met) == [0, 1]
    assert work() == [1, 1] and len(fallbacks.all()) == 1
