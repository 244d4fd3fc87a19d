"""Seeded random tensors that are the same on every device, and quick to make at any size."""

import functools
import math
import random

import torch
from torch import Tensor

_PERIOD = 1_048_573  # A prime, so that no two rows of a tiled matrix are alike.


@functools.cache
def _normal_values() -> Tensor:
    with torch.inference_mode(False):
        generator = torch.Generator().manual_seed(0)
        return torch.randn(_PERIOD, generator=generator, dtype=torch.float32, device="cpu").repeat(2)


class RandomTensors:
    def __init__(self, device: torch.device, seed: int = 0) -> None:
        self.device = device
        self.choices = random.Random(seed)

    def normal(self, shape: tuple[int, ...], dtype: torch.dtype, std: float = 1, mean: float = 0) -> Tensor:
        """Past a million elements, the values repeat."""
        count, start = math.prod(shape), self.choices.randrange(_PERIOD)
        tile = (_normal_values()[start : start + min(count, _PERIOD)] * std + mean).to(dtype).to(self.device)
        if count > _PERIOD:
            tile = torch.cat([tile] * (count // _PERIOD) + [tile[: count % _PERIOD]])
        return tile.view(shape)

    def tensor(self, values: object, dtype: torch.dtype) -> Tensor:
        return torch.tensor(values, dtype=dtype, device="cpu").to(self.device)

    def integers(self, shape: tuple[int, ...], below: int) -> Tensor:
        values = [self.choices.randrange(below) for _ in range(math.prod(shape))]
        return self.tensor(values, torch.int64).view(shape)
