"""Each op's reference against a formulation that shares no code with it, in float64 on the host."""

import itertools
import math

import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from omnihal.platforms.ops import OPS
from omnihal.platforms.ops.convolution import History, Snake, causal_conv
from omnihal.platforms.ops.paged_batch import KVCache, PagedBatch
from omnihal.platforms.ops.random_tensors import RandomTensors
from tests.platforms.ops.specs import FLAG, SEEDS, SPECS

F32 = torch.float32
quick = settings(max_examples=25)


def samples(name):
    return st.builds(
        lambda spec, seed: OPS[name].sample(spec, RandomTensors("cpu", seed)), SPECS[name], SEEDS
    )


def assert_close(actual, expected):
    assert actual.dtype == F32
    torch.testing.assert_close(actual.double(), expected.double(), atol=2e-5, rtol=2e-5, equal_nan=True)


def normalised(x, weight, eps):
    x = x.double()
    return x / (x.square().mean(-1, keepdim=True) + eps).sqrt() * weight.double()


def gated(x):
    gate, up = x.double()[:, : x.shape[1] // 2], x.double()[:, x.shape[1] // 2 :]
    return gate / (1 + (-gate).exp()) * up


def attend(q, k, v):
    """One row: q is [heads, dim], and k and v are the [keys, kv_heads, dim] that it sees."""
    k, v = (x.double().repeat_interleave(len(q) // x.shape[1], 1) for x in (k, v))
    weights = (torch.einsum("hd,khd->hk", q.double(), k) / math.sqrt(q.shape[1])).softmax(1)
    return torch.einsum("hk,khd->hd", weights, v)


@quick
@given(samples("embed"))
def test_embed_sums_a_row_of_each_table_and_skips_minus_one(arguments):
    tables, ids = arguments
    expected = torch.zeros(len(ids), tables.shape[2], dtype=torch.float64)
    for token, entries in enumerate(ids.tolist()):
        for table, entry in zip(tables, entries, strict=True):
            if entry != -1:
                expected[token] += table[entry]
    assert_close(OPS["embed"].reference(*arguments), expected)


@quick
@given(samples("rms_norm"))
def test_rms_norm_adds_eps_under_the_root(arguments):
    assert_close(OPS["rms_norm"].reference(*arguments), normalised(*arguments))


@quick
@given(samples("swiglu"))
def test_swiglu_gates_the_second_half_by_the_first(arguments):
    assert_close(OPS["swiglu"].reference(*arguments), gated(*arguments))


@quick
@given(samples("project"))
def test_project_applies_norm_product_bias_gate_and_residual_in_order(arguments):
    x, weight, bias, norm, is_gated, residual = arguments
    y = (normalised(x, *norm) if norm else x.double()) @ weight.double().T + (0 if bias is None else bias)
    expected = (gated(y) if is_gated else y) + (0 if residual is None else residual)
    assert_close(OPS["project"].reference(*arguments), expected)


@quick
@given(samples("attention"))
def test_attention_weighs_only_the_keys_in_the_mask(arguments):
    q, k, v, mask = arguments
    result = OPS["attention"].reference(*arguments)
    for item, row in itertools.product(range(len(q)), range(q.shape[1])):
        seen = slice(None) if mask is None else mask[item, row]
        assert_close(result[item, row], attend(q[item, row], k[item, seen], v[item, seen]))


@settings(max_examples=60)
@given(
    lengths=st.lists(st.integers(1, 40), min_size=1, max_size=3),
    rows=st.integers(1, 9),
    page_size=st.sampled_from([1, 4, 16]),
    group=st.integers(1, 3),
    window=st.none() | st.integers(1, 20),
    block=st.none() | st.integers(1, 6),
    seed=SEEDS,
)
def test_paged_attention_sees_its_own_written_tokens(lengths, rows, page_size, group, window, block, seed):
    """A sequence shorter than `rows` is padded at the front. With `block`, a row sees to its block's end."""
    make, width = RandomTensors("cpu", seed), max(lengths) // page_size + 2
    pages = len(lengths) * width
    table = torch.tensor(make.choices.sample(range(pages), pages), dtype=torch.int32).view(-1, width)
    cache = KVCache(*torch.full((2, pages, page_size, 2, 8), torch.nan), window)
    q = make.normal((len(lengths) * rows, 2 * group, 8), F32, std=2)
    visible, expected = [], {}
    for sequence, length in enumerate(lengths):
        k, v = make.normal((2, length, 2, 8), F32)
        for at in range(length):
            place = table[sequence, at // page_size], at % page_size
            cache.keys[place], cache.values[place] = k[at], v[at]
        for token, at in enumerate(range(length - rows, length), sequence * rows):
            end = min(length, (at // block + 1) * block) if block else at + 1
            visible.append(max(end, 1))
            if at >= 0:
                seen = slice(max(end - window, 0) if window else 0, end)
                expected[token] = attend(q[token], k[seen], v[seen]).flatten()
    limits = torch.tensor(visible, dtype=torch.int32) if block else None
    batch = PagedBatch(table, torch.tensor(lengths).int(), torch.zeros(len(q)).long(), lengths, limits)
    result = OPS["paged_attention"].reference(q, cache, batch)
    assert_close(result[list(expected)], torch.stack(list(expected.values())))
    assert not result.isnan().any()


def rotated_and_stored(qkv, norms, rope, cache, batch):
    """q, and the cache after the write. A rotation is a product of complex numbers."""
    keys, values = cache.keys.double(), cache.values.double()
    _, page_size, kv_heads, dim = keys.shape
    heads = qkv.double().view(len(qkv), -1, dim)
    q, k, v = heads.split([heads.shape[1] - 2 * kv_heads, kv_heads, kv_heads], 1)
    if norms:
        for x, weight in ((q, norms.query), (k, norms.key)):
            for piece, gain in zip(x.chunk(norms.parts, 2), weight.chunk(norms.parts), strict=True):
                piece.copy_(normalised(piece, gain, norms.eps))
    turns = torch.complex(rope.cos.double(), rope.sin.double()).split([n // 2 for n in rope.slices], 1)
    for x in (q, k):
        for piece, turn in zip(x.split(rope.slices, 2), turns, strict=True):
            turned = torch.complex(*piece.chunk(2, 2)) * turn[:, None]
            piece.copy_(torch.cat([turned.real, turned.imag], 2))
    for token, at in enumerate(batch.write_at.tolist()):
        keys[divmod(at, page_size)], values[divmod(at, page_size)] = k[token], v[token]
    return q, keys, values


@quick
@given(samples("rope_store"))
def test_rope_turns_each_slice_and_writes_only_the_new_rows(arguments):
    q, keys, values = rotated_and_stored(*arguments)
    assert_close(OPS["rope_store"].reference(*arguments), q)
    assert_close(arguments[3].keys, keys)
    assert_close(arguments[3].values, values)


@settings(max_examples=10)
@given(samples("self_attention"))
def test_self_attention_sees_the_rows_that_it_writes(arguments):
    q, keys, values = (x.float() for x in rotated_and_stored(*arguments))
    cache, batch = arguments[3:]
    expected = OPS["paged_attention"].reference(q.contiguous(), KVCache(keys, values, cache.window), batch)
    assert_close(OPS["self_attention"].reference(*arguments), expected)


@settings(max_examples=40)
@given(
    chunks=st.lists(st.integers(1, 12), min_size=1, max_size=6),
    taps=st.integers(1, 7),
    dilation=st.integers(1, 9),
    activated=FLAG,
    added=FLAG,
    seed=SEEDS,
)
def test_a_convolution_in_chunks_equals_the_whole(chunks, taps, dilation, activated, added, seed):
    make, past = RandomTensors("cpu", seed), (taps - 1) * dilation
    x, residual = make.normal((2, sum(chunks), 5), F32), make.normal((2, sum(chunks), 3), F32)
    weight, bias = make.normal((3, taps, 5), F32, std=0.3), make.normal((3,), F32)
    snake = Snake(*make.normal((2, 5), F32)) if activated else None
    history, pieces = History(torch.zeros(2, past, 5), torch.full((2, past, 5), torch.nan)), []
    for chunk, skip in zip(x.split(chunks, 1), residual.split(chunks, 1), strict=True):
        state = history if past else None
        pieces.append(causal_conv(chunk, weight, bias, dilation, state, snake, skip if added else None))
        history = History(history.after, history.before)
    signal = x.double()
    if snake:
        signal = signal + snake.scale * (signal * snake.frequency).sin() ** 2
    whole = F.conv1d(F.pad(signal.mT, (past, 0)), weight.double().mT, bias.double(), dilation=dilation).mT
    assert_close(torch.cat(pieces, 1), whole + residual if added else whole)
