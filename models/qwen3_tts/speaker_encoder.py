"""The ECAPA-TDNN network that turns a clip's mel spectrogram into one embedding of its speaker."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from omnihal.models.qwen3_tts import mel
from omnihal.models.qwen3_tts.encoder_layers import UnpaddedConv
from omnihal.runtime.loading.config import Config
from omnihal.runtime.loading.weights import Weights


@dataclass(frozen=True)
class Stage:
    channels: int
    taps: int
    dilation: int

    @property
    def padding(self) -> int:
        """On each side, to keep the length."""
        return (self.taps - 1) * self.dilation // 2


@dataclass(frozen=True)
class SpeakerEncoderConfig:
    width: int
    stages: tuple[Stage, ...]
    """The first layer, the residual blocks, and the layer that merges the blocks' outputs."""
    groups: int
    gate_channels: int
    attention_channels: int

    @staticmethod
    def read(config: Config) -> "SpeakerEncoderConfig":
        config.only("sample_rate", mel.SAMPLE_RATE)
        config.only("mel_dim", mel.BANDS)
        channels = config.integers("enc_channels", (512, 512, 512, 512, 1536))
        taps = config.integers("enc_kernel_sizes", (5, 3, 3, 3, 1))
        dilations = config.integers("enc_dilations", (1, 2, 3, 4, 1))
        groups = config.integer("enc_res2net_scale", 8)
        if len(channels) < 3 or len(set(channels[:-1])) > 1 or channels[-1] != sum(channels[1:-1]):
            config.refuse("enc_channels", "and omnihal needs equal widths, then the sum of all but the first")
        if not channels[0] or channels[0] % groups:
            config.refuse("enc_channels", f"which do not split into {groups} groups")
        if len(taps) != len(channels) or not all(size % 2 for size in taps):
            config.refuse("enc_kernel_sizes", f"which is not {len(channels)} odd sizes")
        if len(dilations) != len(channels) or not all(0 < gap <= 16 for gap in dilations):
            config.refuse("enc_dilations", f"which is not {len(channels)} integers from 1 to 16")
        return SpeakerEncoderConfig(
            config.integer("enc_dim", 1024),
            tuple(map(Stage, channels, taps, dilations)),
            groups,
            config.integer("enc_se_channels", 128),
            config.integer("enc_attention_channels", 128),
        )


class SpeakerEncoder:
    def __init__(self, config: SpeakerEncoderConfig, weights: Weights) -> None:
        first, *middle, last = config.stages
        self._first = _TimeDelay(weights / "blocks" / 0, mel.BANDS, first)
        self._blocks = [_Block(config, weights / "blocks" / at, stage) for at, stage in enumerate(middle, 1)]
        self._merge = _TimeDelay(weights / "mfa", last.channels, last)
        self._attend = UnpaddedConv(weights / "asp.tdnn.conv", 3 * last.channels, config.attention_channels)
        self._score = UnpaddedConv(weights / "asp.conv", config.attention_channels, last.channels)
        self._out = UnpaddedConv(weights / "fc", 2 * last.channels, config.width)

    def __call__(self, spectrogram: Tensor) -> Tensor:
        """[time, bands] to [width]."""
        outputs = [self._first(spectrogram)]
        for block in self._blocks:
            outputs.append(block(outputs[-1]))
        x = self._merge(torch.cat(outputs[1:], 1))
        # Attention sees each step beside the whole clip's statistics, whose share is the same at every step.
        weight, channels = self._attend.weight, x.shape[1]
        shared = F.linear(_statistics(x, 1 / len(x)), weight[:, channels:], self._attend.bias)
        scores = self._score((F.linear(x, weight[:, :channels]) + shared).clamp(min=0).tanh())
        return self._out(_statistics(x, scores.softmax(0)))[0]


def _statistics(x: Tensor, shares: Tensor | float) -> Tensor:
    """[1, 2 x channels]: the weighted mean over time, and the standard deviation."""
    mean = (x * shares).sum(0)
    centred = x - mean
    return torch.cat([mean, (centred * centred * shares).sum(0).clamp(min=1e-12).sqrt()])[None]


class _TimeDelay:
    def __init__(self, weights: Weights, inputs: int, stage: Stage) -> None:
        self._conv = UnpaddedConv(weights / "conv", inputs, stage.channels, stage.taps, 1, stage.dilation)
        self._padding = stage.padding

    def __call__(self, x: Tensor) -> Tensor:
        if self._padding:
            mirrored = range(1, self._padding + 1)
            x = torch.cat(
                [*(x[None, at] for at in mirrored[::-1]), x, *(x[None, -1 - at] for at in mirrored)]
            )
        return self._conv(x).clamp(min=0)


class _Block:
    """Res2Net's chain over groups of channels, then a gate on each channel from the whole clip."""

    def __init__(self, config: SpeakerEncoderConfig, weights: Weights, stage: Stage) -> None:
        channels, self._group = stage.channels, stage.channels // config.groups
        self._in, self._out = (
            _TimeDelay(weights / name, channels, Stage(channels, 1, 1)) for name in ("tdnn1", "tdnn2")
        )
        link = Stage(self._group, stage.taps, stage.dilation)
        self._chain = [
            _TimeDelay(weights / "res2net_block.blocks" / at, self._group, link)
            for at in range(config.groups - 1)
        ]
        self._squeeze = UnpaddedConv(weights / "se_block.conv1", channels, config.gate_channels)
        self._excite = UnpaddedConv(weights / "se_block.conv2", config.gate_channels, channels)

    def __call__(self, x: Tensor) -> Tensor:
        groups = list(self._in(x).split(self._group, 1))
        for at, layer in enumerate(self._chain, 1):
            groups[at] = layer(groups[at] + groups[at - 1] if at > 1 else groups[at])
        y = self._out(torch.cat(groups, 1))
        return x + y * self._excite(self._squeeze(y.sum(0)[None] / len(y)).clamp(min=0)).sigmoid()
