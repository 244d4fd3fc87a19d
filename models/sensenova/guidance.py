"""The denoising schedule: each step's time, and how it mixes the velocities under the prefixes."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
from torch import Tensor

NORMS = ("none", "global", "channel", "cfg_zero_star")
Prefix = Literal["prompt", "images", "nothing"]

_TINY = 1e-8


@dataclass(frozen=True)
class Guidance:
    scale: float
    image_scale: float | None
    """None unless images are edited."""
    norm: str
    interval: tuple[float, float]

    def at(self, time: float, first: bool) -> tuple[dict[Prefix, float], str]:
        """The weight of each prefix that a step runs, the prompt's first, and the step's norm."""
        a, b, (low, high) = self.scale, self.image_scale, map(np.float32, self.interval)
        if b is None and a > 1 and low <= time <= high:
            still = first and self.norm == "cfg_zero_star"
            return {"prompt": 0 if still else a, "nothing": 0 if still else 1 - a}, self.norm
        if b is not None and (a, b) != (1, 1) and (low == 0 or low < time < high):
            others: dict[Prefix, float] = {"images": b - a, "nothing": 1 - b}
            needed = {prefix: weight for prefix, weight in others.items() if weight}
            return {"prompt": a, **needed}, self.norm if max(a, b) > 1 else "none"
        return {"prompt": 1}, "none"


def times(steps: int, shift: float) -> list[float]:
    """From 0, which is noise, to 1."""
    left = 1 - torch.linspace(0, 1, steps + 1, dtype=torch.float32, device="cpu")
    return (1 - shift * left / (1 + (shift - 1) * left)).tolist()


def guide(velocities: Tensor, weights: tuple[float, ...], norm: str, side: int) -> Tensor:
    """Mixes velocities [prefixes, 3, height, width]. One token covers `side` pixels each way."""
    prompted, *others = (velocities[index] for index in range(len(weights)))
    if norm == "cfg_zero_star":
        (blank,) = others
        others = [blank * (_total(prompted * blank) / (_total(blank * blank) + _TINY))]
    mixed = prompted * weights[0]
    for velocity, weight in zip(others, weights[1:], strict=True):
        mixed = mixed + velocity * weight
    if norm not in ("global", "channel"):
        return mixed
    _, height, width = mixed.shape
    blocks = (3, height // side, side, width // side, side) if norm == "channel" else (3, 1, height, 1, width)
    allowed, length = ((x * x).reshape(blocks).sum((0, 2, 4), True).sqrt() for x in (prompted, mixed))
    return (mixed.reshape(blocks) * (allowed / (length + _TINY)).clamp(max=1)).reshape(mixed.shape)


def _total(x: Tensor) -> Tensor:
    return x.sum((0, 1, 2), True)
