"""What follows another kernel's product: the sum of its parts, and the scales, bias, gate and residual."""

import triton
import triton.language as tl
from torch import Tensor

from omnihal.platforms.triton.launch import await_previous, blocks, dense_rows, launch_options, release_next
from omnihal.platforms.triton.rowwise import gate_values

_BLOCK = 1024


@triton.jit
def _total(
    row: tl.tensor,
    token_scale: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    columns: tl.tensor,
    inside: tl.tensor,
    PARTS: tl.constexpr,
    STEP: tl.constexpr,
) -> tl.tensor:
    y = tl.load(row + columns, inside, 0.0).to(tl.float32)
    for part in tl.static_range(1, PARTS):
        y += tl.load(row + part * STEP + columns, inside, 0.0)
    if scales is not None:
        y *= token_scale * tl.load(scales + columns, inside, 0.0).to(tl.float32)
    if bias is not None:
        y += tl.load(bias + columns, inside, 0.0)
    return y


@triton.jit
def _finish(
    parts: tl.tensor,
    token_scales: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    residual_stride: tl.tensor,
    PARTS: tl.constexpr,
    WIDTH: tl.constexpr,
    GATED: tl.constexpr,
    BLOCK: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    release_next(DEPENDENT)
    OUTPUTS: tl.constexpr = WIDTH * (1 + GATED)
    token, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    row, inside = parts + token * (PARTS * OUTPUTS), columns < WIDTH
    await_previous(DEPENDENT)
    token_scale = 1.0 if scales is None else tl.load(token_scales + token)
    y = _total(row, token_scale, scales, bias, columns, inside, PARTS, OUTPUTS)
    if GATED:
        y = gate_values(y, _total(row, token_scale, scales, bias, WIDTH + columns, inside, PARTS, OUTPUTS))
    if residual is not None:
        y += tl.load(residual + token * residual_stride + columns, inside, 0.0)
    tl.store(out + token * WIDTH + columns, y, inside)


def adds_work(bias: Tensor | None, gated: bool, residual: Tensor | None) -> bool:
    return bias is not None or gated or residual is not None


def finish(
    parts: Tensor,
    like: Tensor,
    bias: Tensor | None,
    gated: bool,
    residual: Tensor | None,
    dependent: bool,
    scales: tuple[Tensor, Tensor] | None = None,
) -> Tensor:
    """From contiguous [tokens, parts, outputs], in the dtype of `like`. Scales are by token and by output."""
    tokens, count, outputs = parts.shape
    if count == 1 and parts.dtype == like.dtype and not (scales or adds_work(bias, gated, residual)):
        return parts[:, 0]
    out = like.new_empty(tokens, outputs // (1 + gated))
    residual = None if residual is None else dense_rows(residual)
    _finish[tokens, blocks(out.shape[1], _BLOCK)](
        parts, *(scales or (None, None)), None if bias is None else bias.contiguous(), residual, out,
        0 if residual is None else residual.stride(0), count, out.shape[1], int(gated), _BLOCK,
        **launch_options(dependent),
    )  # fmt: skip
    return out
