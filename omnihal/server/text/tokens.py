"""How tokens and their log probabilities are written in JSON."""

from dataclasses import replace
from typing import Any

from omnihal.text.results import Logprobs, TextChunk
from omnihal.text.writer import Writer

_IMPOSSIBLE = -9999.0  # OpenAI's stand-in, since JSON has no infinity.


def finite(logprob: float) -> float:
    return logprob if logprob > _IMPOSSIBLE else _IMPOSSIBLE


def alternatives(logprobs: Logprobs) -> dict[int, float]:
    """The likeliest tokens, and then those that the request named."""
    return {id: finite(value) for id, value in (logprobs.top | logprobs.named).items()}


def token_name(token: bytes) -> str:
    """A part of a character is spelt out, so that no two tokens have one name."""
    try:
        return token.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in token)


def with_own_token(logprobs: Logprobs, likeliest: int) -> dict[int, float]:
    """That many alternatives, and the token itself."""
    top = dict(list(logprobs.top.items())[:likeliest])
    return alternatives(replace(logprobs, top=top)) | {logprobs.token_id: finite(logprobs.logprob)}


def prompt_logprobs(writer: Writer, likeliest: int, chunk: TextChunk) -> list[dict[str, object] | None]:
    """In vLLM's shape. Only the likeliest tokens' ranks are known."""

    def ranked(logprobs: Logprobs) -> dict[str, object]:
        ranks = {id: rank for rank, id in enumerate(logprobs.top, 1)}
        return {
            str(id): {
                "logprob": value,
                "rank": ranks.get(id),
                "decoded_token": token_name(writer.token_bytes(id)),
            }
            for id, value in with_own_token(logprobs, likeliest).items()
        }

    return [ranked(each) if each else None for each in chunk.prompt_logprobs or ()]


def token_fields(chunk: TextChunk, with_ids: bool | None) -> dict[str, Any]:
    """What a choice says of each token, beside its logprobs. A stream's pieces of each join end to end."""
    fields: dict[str, Any] = {"token_ids": chunk.token_ids} if with_ids else {}
    if chunk.routed_experts is not None:
        fields["routed_experts"] = chunk.routed_experts.tolist()
    if chunk.kept_tokens is not None:
        fields["kept_tokens"] = [ids.tolist() for ids in chunk.kept_tokens]
    return fields
