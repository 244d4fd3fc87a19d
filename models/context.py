"""Refuses a prompt that cannot fit, before any device work."""

from omnihal.runtime.errors import InvalidRequest

CHARACTERS_PER_TOKEN = 32
"""Far above any real text. Input past it is refused without being tokenised."""


def check_characters(what: str, characters: int, max_context: int) -> None:
    if characters > CHARACTERS_PER_TOKEN * max_context:
        raise InvalidRequest(
            f"{what} has {characters} characters, too many for a context of {max_context} tokens; shorten it"
        )


def check_tokens(what: str, tokens: int, max_context: int, model_context: int) -> None:
    if tokens >= max_context:
        remedy = "shorten it" + ", or raise max_context and kv_tokens" * (tokens < model_context)
        raise InvalidRequest(
            f"{what} has {tokens} tokens, and the context of {max_context} must hold the output too; {remedy}"
        )
