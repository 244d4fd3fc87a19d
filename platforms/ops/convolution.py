"""A causal convolution over a stream that arrives in chunks. Signals are [batch, time, channels]."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from omnihal.platforms.ops.op import Op, awkward, bucket
from omnihal.platforms.ops.random_tensors import RandomTensors

F32 = torch.float32


class Snake(NamedTuple):
    """The activation x + scale x sin(frequency x) ** 2. Both are float32 [channels]."""

    frequency: Tensor
    scale: Tensor


class History(NamedTuple):
    """The last (taps - 1) x dilation inputs, after the activation: [batch, time, channels].

    Each batch item is contiguous, and items may lie apart. The two never overlap.
    """

    before: Tensor
    after: Tensor


class ConvSpec(NamedTuple):
    dtype: torch.dtype
    tokens: int
    """The bucket of batch x time."""
    outputs: int
    taps: int
    inputs: int
    dilation: int = 1
    snake: bool = False
    residual: bool = False


def causal_conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    dilation: int,
    history: History | None,
    snake: Snake | None,
    residual: Tensor | None,
) -> Tensor:
    """`residual + conv(snake(x)) + bias`, as one matrix product. `weight` is [outputs, taps, inputs].

    The last tap meets the present input. `history` is None exactly when there is one tap.
    """
    time, taps = x.shape[1], weight.shape[1]
    if snake is not None:
        wide = x.float()
        wave = torch.sin(wide * snake.frequency)
        x = (wide + snake.scale * wave * wave).to(x.dtype)
    if history is not None:
        joined = torch.cat([history.before, x], 1)
        history.after.copy_(joined[:, time:])
        x = torch.cat([joined[:, tap * dilation : tap * dilation + time] for tap in range(taps)], -1)
    y = F.linear(x, weight.flatten(1), bias)
    return y if residual is None else residual + y


def _spec(
    x: Tensor, weight: Tensor, bias: Tensor, dilation: int, history: object, snake: object, residual: object
) -> ConvSpec:
    outputs, taps, inputs = weight.shape
    tokens = bucket(x.shape[0] * x.shape[1])
    return ConvSpec(x.dtype, tokens, outputs, taps, inputs, dilation, snake is not None, residual is not None)


def _sample(spec: ConvSpec, make: RandomTensors) -> tuple[Any, ...]:
    batch, dtype, inputs = min(spec.tokens, 2), spec.dtype, spec.inputs
    time, past = awkward(spec.tokens // batch), (spec.taps - 1) * spec.dilation
    before, after = (make.normal((batch, past + 8, inputs), dtype)[:, 8:] for _ in range(2))
    after.fill_(torch.nan)  # An old value that equals the new one by chance would count as unwritten.
    rate = 16 if make.outliers else 1  # Such angles need their range reduced, and more than 16 bits.
    snake = Snake(*(make.normal((inputs,), F32, std=0.3 * mean, mean=mean) for mean in (rate, 1)))
    return (
        make.normal((batch, time, inputs), dtype),
        make.normal((spec.outputs, spec.taps, inputs), dtype, std=(spec.taps * inputs) ** -0.5),
        make.normal((spec.outputs,), dtype, std=0.5),
        spec.dilation,
        History(before, after) if past else None,
        snake if spec.snake else None,
        make.normal((batch, time, spec.outputs), dtype) if spec.residual else None,
    )


def _writes(
    x: Tensor, weight: Tensor, bias: Tensor, dilation: int, history: History | None, *rest: object
) -> list[Tensor]:
    return [] if history is None else [history.after]


CAUSAL_CONV = Op(
    "causal_conv",
    causal_conv,
    _spec,
    _sample,
    (
        ConvSpec(F32, 1, 1024, 3, 512),
        ConvSpec(F32, 32, 384, 7, 384, dilation=9, snake=True),
        ConvSpec(F32, 256, 96, 1, 96, snake=True, residual=True),
        ConvSpec(F32, 512, 1, 7, 96, snake=True),
        ConvSpec(F32, 4096, 24, 2, 16),
        ConvSpec(F32, 8, 30, 2, 20, snake=True),
    ),
    roundings=2,
    writes=_writes,
    hides_errors=False,
)
