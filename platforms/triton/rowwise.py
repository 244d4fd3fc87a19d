"""The ops that treat each token's row alone: embedding, RMSNorm and SwiGLU."""

import triton
import triton.language as tl
from torch import Tensor

from omnihal.platforms.ops.projection import RowSpec
from omnihal.platforms.triton.launch import (
    await_previous,
    blocks,
    clamp,
    dense_rows,
    launch_options,
    power_of_two,
    release_next,
)

WIDEST_ROW = 32768
"""A program holds a whole row in registers."""


@triton.jit(do_not_specialize=["ids", "entries", "token_stride", "table_stride"])
def _embed(
    tables: tl.tensor,
    ids: tl.tensor,
    out: tl.tensor,
    entries: tl.tensor,
    token_stride: tl.tensor,
    table_stride: tl.tensor,
    TABLES: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_TABLES: tl.constexpr,
    BLOCK: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    release_next(DEPENDENT)
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    await_previous(DEPENDENT)
    total = tl.full((BLOCK,), 0, tl.float32)
    for first in range(0, TABLES, BLOCK_TABLES):
        table = (first + tl.arange(0, BLOCK_TABLES)).to(tl.int64)[:, None]
        entry = tl.load(ids + token * token_stride + table * table_stride, table < TABLES, -1)
        at = (table * entries + entry) * WIDTH + columns[None, :]
        rows = tl.load(tables + at, (entry >= 0) & (entry < entries) & (columns < WIDTH)[None, :], 0.0)
        total += tl.sum(rows.to(tl.float32), 0)
    tl.store(out + token * WIDTH + columns, total, columns < WIDTH)


def embed(tables: Tensor, ids: Tensor, *, dependent: bool) -> Tensor:
    count, entries, width = tables.shape
    out = tables.new_empty(ids.shape[0], width)
    together = min(power_of_two(count), 16)
    block = min(power_of_two(width), 1024 if together == 1 else 256)
    _embed[ids.shape[0], blocks(width, block)](
        tables.contiguous(), ids, out, entries, *ids.stride(), count, width, together, block,
        **launch_options(dependent),
    )  # fmt: skip
    return out


@triton.jit
def _rms_norm(
    x: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    stride: tl.tensor,
    eps: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    release_next(DEPENDENT)
    token = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, BLOCK)
    gain = tl.load(weight + columns, columns < WIDTH, 0.0)
    await_previous(DEPENDENT)
    row = tl.load(x + token * stride + columns, columns < WIDTH, 0.0).to(tl.float32)
    row *= tl.rsqrt(tl.sum(row * row, 0) / WIDTH + eps)
    tl.store(out + token * WIDTH + columns, row * gain.to(tl.float32), columns < WIDTH)


def rms_norm(x: Tensor, weight: Tensor, eps: float, *, dependent: bool) -> Tensor:
    x, (tokens, width) = dense_rows(x), x.shape
    out, block = x.new_empty(tokens, width), power_of_two(width)
    _rms_norm[(tokens,)](
        x, weight.contiguous(), out, x.stride(0), float(eps), width, block,
        num_warps=clamp(block // 512, 1, 16), **launch_options(dependent),
    )  # fmt: skip
    return out


def rms_norm_declines(spec: RowSpec) -> str | None:
    return f"takes rows of at most {WIDEST_ROW}" if spec.width > WIDEST_ROW else None


@triton.jit
def gate_values(gate: tl.tensor, up: tl.tensor) -> tl.tensor:
    return gate / (1 + tl.exp(-gate)) * up


@triton.jit
def _swiglu(
    x: tl.tensor,
    out: tl.tensor,
    stride: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    release_next(DEPENDENT)
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    await_previous(DEPENDENT)
    gate = tl.load(x + token * stride + columns, columns < WIDTH, 0.0)
    up = tl.load(x + token * stride + WIDTH + columns, columns < WIDTH, 0.0)
    tl.store(
        out + token * WIDTH + columns, gate_values(gate.to(tl.float32), up.to(tl.float32)), columns < WIDTH
    )


def swiglu(x: Tensor, *, dependent: bool) -> Tensor:
    x, tokens, width = dense_rows(x), x.shape[0], x.shape[1] // 2
    out, block = x.new_empty(tokens, width), 1024
    _swiglu[tokens, blocks(width, block)](x, out, x.stride(0), width, block, **launch_options(dependent))
    return out
