"""What a request may ask to know of each position that the model runs, beside its outputs."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

MOST_LIKELIEST = 20
MOST_NAMED = 128


@dataclass(frozen=True)
class Wanted:
    logprobs: int | None = None
    """How many of the likeliest ids to report beside each output's first id. None reports nothing."""
    prompt_logprobs: int | None = None
    named: tuple[int, ...] = ()
    """Ids to report wherever either of those is on."""
    hidden_states: bool = False

    @property
    def of_outputs(self) -> bool:
        return self.logprobs is not None or self.hidden_states

    @property
    def of_prompt(self) -> bool:
        return self.prompt_logprobs is not None or self.hidden_states


@dataclass(frozen=True)
class Logprobs:
    """Natural logarithms, from the model's own logits: before penalty, temperature and constraint."""

    token_id: int
    logprob: float
    top: dict[int, float]
    """The likeliest tokens at this position, likeliest first."""
    named: dict[int, float]
    """Those of `logprob_token_ids`."""


@dataclass(frozen=True)
class Readings:
    """Of consecutive positions. What was not asked for is None."""

    logprobs: list[Logprobs] | None = None
    """Of the id that follows each position."""
    hidden_states: NDArray[np.float32] | None = None
    """[positions, hidden], after the final norm."""

    def __getitem__(self, positions: slice) -> "Readings":
        return Readings(
            None if self.logprobs is None else self.logprobs[positions],
            None if self.hidden_states is None else self.hidden_states[positions],
        )

    @staticmethod
    def join(parts: Sequence["Readings"]) -> "Readings":
        logprobs = [part.logprobs for part in parts if part.logprobs is not None]
        states = [part.hidden_states for part in parts if part.hidden_states is not None]
        return Readings(
            [entry for entries in logprobs for entry in entries] if logprobs else None,
            np.concatenate(states) if states else None,
        )
