"""Pixels to tokens, with no attention. Each convolution is a matrix product: no windows overlap."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from omnihal.models.rotary import rotary_frequencies
from omnihal.runtime.loading.config import Config
from omnihal.runtime.loading.weights import Weights

_MEAN, _DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)  # ImageNet's.


@dataclass(frozen=True)
class VisionConfig:
    patch: int
    width: int
    theta: float

    @staticmethod
    def read(config: Config) -> "VisionConfig":
        config.only("downsample_ratio", 0.5)
        config.only("num_channels", 3)
        if (width := config.integer("hidden_size", below=2**14 + 1)) % 4:
            config.refuse("hidden_size", "which is no multiple of 4")
        theta = config.positive("rope_theta_vision", 10_000.0)
        return VisionConfig(config.integer("patch_size", below=65), width, theta)

    @property
    def side(self) -> int:
        """Of the square of pixels that one token covers."""
        return 2 * self.patch


class Dense:
    """A linear layer, or a convolution over windows whose values come as (row, column, channel)."""

    def __init__(self, weights: Weights, outputs: int, inputs: int, window: Sequence[int] = ()) -> None:
        weight = weights.take("weight", outputs, inputs, *window)
        self.weight = weight.permute(0, 2, 3, 1).contiguous().flatten(1) if window else weight
        self.bias = weights.take("bias", outputs)

    def __call__(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight, self.bias)


def _squares(x: Tensor, side: int) -> Tensor:
    """[height, width, channels] to [height / side, width / side, side x side x channels]."""
    height, width, channels = x.shape
    squares = x.reshape(height // side, side, width // side, side, channels).transpose(1, 2)
    return squares.reshape(height // side, width // side, -1)


class Vision:
    def __init__(self, config: VisionConfig, weights: Weights, hidden: int) -> None:
        self._patch, self._dtype, device = config.patch, weights.dtype, weights.device
        self.patches = Dense(weights / "patch_embedding", config.width, 3, (config.patch, config.patch))
        self.merge = Dense(weights / "dense_embedding", hidden, config.width, (2, 2))
        self._frequencies = rotary_frequencies(config.theta, config.width // 2).to(device)
        self._mean, self._deviation = torch.tensor([_MEAN, _DEVIATION], device="cpu").to(device).split(1)

    def read_photo(self, pixels: Tensor) -> Tensor:
        """`pixels` is uint8 [height, width, 3]."""
        return self((pixels.float() / 255 - self._mean) / self._deviation)

    def __call__(self, image: Tensor) -> Tensor:
        """[tokens, hidden], in reading order, from float32 [height, width, 3]."""
        features = F.gelu(self.patches(_squares(image.to(self._dtype), self._patch)))
        return self.merge(_squares(self._rotate(features.float()).to(self._dtype), 2)).flatten(0, 1)

    def _rotate(self, x: Tensor) -> Tensor:
        """Half of the channels turn with the patch's column, and half with its row. Pairs are adjacent."""
        rows, columns, _ = x.shape
        angles = torch.arange(max(rows, columns), device=x.device).float()[:, None] * self._frequencies
        pairs, halves = x.view(rows, columns, 2, -1, 2), []
        for half, angle in enumerate((angles[None, :columns], angles[:rows, None])):
            even, odd, cos, sin = pairs[:, :, half, :, 0], pairs[:, :, half, :, 1], angle.cos(), angle.sin()
            halves.append(torch.stack([even * cos - odd * sin, odd * cos + even * sin], -1).flatten(2))
        return torch.cat(halves, -1)
