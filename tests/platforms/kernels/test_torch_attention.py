"""torch's flash and cuDNN attention: the real kernels on an NVIDIA card, and stand-ins anywhere else.

With `-rP`, each test shows which kernels ran.
"""

from collections import Counter
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import omnihal
from omnihal.conformance import drawing
from omnihal.platforms import Kernel, Platform
from omnihal.platforms.devices.cuda import CudaPlatform
from omnihal.platforms.fallbacks import Fallbacks
from omnihal.platforms.kernels.torch_attention import torch_attention_kernels
from omnihal.platforms.ops.attention import ATTENTION, PAGED_ATTENTION, AttentionSpec, PagedSpec
from omnihal.platforms.ops.selection import Selector
from omnihal.platforms.ops.table import OpTable
from tests.platforms.kernels import torch_stand_ins

PAGED, GATHERED, CUDNN = "torch flash paged", "torch flash", "torch cudnn"
HOPPER = (9, 0)
DECODE = PagedSpec(torch.bfloat16, 4, 1, 4, 2, 128)
WHOLE = PagedSpec(torch.float16, 2, 16, 4, 1, 64, causal=False, whole=True)
UNMASKED = AttentionSpec(torch.bfloat16, 32, 8, 2, 128, masked=False)


@pytest.fixture(scope="module")
def stand_ins():
    library = torch_stand_ins.install()
    with pytest.MonkeyPatch.context() as patch:
        if torch.version.cuda is None:
            patch.setattr(torch.backends.cuda, "is_flash_attention_available", lambda: True)
            patch.setattr(torch.backends.cudnn, "is_available", lambda: True)
        yield library


@pytest.fixture
def offer(platform, stand_ins, monkeypatch):
    """Leaves the platform only the named kernels, and counts their calls."""
    real = platform.device.type == "cuda" and torch.version.cuda is not None
    if not (real or platform.device.type == "cpu" or platform.info.name == "sim"):
        pytest.skip("needs an NVIDIA card, the CPU or sim")
    capability = torch.cuda.get_device_capability() if real else HOPPER
    calls = Counter()

    def counted(kernel):
        def run(*arguments):
            calls[kernel.provider] += 1
            return kernel.run(*arguments)

        return replace(kernel, run=run, native=False)

    def only(*providers):
        offered = {
            op: [counted(k) for k in torch_attention_kernels(op, capability) if k.provider in providers]
            for op in ("paged_attention", "attention")
        }
        for spec, kernels in zip((DECODE, UNMASKED), offered.values(), strict=True):
            if kernels and all(kernel.declines(spec) for kernel in kernels):
                pytest.skip(kernels[0].declines(spec))
        monkeypatch.setattr(type(platform), "kernels", lambda self, op: offered.get(op, ()))
        return calls

    yield only
    print("ran:", dict(calls), "on", platform.info.hardware if real else "stand-ins")


def chosen(platform, op, spec):
    return Selector(platform, Fallbacks(strict=True)).choose(op, spec)


@pytest.mark.parametrize(("provider", "page_size"), [(GATHERED, 16), (PAGED, 256)])
def test_flash_passes_verification(platform, offer, provider, page_size):
    offer(provider)
    assert OpTable(Selector(platform, Fallbacks(strict=True))).page_size(DECODE) == page_size
    prefill = PagedSpec(torch.float16, 2, 8, 9, 3, 24)
    alone = DECODE._replace(sequences=1)
    for spec in (DECODE, alone, prefill, alone._replace(window=9), prefill._replace(window=3), WHOLE):
        assert chosen(platform, PAGED_ATTENTION, spec._replace(page_size=page_size)).provider == provider


def test_cudnn_passes_verification(platform, offer):
    offer(CUDNN)
    assert chosen(platform, ATTENTION, UNMASKED).provider == CUDNN


@pytest.mark.parametrize("provider", [GATHERED, PAGED])
def test_text_through_flash_is_the_references(target, offer, provider):
    """The reference reads the reply as a prompt, so a near-tie between two tokens cannot part them."""
    calls = offer(provider)
    settings = {"random_weights": True, "dtype": "float16", "max_batch": 2, "max_context": 128, **target}
    prompt = list(range(40, 77))
    with omnihal.load("tiny-text", strict=True, prefill_chunk=16, **settings) as model:
        reply = model.generate(prompt, temperature=0, max_tokens=8, ignore_eos=True, hidden_states=True)
    with omnihal.load("tiny-text", kernels="reference", graphs=False, **settings) as model:
        expected = model.generate([*prompt, *reply.token_ids[:-1]], max_tokens=1, hidden_states=True)
    error = np.linalg.norm(reply.hidden_states - expected.hidden_states)
    assert calls[provider] and error < 0.01 * np.linalg.norm(expected.hidden_states)


@pytest.mark.slow
@pytest.mark.parametrize("provider", [GATHERED, CUDNN])
def test_a_picture_is_the_cpus(platform, offer, provider):
    calls = offer(provider)
    picture, expected = drawing.draw(platform, "float16"), drawing.draw(Platform(), "float32")
    assert calls[provider] > 2  # The comparison before first use makes up to two.
    assert np.linalg.norm(picture - expected) <= drawing.TOLERANCE["float16"] * np.linalg.norm(expected)


@pytest.mark.parametrize(
    ("op", "capability", "spec", "reason"),
    [
        ("paged_attention", (7, 5), DECODE, "needs capability 8.0"),
        ("paged_attention", HOPPER, DECODE._replace(head_dim=20), "multiples of 8"),
        ("paged_attention", HOPPER, DECODE._replace(causal=False), "only causal batches"),
        ("paged_attention", HOPPER, WHOLE._replace(rows=4096), "leaves the largest"),
        ("attention", (8, 0), UNMASKED, "only on capability 9.x"),
        ("attention", HOPPER, UNMASKED._replace(masked=True), "without a mask"),
        ("attention", HOPPER, UNMASKED._replace(rows=1), "many rows"),
    ],
)
def test_a_kernel_that_does_not_apply_says_why(stand_ins, op, capability, spec, reason):
    assert reason in torch_attention_kernels(op, capability)[-1].declines(spec)


def test_on_cuda_they_rank_below_triton_and_above_sdpa(stand_ins, monkeypatch):
    triton = [Kernel.absent("triton", "")]
    monkeypatch.setattr("omnihal.platforms.devices.cuda.nvidia_triton_kernels", lambda *arguments: triton)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device=None: HOPPER)
    card = SimpleNamespace(device=None, _module=torch.cuda)
    paged, dense = (
        [k.provider for k in CudaPlatform.kernels(card, op.name)] for op in (PAGED_ATTENTION, ATTENTION)
    )
    assert (paged[0], paged[-2:], dense[-2:]) == ("triton", [PAGED, GATHERED], [CUDNN, "torch sdpa"])
