"""A request to the diffusion stage, and its replies."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from omnihal.runtime.tokens import KV, Ints, Tokens


@dataclass(frozen=True)
class Thought:
    """The first prefix is continued greedily before it is used."""

    max_outputs: int
    stop_ids: frozenset[int]
    unfed_ids: frozenset[int]
    """The stops that do not join the prefix."""
    suffix: Ints
    """[tokens, width]: it follows the thought."""

    def after(self, prefix: Tokens, ids: Sequence[int]) -> Tokens:
        """The prefix that the picture sees, if the thought was that."""
        fed = np.array([id for id in ids if id not in self.unfed_ids], np.int64)
        return prefix.extended(np.concatenate([fed[:, None], self.suffix]))


@dataclass(frozen=True)
class DenoisingStep:
    branches: tuple[int, ...]
    """The prefixes that the model runs after."""
    settings: Any
    """The model's own record."""
    preview: bool = False


@dataclass(frozen=True)
class DiffusionRequest:
    """Seeded noise, made into a sample step by step. The sample's tokens see a prefix and each other."""

    prefixes: tuple[Tokens, ...]
    shape: tuple[int, ...]
    seed: int
    noise_scale: float
    positions: Ints
    """[tokens, axes]. The first axis counts from the end of each prefix."""
    steps: tuple[DenoisingStep, ...]
    thought: Thought | None = None
    kv: KV | None = None
    """Of the first prefix."""

    @property
    def tokens(self) -> int:
        return len(self.positions)

    @property
    def most_branches(self) -> int:
        return max(len(step.branches) for step in self.steps)


@dataclass(frozen=True)
class Progress:
    """One for each output of the thought, one when every prefix is ready, and one for each step."""

    id: int
    stage: Literal["think", "prefill", "denoise"]
    step: int = 0
    ids: Sequence[int] = ()
    sample: NDArray[np.float32] | None = None
    """The result if `done`, and otherwise a preview."""
    done: bool = False
