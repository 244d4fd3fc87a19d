"""What a text model's calls return."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from omnihal.runtime.messages import FinishReason
from omnihal.runtime.readings import Logprobs

__all__ = ["Logprobs", "Text", "TextChunk"]


@dataclass(frozen=True)
class Text:
    """What was not asked for is None."""

    text: str
    token_ids: list[int]
    """With the stop token, or the tokens of a stop string, which `text` leaves out."""
    finish_reason: FinishReason
    prompt_tokens: int
    logprobs: list[Logprobs] | None = None
    """One for each of `token_ids`."""
    prompt_logprobs: list[Logprobs | None] | None = None
    """One for each token of the prompt. The first follows nothing, and has None, as do a photo's."""
    hidden_states: NDArray[np.float32] | None = None
    """[positions, hidden]: the prompt's tokens, and then each of `token_ids` but the last."""


@dataclass(frozen=True)
class TextChunk:
    """The chunks of a stream join into a `Text`, field by field."""

    text: str
    """May be empty while a character is incomplete, or while the text may be the start of a stop string."""
    token_ids: list[int]
    finish_reason: FinishReason | None
    """Set on the last chunk."""
    prompt_tokens: int
    logprobs: list[Logprobs] | None = None
    prompt_logprobs: list[Logprobs | None] | None = None
    """Set on the first chunk."""
    hidden_states: NDArray[np.float32] | None = None
