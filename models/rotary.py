"""Rotary position embedding: its frequencies from a config, and its tables for a forward pass."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from omnihal.platforms.ops.paged_batch import Rope
from omnihal.runtime.config import Config


@dataclass(frozen=True)
class RotaryConfig:
    theta: float
    slowdown: float = 1.0
    """Divides the frequencies: all of them, or with `band` only the low ones."""
    band: tuple[float, float, int] | None = None
    """Llama 3's (low, high, trained context). Waves that turn fewer than `low` times in that context slow
    down fully, and those that turn more than `high` times not at all."""
    grid_theta: float | None = None
    """With it, a position is (time, row, column). Time turns half of a head, the others a quarter each."""

    @staticmethod
    def read(config: Config) -> "RotaryConfig":
        config.only("rope_interleaved", False)
        scaling = config.section(
            "rope_scaling" if config.has("rope_scaling") else "rope_parameters", optional=True
        )
        for section in (config, scaling):
            section.only("partial_rotary_factor", 1.0)
        theta = scaling.positive("rope_theta", config.positive("rope_theta", 10_000.0))
        key = "rope_type" if scaling.has("rope_type") else "type"
        scaling.only(key, "default", "linear", "llama3")
        kind = scaling.string(key, "default")
        if kind != "llama3":
            return RotaryConfig(theta, scaling.positive("factor") if kind == "linear" else 1.0)
        low, high = scaling.number("low_freq_factor"), scaling.number("high_freq_factor")
        if high <= low:
            scaling.refuse("high_freq_factor", "which is not above low_freq_factor")
        band = (low, high, scaling.integer("original_max_position_embeddings"))
        return RotaryConfig(theta, scaling.positive("factor"), band)


def rotary_frequencies(theta: float, width: int) -> Tensor:
    """float32 [width / 2], on the host."""
    return 1.0 / theta ** (torch.arange(0, width, 2, device="cpu").float() / width)


class Rotary:
    def __init__(self, config: RotaryConfig, head_dim: int, device: torch.device) -> None:
        axes = [(config.theta, head_dim)]
        if config.grid_theta is not None:
            axes = [(config.theta, head_dim // 2), *[(config.grid_theta, head_dim // 4)] * 2]
        frequencies = torch.cat([rotary_frequencies(theta, width) for theta, width in axes])
        slowed = frequencies / config.slowdown
        if config.band:
            low, high, context = config.band
            kept = ((context * frequencies / (2 * math.pi) - low) / (high - low)).clamp(0, 1)
            slowed = (1 - kept) * slowed + kept * frequencies
        self._frequencies, self.slices = slowed.to(device), tuple(width for _, width in axes)
        axis_of = [axis for axis, width in enumerate(self.slices) for _ in range(width // 2)]
        self._axis_of = torch.tensor(axis_of, device="cpu").to(device) if len(axes) > 1 else None

    def __call__(self, positions: Tensor) -> Rope:
        """`positions` is int64 [tokens, axes]."""
        if self._axis_of is not None:
            positions = positions.index_select(1, self._axis_of)
        angles = positions.float() * self._frequencies
        return Rope(angles.cos(), angles.sin(), self.slices)
