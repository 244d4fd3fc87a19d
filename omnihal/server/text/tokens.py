"""How tokens and their log probabilities are written in JSON."""

from omnihal.text.results import Logprobs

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
