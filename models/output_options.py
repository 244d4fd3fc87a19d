"""The options that ask for logprobs, hidden states and the other extra outputs."""

from collections.abc import Mapping
from typing import TypedDict

import numpy as np

from omnihal.runtime import checks
from omnihal.runtime.errors import InvalidRequest
from omnihal.runtime.extra_outputs import MOST_LIKELIEST, MOST_NAMED, OutputOptions

_FLAGS = ("hidden_states", "routed_experts", "kept_tokens")
"""Only a text model's options may hold the last two."""


class ExtraOutputOptions(TypedDict, total=False):
    logprobs: int | None
    logprob_token_ids: list[int] | tuple[int, ...] | None
    hidden_states: bool | None


def read_output_options(
    options: ExtraOutputOptions, vocabulary: int, prompt_logprobs: object = None
) -> OutputOptions:
    of_outputs = _likeliest("logprobs", options.get("logprobs"))
    of_prompt = _likeliest("prompt_logprobs", prompt_logprobs)
    named = _named(options.get("logprob_token_ids"), vocabulary)
    if named and of_outputs is None and of_prompt is None:
        of_outputs = 0
    given: Mapping[str, object] = options
    flags = {name: checks.flag(name, given[name]) for name in _FLAGS if given.get(name) is not None}
    return OutputOptions(of_outputs, of_prompt, named, **flags)


def _likeliest(name: str, value: object) -> int | None:
    if value is None or value is False:
        return None
    return 0 if value is True else checks.integer(name, value, 0, MOST_LIKELIEST)


def _named(ids: object, vocabulary: int) -> tuple[int, ...]:
    if ids is None:
        return ()
    if isinstance(ids, np.ndarray) and ids.ndim == 1:
        ids = ids[: MOST_NAMED + 1].tolist()
    if not isinstance(ids, list | tuple | range):
        raise InvalidRequest(f"logprob_token_ids must be a list of ids, not {type(ids).__name__}")
    if ids[MOST_NAMED:]:
        raise InvalidRequest(f"logprob_token_ids has too many ids; name at most {MOST_NAMED}")
    return tuple(checks.integer("each of logprob_token_ids", id, 0, vocabulary - 1) for id in ids)
