"""What a text model's calls return."""

from dataclasses import dataclass, field, fields

import numpy as np
from numpy.typing import NDArray

from omnihal.models.protocols.text import ToolCall
from omnihal.runtime.extra_outputs import Logprobs
from omnihal.runtime.messages import FinishReason

__all__ = ["Logprobs", "Text", "TextChunk", "ToolCall"]


@dataclass(frozen=True)
class Text:
    """What was not asked for is None."""

    text: str
    """The answer, with no thought and no call."""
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
    cached_tokens: int = field(default=0, compare=False)
    """Those of `prompt_tokens` that came from the prefix cache."""
    reasoning: str | None = None
    reasoning_tokens: int = 0
    tool_calls: list[ToolCall] | None = None
    """The finished ones, whose arguments follow their tools' schemas."""
    routed_experts: NDArray[np.int32] | None = None
    """[positions, layers that have experts, experts that a token takes], placed as `hidden_states`."""
    kept_tokens: list[NDArray[np.int32]] | None = None
    """For each of `token_ids`, the ids that it was sampled among, in rising order."""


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
    cached_tokens: int = field(default=0, compare=False)
    reasoning: str | None = None
    reasoning_tokens: int = 0
    tool_calls: list[ToolCall] | None = None
    """Those that this chunk finishes."""
    partial_calls: list[ToolCall] | None = None
    """Calls as they are being written, each with the next piece of its `arguments`. A `Text` has none."""
    routed_experts: NDArray[np.int32] | None = None
    kept_tokens: list[NDArray[np.int32]] | None = None


_DEFAULTS = {each.name: each.default for each in fields(TextChunk)}


def plain_chunk(
    text: str, ids: list[int], reason: FinishReason | None, prompt: int, cached: int
) -> TextChunk:
    """A stream makes one for each token, and a frozen class's own constructor takes a call for each field."""
    chunk = object.__new__(TextChunk)
    vars(chunk).update(
        _DEFAULTS, text=text, token_ids=ids, finish_reason=reason, prompt_tokens=prompt, cached_tokens=cached
    )
    return chunk
