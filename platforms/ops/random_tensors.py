"""Seeded random tensors that are the same on every device, and quick to make at any size."""

import functools
import math
import random

import torch
from torch import Tensor

_PERIOD = 1_048_573  # A prime, so that no two rows of a tiled matrix are alike.
_LARGE = 1 << 27


@functools.cache
def _normal_values() -> Tensor:
    with torch.inference_mode(False):
        generator = torch.Generator().manual_seed(0)
        return torch.randn(_PERIOD, generator=generator, dtype=torch.float32, device="cpu").repeat(2)


class RandomTensors:
    def __init__(self, device: torch.device, seed: int = 0) -> None:
        self.device = device
        self.choices = random.Random(seed)
        self._large: dict[object, Tensor] = {}

    def again(self, seed: int) -> "RandomTensors":
        """Starts anew, but shares the large weights made so far."""
        other = RandomTensors(self.device, seed)
        other._large = self._large
        return other

    def weight(self, outputs: int, inputs: int, dtype: torch.dtype) -> Tensor:
        """A large one is the same for every seed and made once: a vocabulary's takes a gigabyte."""
        shape, std = (outputs, inputs), inputs**-0.5
        if outputs * inputs <= _LARGE:
            return self.normal(shape, dtype, std)
        if (shape, dtype) not in self._large:
            self._large[shape, dtype] = RandomTensors(self.device).normal(shape, dtype, std)
        return self._large[shape, dtype]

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
