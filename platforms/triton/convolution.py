"""The causal convolution: one kernel activates the input and joins it to its history, and one multiplies.

A product that did both would repeat the sine for every tap and every block of outputs.
"""

import math

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from omnihal.platforms.ops.convolution import History, Snake
from omnihal.platforms.triton.launch import await_previous, blocks, launch_options, release_next
from omnihal.platforms.triton.matmul import matmul

_BLOCK = 1024


@triton.jit(do_not_specialize=["time"])
def _join(
    x: tl.tensor,
    before: tl.tensor,
    after: tl.tensor,
    frequency: tl.tensor,
    scale: tl.tensor,
    joined: tl.tensor,
    time: tl.tensor,
    before_stride: tl.tensor,
    after_stride: tl.tensor,
    PAST: tl.constexpr,
    CHANNELS: tl.constexpr,
    RUN: tl.constexpr,
    BLOCK: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    release_next(DEPENDENT)
    item, start = tl.program_id(1).to(tl.int64), tl.program_id(0).to(tl.int64) * BLOCK
    at = start + tl.arange(0, BLOCK)
    if frequency is not None:
        channels = ((start % CHANNELS).to(tl.int32) + tl.arange(0, BLOCK)) % CHANNELS
        channels = tl.max_contiguous(tl.multiple_of(channels, RUN), RUN)
        rate, height = tl.load(frequency + channels), tl.load(scale + channels)
    old, new = PAST * CHANNELS, time.to(tl.int64) * CHANNELS
    inside = at < old + new
    await_previous(DEPENDENT)
    values = tl.load(x + item * new + at - old, inside & (at >= old), 0.0)
    if before is not None:
        kept = tl.load(before + item * before_stride + at, at < old, 0.0)
    if frequency is not None:
        wide = values.to(tl.float32)
        wave = tl.sin(wide * rate)
        values = (wide + height * wave * wave).to(values.dtype)
    if before is not None:
        values = tl.where(at < old, kept, values)
        tl.store(after + item * after_stride + at - new, values, inside & (at >= new))
    tl.store(joined + item * (old + new) + at, values, inside)


def causal_conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    dilation: int,
    history: History | None,
    snake: Snake | None,
    residual: Tensor | None,
    *,
    dependent: bool,
    matrix_units: bool = True,
) -> Tensor:
    x, (batch, time, channels) = x.contiguous(), x.shape
    if history is not None or snake is not None:
        past = (weight.shape[1] - 1) * dilation
        joined = x.new_empty(batch, past + time, channels)
        strides = (0, 0) if history is None else (history.before.stride(0), history.after.stride(0))
        _join[blocks((past + time) * channels, _BLOCK), batch](
            x, *(history or (None, None)), *(snake or (None, None)), joined, time, *strides,
            past, channels, math.gcd(channels, 8), _BLOCK, **launch_options(dependent),
        )  # fmt: skip
        x = joined
    # Where Triton's product uses no matrix units, the vendor's is several times faster.
    if x.dtype == torch.float32 or not matrix_units:
        windows = x.unfold(1, x.shape[1] - time + 1, 1)[..., ::dilation].transpose(2, 3).flatten(2)
        y = F.linear(windows.contiguous(), weight.flatten(1), bias)
        return y if residual is None else y.add_(residual)
    skip = None if residual is None else residual.contiguous().view(batch * time, -1)
    y = matmul(x, weight.contiguous(), bias.contiguous(), skip, dependent, dilation=dilation)
    return y.view(batch, time, -1)
