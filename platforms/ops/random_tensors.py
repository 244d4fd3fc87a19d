"""Seeded random tensors that are the same on every device, and quick to make at any size."""

import functools
import math
import random
from collections.abc import Callable, Sequence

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
    def __init__(
        self, device: torch.device, seed: int = 0, whole_pages: bool = False, outliers: bool = False
    ) -> None:
        """With `whole_pages`, a sample of a KV cache suits a kernel that reads them. With `outliers`, a
        sample has the largest values of real models, in the same shapes."""
        self.device, self.whole_pages, self.outliers = device, whole_pages, outliers
        self.choices = random.Random(seed)
        self._large: dict[object, Tensor] = {}

    def again(self, seed: int, outliers: bool = False) -> "RandomTensors":
        """Starts anew, but shares the large weights made so far."""
        other = RandomTensors(self.device, seed, self.whole_pages, outliers)
        other._large = self._large
        return other

    def weight(self, outputs: int, inputs: int, dtype: torch.dtype, mean: float = 0) -> Tensor:
        """A large one has no mean, and is made once for all seeds: a vocabulary's takes a gigabyte."""
        shape, std = (outputs, inputs), inputs**-0.5
        if outputs * inputs <= _LARGE:
            return self.normal(shape, dtype, std, mean)
        if (shape, dtype) not in self._large:
            self._large[shape, dtype] = RandomTensors(self.device).normal(shape, dtype, std)
        return self._large[shape, dtype]

    def table(self, shape: tuple[int, int, int], entries: Sequence[int], dtype: torch.dtype) -> Tensor:
        """[tables, entries, width]. A large one is made once, and only `entries` of it are written."""
        if math.prod(shape) <= _PERIOD:
            return self.normal(shape, dtype)
        if (shape, dtype) not in self._large:
            table = self._large[shape, dtype] = torch.empty(shape, dtype=dtype, device=self.device)
            rows = RandomTensors(self.device).normal((len(entries), shape[0], shape[2]), dtype)
            for place, entry in enumerate(entries):
                table[:, entry].copy_(rows[place])
        return self._large[shape, dtype]

    def shares(self, tensor: Tensor) -> bool:
        """Whether every seed gets this very tensor."""
        return any(tensor is large for large in self._large.values())

    def normal(self, shape: tuple[int, ...], dtype: torch.dtype, std: float = 1, mean: float = 0) -> Tensor:
        return self.encoded(shape, lambda values: (values * std + mean if mean else values * std).to(dtype))

    def encoded(
        self, shape: tuple[int, ...], encode: Callable[[Tensor], Tensor], shared_as: str | None = None
    ) -> Tensor:
        """What `encode` makes of standard normal values, on the host. Past a million, they repeat.

        A large one is made once for all seeds if it has a name to be shared as.
        """
        if shared_as and math.prod(shape) > _LARGE:
            if (shape, shared_as) not in self._large:
                self._large[shape, shared_as] = RandomTensors(self.device).encoded(shape, encode)
            return self._large[shape, shared_as]
        count, start = math.prod(shape), self.choices.randrange(_PERIOD)
        tile = encode(_normal_values()[start : start + min(count, _PERIOD)]).to(self.device)
        if count > _PERIOD:
            tile = torch.cat([tile] * (count // _PERIOD) + [tile[: count % _PERIOD]])
        return tile.view(shape)

    def tensor(self, values: object, dtype: torch.dtype) -> Tensor:
        return torch.tensor(values, dtype=dtype, device="cpu").to(self.device)

    def integers(self, shape: tuple[int, ...], below: int) -> Tensor:
        values = [self.choices.randrange(below) for _ in range(math.prod(shape))]
        return self.tensor(values, torch.int64).view(shape)
