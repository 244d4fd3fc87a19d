"""What a request may ask to know of each position that the model runs, beside its outputs."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray

MOST_LIKELIEST = 20
MOST_NAMED = 128
KEPT_AT_FIRST, KEPT_PER_TOKEN = 1 << 20, 1 << 10
"""The ids that a request's `kept_tokens` may hold. So they fill memory no faster than logprobs can."""


@dataclass(frozen=True)
class OutputOptions:
    logprobs: int | None = None
    """How many of the likeliest ids to report beside each output's first id. None reports nothing."""
    prompt_logprobs: int | None = None
    named: tuple[int, ...] = ()
    """Ids to report wherever either of those is on."""
    hidden_states: bool = False
    routed_experts: bool = False
    kept_tokens: bool = False

    @property
    def of_every_token(self) -> bool:
        return self.hidden_states or self.routed_experts

    @property
    def of_outputs(self) -> bool:
        return self.logprobs is not None or self.kept_tokens or self.of_every_token

    @property
    def of_prompt(self) -> bool:
        return self.prompt_logprobs is not None or self.of_every_token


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
class ExtraOutputs:
    """Of consecutive positions. What was not asked for is None."""

    logprobs: list[Logprobs] | None = None
    """Of the id that follows each position."""
    hidden_states: NDArray[np.float32] | None = None
    """[positions, hidden], after the final norm."""
    routed_experts: NDArray[np.int32] | None = None
    """[positions, layers that have experts, experts that a token takes]"""
    kept_tokens: list[NDArray[np.int32]] | None = None
    """The ids that each position's output was sampled among, in rising order."""

    def __getitem__(self, positions: slice) -> "ExtraOutputs":
        return ExtraOutputs(*(None if field is None else field[positions] for field in vars(self).values()))

    @staticmethod
    def join(parts: Sequence["ExtraOutputs"]) -> "ExtraOutputs":
        return ExtraOutputs(*map(_joined, zip(*(vars(part).values() for part in parts), strict=True)))


def _joined(pieces: Sequence[Any]) -> Any:
    if not (given := [piece for piece in pieces if piece is not None]):
        return None
    return list(chain.from_iterable(given)) if isinstance(given[0], list) else np.concatenate(given)


NO_EXTRAS = ExtraOutputs()
