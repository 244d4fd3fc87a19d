"""Rotary position embedding: its frequencies from a config, and its tables for a forward pass."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from omnihal.models.config import Config
from omnihal.platforms.ops.paged_batch import Rope


@dataclass(frozen=True)
class RotaryConfig:
    theta: float
    slowdown: float = 1.0
    """Divides the frequencies: all of them, or with `band` only the low ones."""
    band: tuple[float, float, int] | None = None
    """Llama 3's (low, high, trained context). Waves that turn fewer than `low` times in that context slow
    down fully, and those that turn more than `high` times not at all."""

    @staticmethod
    def read(config: Config) -> "RotaryConfig":
        config.only("rope_interleaved", False)
        scaling = config.section(
            "rope_scaling" if config.has("rope_scaling") else "rope_parameters", optional=True
        )
        for section in (config, scaling):
            section.only("partial_rotary_factor", 1.0)
        theta = scaling.number("rope_theta", config.number("rope_theta", 10_000.0))
        key = "rope_type" if scaling.has("rope_type") else "type"
        scaling.only(key, "default", "linear", "llama3")
        kind = scaling.string(key, "default")
        if kind != "llama3":
            return RotaryConfig(theta, scaling.number("factor") if kind == "linear" else 1.0)
        low, high = scaling.number("low_freq_factor"), scaling.number("high_freq_factor")
        return RotaryConfig(
            theta, scaling.number("factor"), (low, high, scaling.integer("original_max_position_embeddings"))
        )


class Rotary:
    def __init__(self, config: RotaryConfig, head_dim: int, device: torch.device) -> None:
        frequencies = 1.0 / config.theta ** (torch.arange(0, head_dim, 2, device="cpu").float() / head_dim)
        slowed = frequencies / config.slowdown
        if config.band:
            low, high, context = config.band
            kept = ((context * frequencies / (2 * math.pi) - low) / (high - low)).clamp(0, 1)
            slowed = (1 - kept) * slowed + kept * frequencies
        self._frequencies, self._slices = slowed.to(device), (head_dim,)

    def __call__(self, positions: Tensor) -> Rope:
        """`positions` is int64 [tokens, 1]."""
        angles = positions.float() * self._frequencies
        return Rope(angles.cos(), angles.sin(), self._slices)
