"""The codec's causal layers. Signals are [streams, time, channels]; each layer remembers its last inputs."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from omnihal.models.qwen3_tts.codec_reading import exact
from omnihal.platforms.ops.convolution import History, Snake
from omnihal.platforms.ops.table import OpTable
from omnihal.runtime.layers.linear import ColumnLinear, RowLinear
from omnihal.runtime.loading.weights import Weights

State = tuple[Tensor, Tensor]
"""Every layer's history in one row a stream, [streams, size]: before this chunk, and after it."""


@dataclass(frozen=True)
class Memory:
    """Where one layer's history lies in the state."""

    start: int
    time: int
    channels: int

    def history(self, state: State) -> History:
        span = slice(self.start, self.start + self.time * self.channels)
        return History._make(part[:, span].view(len(part), self.time, self.channels) for part in state)


class StateLayout:
    def __init__(self) -> None:
        self.size = 0

    def reserve(self, time: int, channels: int) -> Memory:
        memory = Memory(self.size, time, channels)
        self.size += -(-time * channels // 16) * 16  # Kernels load aligned vectors.
        return memory


def read_snake(weights: Weights, channels: int) -> Snake:
    alpha, beta = (exact(weights, name, channels) for name in ("alpha", "beta"))
    return Snake(alpha.exp(), 1 / (beta.exp() + 1e-9))


class Conv:
    def __init__(
        self,
        ops: OpTable,
        layout: StateLayout,
        weight: Tensor,
        bias: Tensor,
        dilation: int,
        snake: Snake | None,
    ) -> None:
        """`weight` is [outputs, taps, inputs]. The snake activation comes before the convolution."""
        _, taps, inputs = weight.shape
        self._ops, self._dilation, self._snake = ops, dilation, snake
        self._weight, self._bias = weight.contiguous(), bias
        self._memory = layout.reserve((taps - 1) * dilation, inputs) if taps > 1 else None

    def __call__(self, x: Tensor, state: State, residual: Tensor | None = None) -> Tensor:
        history = self._memory.history(state) if self._memory else None
        return self._ops.causal_conv(
            x,
            self._weight,
            self._bias,
            dilation=self._dilation,
            history=history,
            snake=self._snake,
            residual=residual,
        )


def read_conv(
    weights: Weights,
    ops: OpTable,
    layout: StateLayout,
    inputs: int,
    outputs: int,
    taps: int,
    dilation: int = 1,
    snake: Snake | None = None,
) -> Conv:
    weight = weights.take("conv.weight", outputs, inputs, taps).transpose(1, 2)
    return Conv(ops, layout, weight, weights.take("conv.bias", outputs), dilation, snake)


class Upsample:
    """A transposed convolution, run as an ordinary one whose output channels are `rate` time steps."""

    def __init__(
        self,
        weights: Weights,
        ops: OpTable,
        layout: StateLayout,
        inputs: int,
        outputs: int,
        rate: int,
        taps: int,
        snake: Snake | None = None,
    ) -> None:
        stored = weights.take("conv.weight", inputs, outputs, taps * rate)
        # The kernel's first `rate` columns meet the present input, and the rest the one before it.
        by_tap = torch.stack(stored.split(rate, dim=2)[::-1])
        weight = by_tap.permute(3, 2, 0, 1).reshape(rate * outputs, taps, inputs)
        self._conv = Conv(
            ops, layout, weight, torch.cat([weights.take("conv.bias", outputs)] * rate), 1, snake
        )
        self._outputs = outputs

    def __call__(self, x: Tensor, state: State) -> Tensor:
        return self._conv(x, state).view(len(x), -1, self._outputs)


class ResidualUnit:
    def __init__(
        self, weights: Weights, ops: OpTable, layout: StateLayout, channels: int, dilation: int
    ) -> None:
        first, second = read_snake(weights / "act1", channels), read_snake(weights / "act2", channels)
        self._wide = read_conv(weights / "conv1", ops, layout, channels, channels, 7, dilation, first)
        self._point = read_conv(weights / "conv2", ops, layout, channels, channels, 1, snake=second)

    def __call__(self, x: Tensor, state: State) -> Tensor:
        return self._point(self._wide(x, state), state, residual=x)


class ConvNext:
    TAPS = 7

    def __init__(self, weights: Weights, ops: OpTable, layout: StateLayout, channels: int) -> None:
        self._memory = layout.reserve(self.TAPS - 1, channels)
        self._filter = exact(weights, "dwconv.conv.weight", channels, 1, self.TAPS)[:, 0]
        self._bias = exact(weights, "dwconv.conv.bias", channels)
        self._norm = exact(weights, "norm.weight", channels), exact(weights, "norm.bias", channels)
        self._widen = ColumnLinear(weights, ops, channels, {"pwconv1": 4 * channels}, bias=True)
        self._narrow = RowLinear(
            weights / "pwconv2", ops, 4 * channels, channels, True, exact(weights, "gamma", channels)
        )

    def __call__(self, x: Tensor, state: State) -> Tensor:
        history = self._memory.history(state)
        joined = torch.cat([history.before, x], 1)
        history.after.copy_(joined[:, x.shape[1] :])
        filtered = (joined.float().unfold(1, self.TAPS, 1) * self._filter).sum(-1) + self._bias
        y = F.layer_norm(filtered, x.shape[2:], *self._norm, eps=1e-6).to(x.dtype).flatten(0, 1)
        return self._narrow(F.gelu(self._widen(y)), residual=x.flatten(0, 1)).view(x.shape)
