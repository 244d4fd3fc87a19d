"""Rotary position embedding: its frequencies from a config, and its tables for a forward pass."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from omnihal.platforms.ops.paged_batch import Rope
from omnihal.runtime.loading.config import Config


@dataclass(frozen=True)
class Yarn:
    """Waves that turn more than `fast` times in the trained context keep their frequency, and those that turn
    fewer than `slow` times slow down fully. Between them, slowing grows with the wave's index."""

    trained: int
    fast: float
    slow: float
    whole_indices: bool
    gain: float
    """Multiplies queries and keys."""

    @staticmethod
    def read(scaling: Config, factor: float, trained: int) -> "Yarn":
        def gain(weight: float) -> float:
            return 1 + 0.1 * weight * math.log(max(factor, 1))

        above, below = scaling.number("mscale", 0), scaling.number("mscale_all_dim", 0)
        usual = gain(above) / gain(below) if above and below else gain(1)
        turns = scaling.number("beta_fast", 0) or 32, scaling.number("beta_slow", 0) or 1
        whole = scaling.flag("truncate", "truncate" not in scaling.values)  # In transformers, null is false.
        return Yarn(trained, *turns, whole, scaling.positive("attention_factor", usual))

    def kept(self, theta: float, width: int) -> Tensor:
        """float32 [width / 2]: the share of each frequency that does not slow down."""
        first, last = (
            width / 2 * math.log(self.trained / (2 * math.pi * turns), theta)
            for turns in (self.fast, self.slow)
        )
        if self.whole_indices:
            first, last = math.floor(first), math.ceil(last)
        first, last = max(first, 0), min(last, width - 1)
        return 1 - ((torch.arange(width // 2, device="cpu") - first) / (last - first or 1e-3)).clamp(0, 1)


@dataclass(frozen=True)
class RotaryConfig:
    theta: float
    slowdown: float = 1.0
    """Divides the frequencies: all of them, or with `band` or `yarn` only the low ones."""
    band: tuple[float, float, int] | None = None
    """Llama 3's (low, high, trained context). Waves that turn fewer than `low` times in that context slow
    down fully, and those that turn more than `high` times not at all."""
    grid_theta: float | None = None
    """With it, a position is (time, row, column). Time turns half of a head, the others a quarter each."""
    yarn: Yarn | None = None

    @staticmethod
    def read(config: Config) -> "RotaryConfig":
        config.only("rope_interleaved", False)
        name = "rope_scaling" if config.values.get("rope_scaling") else "rope_parameters"
        scaling = config.section(name, optional=True)
        if any(isinstance(value, dict) for value in scaling.values.values()):
            config.refuse(name, "and omnihal takes one set of parameters for all layers")
        for section in (config, scaling):
            section.only("partial_rotary_factor", 1.0)
        theta = scaling.positive("rope_theta", config.positive("rope_theta", 10_000.0))
        key = "rope_type" if scaling.has("rope_type") else "type"
        scaling.only(key, "default", "linear", "llama3", "yarn")
        kind = scaling.string(key, "default")
        if kind in ("default", "linear"):
            return RotaryConfig(theta, scaling.positive("factor") if kind == "linear" else 1.0)
        # As in transformers, the top level outranks the section, and the model's context stands in for both.
        key = "original_max_position_embeddings"
        stated = next((section for section in (config, scaling) if section.has(key)), None)
        trained = stated.integer(key) if stated else config.integer("max_position_embeddings")
        if kind == "yarn":
            if theta == 1:
                config.refuse(name, "and YaRN needs a rope_theta other than 1")
            factor = scaling.positive("factor", config.integer("max_position_embeddings", trained) / trained)
            return RotaryConfig(theta, factor, yarn=Yarn.read(scaling, factor, trained))
        low, high = scaling.number("low_freq_factor"), scaling.number("high_freq_factor")
        if high <= low:
            scaling.refuse("high_freq_factor", "which is not above low_freq_factor")
        return RotaryConfig(theta, scaling.positive("factor"), (low, high, trained))

    def extend(self, context: int) -> int:
        """The context under YaRN. Qwen's instructions add YaRN to a config without raising `context`."""
        return max(context, min(int(self.slowdown * self.yarn.trained), 2**31 - 1)) if self.yarn else context


def rotary_frequencies(theta: float, width: int) -> Tensor:
    """float32 [width / 2], on the host."""
    return 1.0 / theta ** (torch.arange(0, width, 2, device="cpu").float() / width)


class Rotary:
    def __init__(self, config: RotaryConfig, head_dim: int, device: torch.device) -> None:
        axes = [(config.theta, head_dim)]
        if config.grid_theta is not None:
            axes = [(config.theta, head_dim // 2), *[(config.grid_theta, head_dim // 4)] * 2]
        frequencies = torch.cat([rotary_frequencies(theta, width) for theta, width in axes])
        slowed, kept = frequencies / config.slowdown, None
        if config.band:
            low, high, context = config.band
            kept = ((context * frequencies / (2 * math.pi) - low) / (high - low)).clamp(0, 1)
        elif config.yarn:
            kept = config.yarn.kept(config.theta, head_dim)
        if kept is not None:
            slowed = (1 - kept) * slowed + kept * frequencies
        self._gain = config.yarn.gain if config.yarn else 1
        self._frequencies, self.slices = slowed.to(device), tuple(width for _, width in axes)
        axis_of = [axis for axis, width in enumerate(self.slices) for _ in range(width // 2)]
        self._axis_of = torch.tensor(axis_of, device="cpu").to(device) if len(axes) > 1 else None

    def __call__(self, positions: Tensor) -> Rope:
        """`positions` is int64 [tokens, axes]."""
        if self._axis_of is not None:
            positions = positions.index_select(1, self._axis_of)
        angles = positions.float() * self._frequencies
        cos, sin = angles.cos(), angles.sin()
        if self._gain != 1:
            cos, sin = cos * self._gain, sin * self._gain
        return Rope(cos, sin, self.slices)


def no_rotation(tokens: int, head_dim: int, device: torch.device) -> Rope:
    """By no angle, for the fused attention kernels of a model that marks its positions in another way."""
    sin = torch.zeros(tokens, head_dim // 2, dtype=torch.float32, device=device)
    return Rope(torch.ones_like(sin), sin, (head_dim,))
