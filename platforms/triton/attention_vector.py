"""Paged attention for a few tokens, where only latency counts. A program serves one head of one token.

It has no matrix product, so keys go from memory to registers without a stop in shared memory.
"""

import triton
import triton.language as tl

from omnihal.platforms.triton.attention_splits import store_result
from omnihal.platforms.triton.launch import await_previous, release_next
from omnihal.platforms.triton.rope import load_gains, rotate_and_store


@triton.jit(do_not_specialize=["write_at", "table", "lengths", "visible", "rows", "width", "table_stride"])
def attend_vector(
    qkv: tl.tensor,
    query_norm: tl.tensor,
    key_norm: tl.tensor,
    eps: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    write_at: tl.tensor,
    q: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    table: tl.tensor,
    lengths: tl.tensor,
    visible: tl.tensor,
    out: tl.tensor,
    partials: tl.tensor,
    log_masses: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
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
    DEPENDENT: tl.constexpr,
) -> None:
    """The grid is (token, head, split)."""
    release_next(DEPENDENT)
    token, q_head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    sequence, row = (tl.program_id(0) // rows).to(tl.int64), tl.program_id(0) % rows
    kv_head = q_head // (HEADS // KV_HEADS)
    dims = tl.arange(0, BLOCK_DIM)[None, :]
    if qkv is not None:  # This program's query, then each new row's key and value.
        new = tl.arange(0, BLOCK_NEW)[:, None]
        new_row = tl.where(new == 0, row, (new - 1) // 2)
        head = tl.where(new == 0, q_head, HEADS + (new + 1) % 2 * KV_HEADS + kv_head)
        own, other = load_gains(query_norm, key_norm, head, HEADS, DIM, BLOCK_DIM, SLICES)
    pages = table + sequence * table_stride
    start, step = tl.program_id(2) * BLOCK_KEYS, tl.num_programs(2) * BLOCK_KEYS
    lanes = tl.arange(0, BLOCK_KEYS)[:, None]
    await_previous(DEPENDENT)

    if visible is not None:
        sees = tl.load(visible + token)
    else:
        sees = tl.maximum(tl.load(lengths + sequence) - rows + 1 + row, 1)
    if WINDOW is not None:
        start += tl.maximum(sees - WINDOW, 0)
    # The width bounds this load, and not the length, so that it need not wait for the length.
    page = tl.load(pages + (start + lanes) // PAGE, start + lanes < width * PAGE, 0)
    if qkv is not None:  # Programs that share a key write the same values, so none depends on another.
        rotate_and_store(
            qkv, cos, sin, write_at, q, keys, values, own, other, eps,
            sequence * rows + new_row, head, new_row < rows,
            HEADS, KV_HEADS, DIM, BLOCK_DIM, SLICES, query_norm is not None,
        )  # fmt: skip
        tl.debug_barrier()
    q_row = token * HEADS + q_head
    query = tl.load(q + q_row * DIM + dims, dims < DIM, 0.0)

    peak = tl.full((1, 1), -1e30, tl.float32)
    mass = tl.full((1, 1), 0, tl.float32)
    total = tl.full((1, BLOCK_DIM), 0, tl.float32)
    while start < sees:
        at = start + lanes
        place = ((page.to(tl.int64) * PAGE + at % PAGE) * KV_HEADS + kv_head) * DIM + dims
        written = (at < sees) & (dims < DIM)
        k, v = tl.load(keys + place, written, 0.0), tl.load(values + place, written, 0.0)
        page = tl.load(pages + (at + step) // PAGE, at + step < sees, 0)
        scores = tl.sum(k.to(tl.float32) * query.to(tl.float32), 1)[:, None] * SCALE
        scores = tl.where(at < sees, scores, -float("inf"))
        higher = tl.maximum(peak, tl.max(scores, 0)[None, :])
        weights, fade = tl.exp2(scores - higher), tl.exp2(peak - higher)
        mass = mass * fade + tl.sum(weights, 0)[None, :]
        total = total * fade + tl.sum(weights * v.to(tl.float32), 0)[None, :]
        peak = higher
        start += step
    one = tl.full((1, 1), 0, tl.int64)
    store_result(out, partials, log_masses, q_row + one, one == 0, total, peak, mass, DIM)
