"""Embeddings, RMSNorm, matrix products and convolutions, through c/rows.c and c/matmul.c."""

import torch
from torch import Tensor

from omnihal.platforms.devices.cpu.launch import Argument, dense, launch
from omnihal.platforms.devices.cpu.narrow_weights import narrowest
from omnihal.platforms.ops.convolution import ConvSpec, History, Snake
from omnihal.platforms.ops.projection import Norm, ProjectSpec

F32 = torch.float32
COLUMNS, BLOCK = 16, 48  # The outputs and tokens of a unit in c/product.h.
MOST_NARROW_TOKENS = 4


def embed(tables: Tensor, ids: Tensor) -> Tensor:
    count, entries, width = tables.shape
    out, ids = tables.new_empty(len(ids), width), ids.long()
    sizes = (count, entries, width, *ids.stride())
    launch("embed", len(ids), count * width, tables.contiguous(), ids, out, tables.dtype, *sizes)
    return out


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return normalised(x, weight, eps, x.dtype)


def normalised(x: Tensor, weight: Tensor, eps: float, dtype: torch.dtype) -> Tensor:
    out, width = x.new_empty(x.shape, dtype=dtype), x.shape[-1]
    sizes = (x.dtype, weight.dtype, dtype, width, float(eps))
    launch("rms_norm", x.numel() // width, width, x.contiguous(), weight.contiguous(), out, *sizes)
    return out


def project(
    x: Tensor, weight: Tensor, bias: Tensor | None, norm: Norm | None, gated: bool, residual: Tensor | None
) -> Tensor:
    out = x.new_empty(x.shape[0], weight.shape[0] // (1 + gated))
    if norm is not None:
        x = normalised(x, *norm, F32)
    elif x.dtype != F32:
        x = _activated(x[None], 0, None, None)
    _multiply(x, narrowest(weight), bias, residual, out, gated)
    return out


def causal_conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    dilation: int,
    history: History | None,
    snake: Snake | None,
    residual: Tensor | None,
) -> Tensor:
    out, taps = x.new_empty(*x.shape[:2], weight.shape[0]), weight.shape[1]
    rows = _activated(x, (taps - 1) * dilation, history, snake)
    _multiply(rows, weight, bias, residual, out, False, taps, dilation)
    return out


def _activated(x: Tensor, past: int, history: History | None, snake: Snake | None) -> Tensor:
    """float32 [streams, past + time, channels]."""
    streams, time, width = x.shape
    out = x.new_empty(streams, past + time, width, dtype=F32)
    before, after = history or (None, None)
    wave = [dense(part, F32) for part in snake or (None, None)]
    strides = (history.before.stride(0), history.after.stride(0)) if history else (0, 0)
    sizes = (x.dtype, time, past, width, *strides)
    launch("activate", streams * (past + time), width, x.contiguous(), before, *wave, after, out, *sizes)
    return out


def _multiply(
    rows: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    out: Tensor,
    gated: bool,
    taps: int = 1,
    dilation: int = 1,
) -> None:
    inputs, time = weight.shape[-1], out.shape[-2]
    if rows.shape[-1] != inputs:
        raise ValueError(f"a weight of {list(weight.shape)} does not fit its input")
    arguments = (rows.contiguous(), weight.contiguous(), weight.dtype, inputs, taps, dilation, time)
    launch_product("matmul", taps * inputs, bias, residual, out, gated, *arguments)


def launch_product(
    kernel: str,
    depth: int,
    bias: Tensor | None,
    residual: Tensor | None,
    out: Tensor,
    gated: bool,
    *arguments: Argument,
) -> None:
    """For a kernel whose struct starts with c/product.h's result. `depth` counts a weight row's values."""
    if residual is not None and residual.shape != out.shape:
        raise ValueError(f"a residual of {list(residual.shape)} does not fit a result of {list(out.shape)}")
    outputs = out.shape[-1]
    tokens = out.numel() // outputs
    result = (dense(bias, out.dtype), dense(residual, out.dtype), out, out.dtype, tokens, outputs, gated)
    units = -(-tokens // BLOCK) * -(-outputs // COLUMNS)
    launch(kernel, units, COLUMNS * depth * -(-min(tokens, BLOCK) // 4), *result, *arguments)


def product_declines(spec: ProjectSpec | ConvSpec) -> str | None:
    if spec.dtype == F32 or spec.tokens <= MOST_NARROW_TOKENS:
        return None
    return f"computes in float32, so torch's 16-bit product is quicker past {MOST_NARROW_TOKENS} tokens"
