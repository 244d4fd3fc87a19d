"""Bugs that real backends have. The kit finds each, and no kernel that has one passes its first use."""

# ruff: noqa: F811 (the `device` fixture is imported)

import re
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from omnihal.platforms import Kernel
from omnihal.platforms.conformance import Failed, platform_rows
from omnihal.platforms.fallbacks import Fallbacks
from omnihal.platforms.ops import OPS
from omnihal.platforms.ops.attention import AttentionSpec, PagedSpec, rope_store
from omnihal.platforms.ops.comparison import Disagreement
from omnihal.platforms.ops.convolution import ConvSpec, causal_conv
from omnihal.platforms.ops.packed_attention import PackedSpec
from omnihal.platforms.ops.projection import EMBED, ProjectSpec, RowSpec, embed, rms_norm, swiglu
from omnihal.platforms.ops.sampling import SampleSpec, sample
from omnihal.platforms.ops.scratch import watching_freed_memory
from omnihal.platforms.ops.selection import Selector, dtype_name
from tests.platforms.conformance.running import device, one_thread, passes, run  # noqa: F401
from tests.platforms.offering import Offering

F32, BF16, F16 = torch.float32, torch.bfloat16, torch.float16


def squares_in_16_bits(x, weight, eps):
    scale = torch.rsqrt((x * x).float().mean(-1, keepdim=True) + eps)
    return (x.float() * scale * weight.float()).to(x.dtype)


def computes_bfloat16_as_float16(x, weight, eps):
    return rms_norm(x.half(), weight.half(), eps).to(x.dtype)


def holds_a_row_in_one_block(x, weight, eps):
    scale = torch.rsqrt(x[:, :4096].float().square().mean(-1, keepdim=True) + eps)
    return (x.float() * scale * weight.float()).to(x.dtype)


def takes_int16_indices(tables, ids):
    return embed(tables, ids.short().long())


def passes_indices_as_float16(tables, ids):
    return embed(tables, ids.clamp(max=65504).half().long().clamp(max=tables.shape[1] - 1))


def overflows_in_the_sigmoid(x):
    gate, up = x.float().chunk(2, -1)
    return (gate * (gate.exp() / (1 + gate.exp())) * up).to(x.dtype)


def saturates_the_gate(x):
    gate, up = x.chunk(2, -1)
    return swiglu(torch.cat([gate.clamp(-20, 20), up], -1))


def launches_at_most_1024_rows(x):
    return F.pad(swiglu(x[:1024]), (0, 0, 0, max(len(x) - 1024, 0)))


def returns_its_own_buffer(x, buffers={}):  # noqa: B006
    result = swiglu(x)
    return buffers.setdefault((x.shape, x.dtype), result).copy_(result)


def accumulates_in_16_bits(x, weight, bias, norm, gated, residual):
    x = rms_norm(x, *norm) if norm else x
    y = x.new_zeros(len(x), len(weight)) + (0 if bias is None else bias)
    for part, columns in zip(x.float().split(16, 1), weight.float().split(16, 1), strict=True):
        y = (y + part @ columns.T).to(x.dtype)
    y = swiglu(y) if gated else y
    return y if residual is None else y + residual


def attention_with(softmax):
    """`softmax` gets float32 scores, and the call's dtype."""

    def attend(q, k, v, mask):
        k, v = (x.float().repeat_interleave(q.shape[2] // x.shape[2], 2).transpose(1, 2) for x in (k, v))
        scores = q.float().transpose(1, 2) @ k.mT * q.shape[3] ** -0.5
        scores = scores if mask is None else scores.masked_fill(~mask[:, None], -torch.inf)
        return (softmax(scores, q.dtype) @ v).transpose(1, 2).to(q.dtype)

    return attend


def shares(weights):
    return weights / weights.sum(-1, keepdim=True)


subtracts_no_maximum = attention_with(lambda s, _: shares(s.exp()))
starts_its_maximum_at_zero = attention_with(lambda s, _: shares((s - s.amax(-1, True).clamp(min=0)).exp()))
keeps_scores_in_16_bits = attention_with(lambda s, dtype: s.to(dtype).float().softmax(-1))
caps_the_scores = attention_with(lambda s, _: torch.where(s.isinf(), s, s.clamp(-50, 50)).softmax(-1))


def around(op, attend):
    """An op whose innermost attention is `attend`."""

    def run(op, *arguments):
        if op.fuses:
            return op.definition(run, *arguments)
        return attend(*arguments) if op.name == "attention" else op.definition(*arguments)

    return lambda *arguments: run(OPS[op], *arguments)


def squares_heads_in_16_bits(qkv, norms, rope, cache, batch):
    """A head whose squares overflow is scaled to nothing."""
    heads = qkv.view(len(qkv), -1, cache.keys.shape[3])
    lost = (heads * heads).isinf().any(-1, keepdim=True)
    return rope_store(heads.masked_fill(lost, 0).flatten(1), norms, rope, cache, batch)


def takes_the_last_of_equal_logits(logits, draw, *rest):
    tokens = sample(logits, draw, *rest)
    if any(part is not None for part in rest[1:]):
        return tokens
    last = logits.shape[1] - 1 - logits.nan_to_num(0, 0, 0).flip(1).argmax(1)
    return torch.where(draw.temperature == 0, last, tokens)


def gives_int16_tokens(*arguments):
    return sample(*arguments).short().long()


def convolution_with(sine):
    def convolve(x, weight, bias, dilation, history, snake, residual):
        if snake is not None:
            x = (x.float() + snake.scale * sine(x.float() * snake.frequency, x.dtype) ** 2).to(x.dtype)
        return causal_conv(x, weight, bias, dilation, history, None, residual)

    return convolve


rounds_its_angles = convolution_with(lambda angles, dtype: angles.to(dtype).float().sin())
reduces_no_range = convolution_with(lambda angles, _: angles.clamp(-8 * torch.pi, 8 * torch.pi).sin())


def embedding(entries):
    return EMBED.spec(torch.empty(1, entries, 64, device="meta"), torch.empty(8, 1))


HEADS, SNAKE = AttentionSpec(BF16, 16, 9, 3, 64), ConvSpec(BF16, 32, 96, 7, 96, snake=True)
BUGS = {
    "squares in 16 bits": ("rms_norm", squares_in_16_bits, RowSpec(F16, 1, 576)),
    "bfloat16 as float16": ("rms_norm", computes_bfloat16_as_float16, RowSpec(BF16, 1, 576)),
    "int16 indices": ("embed", takes_int16_indices, embedding(49152)),
    "float16 indices": ("embed", passes_indices_as_float16, embedding(3072)),
    "an overflowing sigmoid": ("swiglu", overflows_in_the_sigmoid, RowSpec(F32, 1, 3072)),
    "a saturating gate": ("swiglu", saturates_the_gate, RowSpec(BF16, 1, 3072)),
    "a reused result": ("swiglu", returns_its_own_buffer, RowSpec(F32, 1, 3072)),
    "sums in 16 bits": ("project", accumulates_in_16_bits, ProjectSpec(BF16, 1, 576, 1536)),
    "no maximum": ("attention", subtracts_no_maximum, HEADS._replace(dtype=F32)),
    "a maximum from zero": ("attention", starts_its_maximum_at_zero, HEADS),
    "scores in 16 bits": ("attention", keeps_scores_in_16_bits, HEADS),
    "capped scores": (
        "paged_attention",
        around("paged_attention", caps_the_scores),
        PagedSpec(BF16, 1, 1, 9, 3, 64),
    ),
    "no maximum when fused": (
        "self_attention",
        around("self_attention", subtracts_no_maximum),
        PagedSpec(F32, 1, 1, 16, 8, 128),
    ),
    "no maximum when packed": (
        "packed_attention",
        around("packed_attention", subtracts_no_maximum),
        PackedSpec(F32, 16, 9, 3, 64),
    ),
    "head norms in 16 bits": (
        "rope_store",
        squares_heads_in_16_bits,
        PagedSpec(F16, 1, 1, 16, 8, 128, norms=1),
    ),
    "the last of a tie": ("sample", takes_the_last_of_equal_logits, SampleSpec(F32, 8, 2048)),
    "int16 tokens": ("sample", gives_int16_tokens, SampleSpec(F32, 2, 151936)),
    "angles in 16 bits": ("causal_conv", rounds_its_angles, SNAKE),
    "a sine for small angles": ("causal_conv", reduces_no_range, SNAKE),
}
BUGS_OF_SIZE = {
    "one block a row": ("rms_norm", holds_a_row_in_one_block, RowSpec(F32, 1, 5120)),
    "a short grid": ("swiglu", launches_at_most_1024_rows, RowSpec(F32, 2048, 64)),
}


@pytest.mark.parametrize("bug", BUGS | BUGS_OF_SIZE)
def test_a_faulty_kernel_fails_the_kit_and_its_first_use(bug):
    op, faulty, spec = (BUGS | BUGS_OF_SIZE)[bug]
    platform, wrong = Offering(**{op: [Kernel("ours", faulty)]}), "off the reference|are wrong|overwrites"
    with pytest.raises(Failed, match=wrong):
        run(platform, f"kernel/{op}/ours/{dtype_name(spec.dtype) if bug in BUGS else 'long'}")
    fallbacks = Fallbacks()
    assert Selector(platform, fallbacks).choose(OPS[op], spec).kernel is None
    assert re.search(wrong, fallbacks.all()[0].cause)


@pytest.mark.parametrize("dtype", [F32, BF16, F16])
def test_the_same_kernels_pass_without_their_bugs(dtype):
    platform = Offering(
        attention=[Kernel("ours", attention_with(lambda s, dtype: s.softmax(-1).to(dtype).float()))],
        causal_conv=[Kernel("ours", convolution_with(lambda angles, _: angles.sin()))],
    )
    assert all(
        passes(platform, f"kernel/{op}/ours/{dtype_name(dtype)}") for op in ("attention", "causal_conv")
    )


def test_a_cache_write_through_int16_places_fails_the_long_check():
    def store(qkv, norms, rope, cache, batch):
        return rope_store(qkv, norms, rope, cache, batch._replace(write_at=batch.write_at % 2**15))

    with pytest.raises(Failed, match="writes where the reference does not"):
        run(Offering(rope_store=[Kernel("ours", store)]), "kernel/rope_store/ours/long")


def test_every_op_has_every_kind_of_kernel_check():
    platform = Offering(**{name: [Kernel("ours", op.reference)] for name, op in OPS.items()})
    kinds = ("float32", "bfloat16", "float16", "long", "scratch")
    names = {check.name for check in platform_rows(platform)}
    assert {f"kernel/{op}/ours/{kind}" for op in OPS for kind in kinds} <= names


def test_the_chain_runs_every_op():
    called = set()

    def noting(op):
        return Kernel("ours", lambda *arguments: called.add(op.name) or op.reference(*arguments))

    for ops in ({"attention"}, OPS.keys() - {"attention"}):  # Attention runs only as another op's part.
        run(Offering(**{name: [noting(OPS[name])] for name in ops}), "chain/ours/float32")
    assert called == OPS.keys()


def with_scratch(provider, keeps_old_buffers=False, least=0):
    buffers = []

    def run(x):
        if not buffers or len(buffers[-1]) < x.numel():
            buffers.append(x.new_empty(max(x.numel(), least * x.shape[1])))
            del buffers[: 0 if keeps_old_buffers else -1]
        return swiglu(buffers[-1][: x.numel()].view_as(x).copy_(x))

    return Kernel(provider, run, dtypes=(F32,))


@pytest.fixture
def offer(device, monkeypatch):
    if not device.info.graphs:
        pytest.skip("this architecture has no graphs")
    return lambda kernel: monkeypatch.setattr(device, "kernels", lambda op: [kernel] * (op == "swiglu"))


def test_a_scratch_buffer_that_is_regrown_under_a_graph_fails_the_kit(device, offer):
    offer(with_scratch("ours", keeps_old_buffers=True))
    assert passes(device, "kernel/swiglu/ours/scratch")
    offer(replace(with_scratch("ours", least=512), jit=True))
    with pytest.raises(RuntimeError, match="freed"):
        run(device, "kernel/swiglu/ours/scratch")


def test_a_scratch_buffer_that_is_regrown_under_a_graph_fails_every_first_use(device, offer):
    def choices():
        with device.execution_mode():
            selector = Selector(device, Fallbacks())
            return [selector.choose(OPS["swiglu"], RowSpec(F32, tokens, 64)) for tokens in (1, 4)]

    offer(with_scratch("keeping", keeps_old_buffers=True))
    assert [choice.provider for choice in choices()] == ["keeping"] * 2
    offer(with_scratch("regrowing"))
    assert ["after a larger call" in choice.passed_over[0] for choice in choices()] == [True] * 2


def test_a_write_to_memory_that_has_a_new_owner_is_seen(monkeypatch):
    """Hardware raises no error for it."""
    full, owners = torch.full, []
    monkeypatch.setattr(torch, "full", lambda *a, **k: owners.append(full(*a, **k)) or owners[-1])
    with pytest.raises(Disagreement, match="freed"), watching_freed_memory(torch.device("cpu"), 1):
        owners[3][5] = 0


def summing_in_16_bits(real, x, weight, *bias):
    first, *rest = (real(a, b) for a, b in zip(x.split(16, -1), weight.split(16, -1), strict=True))
    return sum(rest, first) if rest else real(x, weight, *bias)


ATEN_BUGS = {
    "aten/embedding/float32": (F, "embedding", lambda real, ids, table: real(ids & 0x7FFF, table)),
    "aten/argmax/float32": (torch.Tensor, "argmax", lambda real, x, axis: real(x, axis) & 0xFFFF),
    "aten/softmax/float32": (torch.Tensor, "softmax", lambda _, x, axis: x.exp() / x.exp().sum(axis, True)),
    "aten/tanh/float32": (torch.Tensor, "tanh", lambda _, x: ((2 * x).exp() - 1) / ((2 * x).exp() + 1)),
    "aten/linear/float16": (F, "linear", summing_in_16_bits),
}


@pytest.mark.parametrize("check", ATEN_BUGS)
def test_a_faulty_aten_op_fails_the_kit(device, monkeypatch, check):
    owner, name, faulty = ATEN_BUGS[check]
    monkeypatch.setattr(device, "kernels", lambda op: ())
    assert passes(device, check)
    real = getattr(owner, name)

    def planted(x, *rest):
        return faulty(real, x, *rest) if x.device == device.device else real(x, *rest)

    monkeypatch.setattr(owner, name, planted)
    with pytest.raises(Failed, match="real model's"):
        run(device, check)
