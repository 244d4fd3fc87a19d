"""A request to the iterative stage, and its replies."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from omnihal.runtime.rows import Ints, Rows


@dataclass(frozen=True)
class Thought:
    """The first prefix is continued greedily before it is used."""

    max_outputs: int
    stop_ids: frozenset[int]
    unfed_ids: frozenset[int]
    """The stops that do not join the prefix."""
    suffix: Ints
    """[rows, width]: it follows the thought."""


@dataclass(frozen=True)
class Pass:
    """One step."""

    branches: tuple[int, ...]
    """The prefixes that the model runs after."""
    settings: Any
    """The model's own record."""
    preview: bool = False


@dataclass(frozen=True)
class Refinement:
    """Seeded noise, made into a sample step by step. The sample's rows see a prefix and each other."""

    prefixes: tuple[Rows, ...]
    shape: tuple[int, ...]
    seed: int
    noise_scale: float
    positions: Ints
    """[rows, axes]. The first axis counts from the end of each prefix."""
    steps: tuple[Pass, ...]
    thought: Thought | None = None

    @property
    def rows(self) -> int:
        return len(self.positions)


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
