"""What a port can lean on while its backend lacks aten ops."""

import itertools
from dataclasses import replace

import pytest
import torch

from omnihal.platforms import Kernel, host_kernel
from omnihal.platforms.fallbacks import Fallbacks
from omnihal.platforms.ops import OPS
from omnihal.platforms.ops.selection import Selector
from omnihal.platforms.ops.verify import Verdict, verify


@pytest.mark.parametrize("name", OPS)
def test_a_host_kernel_gives_and_writes_what_the_reference_does(platform, name):
    op = OPS[name]
    specs = [spec for spec in op.examples if getattr(spec, "vocabulary", 0) < 10_000]
    spec = specs[1] if name == "sample" else specs[-1]  # That one has a penalty, so it writes.
    assert verify(platform, op, host_kernel(name), spec, capture=False) == Verdict()


def test_choosing_a_host_kernel_runs_nothing_on_the_device(platform, monkeypatch):
    monkeypatch.setattr(platform, "kernels", lambda op: (host_kernel(op),))
    op = replace(OPS["swiglu"], sample=None)  # A comparison would start by calling it.
    choice = Selector(platform, Fallbacks(strict=True), graphs=False).choose(op, op.examples[-1])
    assert choice.provider == "host"


def test_inputs_are_checked_on_a_backend_without_equal(platform, monkeypatch):
    op, equal, lacking = OPS["swiglu"], torch.equal, itertools.cycle([True, False])

    def first_try_fails(a, b):
        if next(lacking):
            raise NotImplementedError("aten::equal")
        return equal(a, b)

    def clobber(x):
        result = op.reference(x)
        x.zero_()
        return result

    monkeypatch.setattr(torch, "equal", first_try_fails)
    assert verify(platform, op, Kernel("correct", op.reference), op.examples[1], capture=False) == Verdict()
    verdict = verify(platform, op, Kernel("clobbering", clobber), op.examples[1], capture=False)
    assert "changes an input" in verdict.failure
