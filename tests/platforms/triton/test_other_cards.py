"""The variants and tiles that other cards take agree with the references, in Triton's interpreter."""

from dataclasses import replace
from functools import partial

import pytest
import torch

from omnihal.platforms import Platform
from omnihal.platforms.cross_compile.cards import CARDS
from omnihal.platforms.devices.cuda import CudaPlatform
from omnihal.platforms.ops import OPS
from omnihal.platforms.ops.attention import PagedSpec
from omnihal.platforms.ops.convolution import ConvSpec
from omnihal.platforms.ops.packed_attention import PackedSpec
from omnihal.platforms.ops.projection import ProjectSpec
from omnihal.platforms.ops.selection import reason_to_decline
from omnihal.platforms.ops.verify import Verdict, verify
from omnihal.platforms.triton.chip import assuming

pytest.importorskip("triton", minversion="3.6")

F16 = torch.float16
DECODE = PagedSpec(F16, 2, 1, 2, 1, 16, norms=1)


@pytest.mark.parametrize(
    ("card", "op", "spec"),
    [
        ("gfx942", "rope_store", PagedSpec(F16, 2, 4, 6, 2, 24, norms=2, slices=(12, 6, 6))),
        ("gfx942", "self_attention", DECODE),
        ("gfx1100", "self_attention", DECODE._replace(sequences=1, norms=0, window=72)),
        ("gfx1100", "packed_attention", PackedSpec(F16, 16, 2, 1, 16, window=72, norms=1)),
        ("sm_75", "causal_conv", ConvSpec(F16, 8, 30, 3, 20, dilation=3, snake=True, residual=True)),
    ],
)
def test_a_cards_variant_agrees_with_the_reference(card, op, spec):
    from omnihal.platforms.devices.interpreter.interpreting import interpret

    (kernel,) = CARDS[card].kernels(op)
    interpreted = replace(kernel, run=partial(interpret, kernel.run))
    with assuming(CARDS[card].chip):
        assert verify(Platform(), OPS[op], interpreted, spec, capture=False) == Verdict()


@pytest.mark.parametrize(("capability", "multiplies"), [((7, 0), False), ((7, 5), False), ((8, 0), True)])
def test_before_ampere_products_and_attention_are_left_to_torch(monkeypatch, capability, multiplies):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device=None: capability)

    def takes(op, spec):
        kernel = next(kernel for kernel in CudaPlatform().kernels(op) if kernel.provider == "triton")
        return reason_to_decline(kernel, spec, simulated=False) is None

    assert takes("project", ProjectSpec(F16, 2, 1024, 1024)) and takes("rope_store", DECODE)
    assert takes("project", ProjectSpec(F16, 4, 1024, 1024)) == multiplies
    assert takes("paged_attention", DECODE) == takes("self_attention", DECODE) == multiplies
    assert takes("packed_attention", PackedSpec(F16, 16, 2, 1, 16)) == multiplies
