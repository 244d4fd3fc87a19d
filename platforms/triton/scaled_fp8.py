"""The `fp8_project` op: one kernel normalises and rounds the activations, and torch multiplies in FP8."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from omnihal.platforms.ops.projection import Norm, gain_and_eps
from omnihal.platforms.ops.quantised_projection import QuantisedSpec
from omnihal.platforms.ops.quantised_weight import QuantisedWeight
from omnihal.platforms.triton.chip import chip_of
from omnihal.platforms.triton.epilogue import adds_work, finish
from omnihal.platforms.triton.float8 import to_fp8
from omnihal.platforms.triton.launch import (
    await_previous,
    blocks,
    clamp,
    dense_rows,
    launch_options,
    power_of_two,
    release_next,
)
from omnihal.platforms.triton.quantised_tiles import SCALED_TOKENS
from omnihal.platforms.triton.rowwise import WIDEST_ROW

_BLOCK_GROUP = 128


@triton.jit(do_not_specialize=["tokens"])
def _round_rows(
    x: tl.tensor,
    norm: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    one: tl.tensor,
    x_stride: tl.tensor,
    eps: tl.tensor,
    tokens: tl.tensor,
    INPUTS: tl.constexpr,
    GROUPS: tl.constexpr,
    GROUP: tl.constexpr,
    NATIVE_FP8: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """`scales` is [groups, programs]. `GROUPS` and `GROUP` are rounded up. Spare rows repeat the last.

    It also sets `one` to 1, which spares a launch.
    """
    release_next(DEPENDENT)
    row, group = tl.program_id(0).to(tl.int64), tl.arange(0, GROUPS)[:, None]
    columns = group * GROUP + tl.arange(0, GROUP)[None, :]
    if norm is not None:
        gain = tl.load(norm + columns, columns < INPUTS, 0.0)
    await_previous(DEPENDENT)
    wide = tl.load(x + tl.minimum(row, tokens - 1) * x_stride + columns, columns < INPUTS, 0.0).to(tl.float32)
    factor = 2.0**-7
    if norm is not None:
        factor *= tl.rsqrt(tl.sum(wide * wide) / INPUTS + eps)
        wide *= gain.to(tl.float32)
    peaks = tl.maximum(tl.max(tl.abs(wide), 1), 2.0**-100)[:, None]
    exponents = peaks.to(tl.int32, bitcast=True) >> 23
    inverses = (2 * 127 + 7 - exponents << 23).to(tl.float32, bitcast=True)
    tl.store(codes + row * INPUTS + columns, to_fp8(wide * inverses, NATIVE_FP8), columns < INPUTS)
    own_scales = (exponents << 23).to(tl.float32, bitcast=True) * factor
    tl.store(scales + group * tl.num_programs(0) + row, own_scales, group * GROUP < INPUTS)
    tl.store(one, 1.0, row == 0)


def fp8_project(
    x: Tensor,
    weight: QuantisedWeight,
    bias: Tensor | None,
    norm: Norm | None,
    gated: bool,
    residual: Tensor | None,
    *,
    dependent: bool,
) -> Tensor:
    x, (tokens, inputs) = dense_rows(x), x.shape
    rows, groups = blocks(tokens, 4) * 4, inputs // weight.group  # cuBLAS reads a group's scales in fours.
    codes, scales = (
        x.new_empty(rows, inputs, dtype=torch.uint8),
        x.new_empty(groups, rows, dtype=torch.float32),
    )
    one, (gain, eps) = scales.new_empty(()), gain_and_eps(norm)
    _round_rows[(rows,)](
        x, gain, codes, scales, one, x.stride(0), eps, tokens,
        inputs, power_of_two(groups), power_of_two(weight.group), chip_of(x.device).converts_fp8,
        num_warps=clamp(power_of_two(inputs) // 1024, 1, 16), **launch_options(dependent),
    )  # fmt: skip
    operands = codes.view(torch.float8_e4m3fn), weight.values.view(torch.float8_e4m3fn).T
    if groups == 1 and adds_work(bias, gated, residual):
        # The product is faster with no scales to apply, and bfloat16 has the range for its sums.
        y = torch._scaled_mm(*operands, one, one, out_dtype=x.dtype)
        return finish(y[:tokens, None], x, bias, gated, residual, dependent, (scales, weight.scales))
    token_scales = scales.view(rows, 1) if groups == 1 else scales.T
    weight_scales = weight.scales.float().T.contiguous().view(groups, -1)
    y = torch._scaled_mm(*operands, token_scales, weight_scales, out_dtype=x.dtype)
    return finish(y[:tokens, None], x, bias, gated, residual, dependent)


def fp8_project_declines(spec: QuantisedSpec, block_scales: bool) -> str | None:
    if spec.dtype != torch.bfloat16:
        return "gives only bfloat16"
    if spec.tokens < SCALED_TOKENS:
        return "leaves few tokens their precision"
    if spec.inputs % 16 or spec.outputs % 16 or spec.inputs > WIDEST_ROW:
        return f"takes sizes that are multiples of 16, and rows of at most {WIDEST_ROW}"
    if spec.group != spec.inputs and not (block_scales and spec.group == _BLOCK_GROUP):
        return f"takes a scale for each row, or for each {_BLOCK_GROUP} inputs on Hopper with CUDA 12.9"
    return None
