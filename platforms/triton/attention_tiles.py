"""Paged attention by matrix products. A program serves one KV head, for a block of its query rows."""

import triton
import triton.language as tl

from omnihal.platforms.triton.attention_splits import store_result
from omnihal.platforms.triton.float8 import from_fp8
from omnihal.platforms.triton.launch import await_previous, release_next
from omnihal.platforms.triton.rope import load_gains, rotate_and_store


@triton.jit
def _places(pages: tl.tensor, at: tl.tensor, most: tl.tensor, PAGE: tl.constexpr) -> tl.tensor:
    """Page x page size + offset for these tokens. From `most` on they repeat the last, which is written."""
    position = tl.minimum(at, tl.maximum(most - 1, 0)).to(tl.uint32)  # Division is cheaper without a sign.
    return tl.load(pages + position // PAGE).to(tl.uint32) * PAGE + position % PAGE


@triton.jit
def _find_block(
    offsets: tl.tensor, prompts: tl.tensor, index: tl.tensor, GROUP: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    """The prompt that query block `index` of a packed batch belongs to, and the block's number in it.

    Prompt i starts at block offsets[i] x GROUP // BLOCK + i, which leaves room for a part-filled last one.
    """
    started = 0
    for first in range(0, prompts, 128):
        prompt = first + tl.arange(0, 128)
        starts = tl.load(offsets + prompt, prompt < prompts, 0) * GROUP // BLOCK + prompt
        started += tl.sum(((prompt < prompts) & (starts <= index)).to(tl.int32))
    found = tl.maximum(started - 1, 0)
    return found, index - (tl.load(offsets + found) * GROUP // BLOCK + found)


@triton.jit(do_not_specialize=["write_at", "table", "lengths", "visible", "offsets", "rows", "table_stride"])
def attend(
    qkv: tl.tensor,
    query_norm: tl.tensor,
    key_norm: tl.tensor,
    eps: tl.tensor,
    NORMS: tl.constexpr,
    cos: tl.tensor,
    sin: tl.tensor,
    write_at: tl.tensor,
    SELECTS: tl.constexpr,
    q: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    table: tl.tensor,
    lengths: tl.tensor,
    visible: tl.tensor,
    offsets: tl.tensor,
    out: tl.tensor,
    partials: tl.tensor,
    log_masses: tl.tensor,
    rows: tl.tensor,
    table_stride: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    SLICES: tl.constexpr,
    PAGE: tl.constexpr,
    WINDOW: tl.constexpr,
    SCALE: tl.constexpr,
    BLOCK_NEW: tl.constexpr,
    BLOCK_QUERIES: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    MANY_ROWS: tl.constexpr,
    AHEAD: tl.constexpr,
    NATIVE_FP8: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """The grid is (sequence x query block x KV head, 1, split). With `qkv`, one block holds all the queries.

    With `offsets` the sequences are packed: `rows` prompts if `MANY_ROWS`, and otherwise single tokens.

    With `MANY_ROWS` arithmetic is the limit, so a tile that all rows see whole is not masked. With `AHEAD`
    the page table is read a tile ahead, which gives every pipeline stage to the keys and values.
    """
    release_next(DEPENDENT)
    GROUP: tl.constexpr = HEADS // KV_HEADS
    program, kv_head = tl.program_id(0) // KV_HEADS, tl.program_id(0) % KV_HEADS
    if offsets is not None:
        await_previous(DEPENDENT)
        if MANY_ROWS:  # The last rows see the most, so they start first.
            backwards = tl.num_programs(0) // KV_HEADS - 1 - program
            sequence, block = _find_block(offsets, rows, backwards, GROUP, BLOCK_QUERIES)
        else:
            sequence, block = program, 0
        first_token = tl.load(offsets + sequence)
        count = tl.load(offsets + sequence + 1) - first_token
        if (block < 0) | (block * BLOCK_QUERIES >= count * GROUP):
            return
    else:
        per_sequence = (rows * GROUP + BLOCK_QUERIES - 1) // BLOCK_QUERIES
        sequence, block = program // per_sequence, per_sequence - 1 - program % per_sequence
        first_token, count = sequence * rows, rows
    query = block * BLOCK_QUERIES + tl.arange(0, BLOCK_QUERIES)[:, None]
    live, row = query < count * GROUP, tl.minimum(query // GROUP, count - 1)
    token = first_token.to(tl.int64) + row
    q_row = token * HEADS + kv_head * GROUP + query % GROUP
    dims = tl.arange(0, BLOCK_DIM)[None, :]
    if qkv is not None:  # For each new row: the group's queries, the key and the value.
        new = tl.arange(0, BLOCK_NEW)[:, None]
        new_row, kind = new // (GROUP + 2), new % (GROUP + 2)
        head = tl.where(kind < GROUP, kv_head * GROUP + kind, HEADS + (kind - GROUP) * KV_HEADS + kv_head)
        own, other = load_gains(query_norm, key_norm, head, HEADS, DIM, BLOCK_DIM, SLICES, SELECTS)
    if offsets is None:
        await_previous(DEPENDENT)

    length = tl.load(lengths + sequence)
    if visible is not None:
        sees = tl.load(visible + token)
        fewest, most = tl.min(sees), tl.minimum(tl.max(sees), length)
    else:
        sees = tl.maximum(length - count + 1 + row, 1)
        fewest = tl.maximum(length - count + 1 + block * BLOCK_QUERIES // GROUP, 1)
        most = tl.maximum(length - count + 1 + (block * BLOCK_QUERIES + BLOCK_QUERIES - 1) // GROUP, 1)
        most = tl.minimum(most, length)
    if qkv is not None:  # Every split writes the same values, so none depends on another.
        rotate_and_store(
            qkv, cos, sin, write_at, q, keys, values, own, other, eps,
            first_token.to(tl.int64) + new_row, head, new_row < count,
            HEADS, KV_HEADS, DIM, BLOCK_DIM, SLICES, NORMS, SELECTS, NATIVE_FP8,
        )  # fmt: skip
        tl.debug_barrier()
    queries = tl.load(q + q_row * DIM + dims, live & (dims < DIM), 0.0)

    oldest = 0
    if WINDOW is not None:
        oldest = tl.maximum(fewest - WINDOW, 0)
    pages = table + sequence.to(tl.int64) * table_stride
    peak = tl.full((BLOCK_QUERIES, 1), -1e30, tl.float32)
    mass = tl.full((BLOCK_QUERIES, 1), 0, tl.float32)
    total = tl.full((BLOCK_QUERIES, BLOCK_DIM), 0, tl.float32)
    first, stride = oldest + tl.program_id(2) * BLOCK_KEYS, tl.num_programs(2) * BLOCK_KEYS
    lane = tl.arange(0, BLOCK_KEYS)
    head_keys, head_values = keys + kv_head * DIM + dims, values + kv_head * DIM + dims
    if AHEAD:
        places = _places(pages, first + lane[:, None], most, PAGE)
    for start in range(first, most, stride):
        at, wanted = start + lane, dims < DIM
        if not AHEAD:
            places, wanted = _places(pages, at, most, PAGE)[:, None], wanted & (at < most)[:, None]
        spots = places.to(tl.int64) * (KV_HEADS * DIM)
        k, v = tl.load(head_keys + spots, wanted, 0.0), tl.load(head_values + spots, wanted, 0.0)
        if AHEAD:
            places = _places(pages, at[:, None] + stride, most, PAGE)
        if k.dtype == tl.uint8:
            k, v = from_fp8(k, queries.dtype, NATIVE_FP8), from_fp8(v, queries.dtype, NATIVE_FP8)
        scores = tl.dot(queries, tl.trans(k), input_precision="ieee")
        if WINDOW is not None:
            scores = tl.where((at[None, :] < sees) & (at[None, :] >= sees - WINDOW), scores, -float("inf"))
        elif not MANY_ROWS or start + BLOCK_KEYS > fewest:
            scores = tl.where(at[None, :] < sees, scores, -float("inf"))
        higher = tl.maximum(peak, tl.max(scores, 1)[:, None] * SCALE)
        weights, fade = tl.exp2(scores * SCALE - higher), tl.exp2(peak - higher)
        mass = mass * fade + tl.sum(weights, 1)[:, None]
        total = tl.dot(weights.to(v.dtype), v, total * fade, input_precision="ieee")
        peak = higher
    store_result(out, partials, log_masses, q_row, live, total, peak, mass, DIM)
