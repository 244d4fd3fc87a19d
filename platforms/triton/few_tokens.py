"""A projection of 3 to 16 tokens by a small weight, for dependent launch.

As in `matvec.py`, a program holds whole rows of the weight, which arrive while earlier kernels still run.
Each warp multiplies its own stretch of those rows on the matrix units, and the warps' sums are added.
The weight is unquantised, or FP8 with a scale for each row.
"""

import triton
import triton.language as tl
from torch import Tensor

from omnihal.platforms.ops.op import bucket
from omnihal.platforms.ops.projection import Norm, gain_and_eps
from omnihal.platforms.ops.quantised_weight import Weight
from omnihal.platforms.triton.chip import chip_of
from omnihal.platforms.triton.float8 import from_fp8, values_and_scales
from omnihal.platforms.triton.launch import await_previous, blocks, launch_options, release_next
from omnihal.platforms.triton.matmul import weight_row
from omnihal.platforms.triton.rowwise import gate_values

_ROWS = 16
_MOST_WEIGHTS = {4: 8 << 20, 8: 6 << 20, 16: 3 << 20}
"""By the bucket of tokens. Every program reads all of the input, so past these the tiled product wins."""
_INPUTS = (512, 1024, 1536, 2048, 2560, 3072)
"""Each is a power of two, or the sum of two."""


@triton.jit
def _load_piece(
    rows: tl.tensor,
    row_scales: tl.tensor,
    norm: tl.tensor,
    START: tl.constexpr,
    SIZE: tl.constexpr,
    WARPS: tl.constexpr,
    DTYPE: tl.constexpr,
    NATIVE_FP8: tl.constexpr,
) -> tl.tensor:
    """[warps, rows, stretch] of the weight, times the norm's gain. Then the columns that it covers."""
    stretch = tl.arange(0, SIZE // WARPS)[None, None, :]
    columns = START + tl.arange(0, WARPS)[:, None, None] * (SIZE // WARPS) + stretch
    piece = tl.load(rows + columns, eviction_policy="evict_first")
    if row_scales is not None:
        piece = from_fp8(piece, tl.float32, NATIVE_FP8) * row_scales
    if norm is not None:
        piece = piece.to(tl.float32) * tl.load(norm + columns).to(tl.float32)
    return piece.to(DTYPE), columns


@triton.jit
def _squares(x: tl.tensor) -> tl.tensor:
    wide = x.to(tl.float32)
    return tl.sum(tl.sum(wide * wide, 2), 0)


@triton.jit(do_not_specialize=["tokens"])
def _project(
    x: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    norm: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    x_stride: tl.tensor,
    residual_stride: tl.tensor,
    eps: tl.tensor,
    tokens: tl.tensor,
    TOKENS: tl.constexpr,
    WIDTH: tl.constexpr,
    INPUTS: tl.constexpr,
    FIRST: tl.constexpr,
    GATED: tl.constexpr,
    ROWS: tl.constexpr,
    WARPS: tl.constexpr,
    NATIVE_FP8: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """A row is held in two pieces whose sizes are powers of two: `FIRST` inputs, and any others."""
    release_next(DEPENDENT)
    OUTPUTS: tl.constexpr = ROWS // (1 + GATED)
    first = tl.program_id(0) * OUTPUTS
    rows = weight_row(first, tl.arange(0, ROWS), WIDTH, GATED)
    weight_rows = weight + rows.to(tl.int64)[None, :, None] * INPUTS
    DTYPE: tl.constexpr = x.dtype.element_ty
    row_scales = None if scales is None else tl.load(scales + rows).to(tl.float32)[None, :, None]
    head, head_columns = _load_piece(weight_rows, row_scales, norm, 0, FIRST, WARPS, DTYPE, NATIVE_FP8)
    if INPUTS > FIRST:
        tail, tail_columns = _load_piece(
            weight_rows, row_scales, norm, FIRST, INPUTS - FIRST, WARPS, DTYPE, NATIVE_FP8
        )
    offset, skip = 0.0, 0.0
    if bias is not None:
        offset = tl.load(bias + rows)[None, :]
    await_previous(DEPENDENT)

    token, outputs = tl.arange(0, TOKENS), (first + tl.arange(0, OUTPUTS))[None, :]
    x_rows, live = x + token[None, :, None] * x_stride, token[None, :, None] < tokens
    wanted = (token[:, None] < tokens) & (outputs < WIDTH)
    x_head = tl.load(x_rows + head_columns, live, 0.0)
    if INPUTS > FIRST:
        x_tail = tl.load(x_rows + tail_columns, live, 0.0)
    if residual is not None:
        skip = tl.load(residual + token[:, None] * residual_stride + outputs, wanted, 0.0)
    sums = tl.dot(head, tl.trans(x_head, 0, 2, 1))
    if INPUTS > FIRST:
        sums = tl.dot(tail, tl.trans(x_tail, 0, 2, 1), sums)
    y = tl.trans(tl.sum(sums, 0))
    if norm is not None:
        squares = _squares(x_head)
        if INPUTS > FIRST:
            squares += _squares(x_tail)
        y *= tl.rsqrt(squares / INPUTS + eps)[:, None]
    y += offset
    if GATED:
        gate, up = tl.split(tl.reshape(y, (TOKENS, OUTPUTS, 2)))
        y = gate_values(gate, up)
    tl.store(out + token[:, None] * WIDTH + outputs, y + skip, wanted)


def suits(x: Tensor, weight: Weight) -> bool:
    tokens, (outputs, inputs) = bucket(x.shape[0]), weight.shape
    if inputs not in _INPUTS or outputs * inputs > _MOST_WEIGHTS.get(tokens, 0):
        return False
    # A program's rows of the weight, and the input, may all pass through shared memory at once.
    return (_ROWS + tokens) * inputs * x.element_size() <= chip_of(x.device).shared_bytes


def project_few(
    x: Tensor,
    weight: Weight,
    bias: Tensor | None,
    norm: Norm | None,
    gated: bool,
    residual: Tensor | None,
    dependent: bool,
) -> Tensor:
    tokens, (outputs, inputs) = x.shape[0], weight.shape
    out, warps = x.new_empty(tokens, outputs // (1 + gated)), 4 if inputs <= 1024 else 8
    gain, eps = gain_and_eps(norm)
    _project[(blocks(outputs, _ROWS),)](
        x, *values_and_scales(weight), bias, gain, residual, out,
        x.stride(0), 0 if residual is None else residual.stride(0), eps, tokens,
        bucket(tokens), out.shape[1], inputs, 1 << inputs.bit_length() - 1, int(gated), _ROWS, warps,
        chip_of(x.device).converts_fp8, num_warps=warps, **launch_options(dependent),
    )  # fmt: skip
    return out
