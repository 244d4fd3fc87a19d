"""Checks a caller's `logit_bias`, and presence and frequency penalties."""

from collections.abc import Mapping

from omnihal.models.protocols.text import TextOptions
from omnihal.runtime import checks
from omnihal.runtime.errors import InvalidRequest
from omnihal.runtime.messages import MOST_BIASES, Adjustments

LARGEST_BIAS = 100
LARGEST_PENALTY = 2


def read_adjustments(options: TextOptions, vocabulary: int, default: Adjustments) -> Adjustments | None:
    """None if they change nothing: many clients always send zeros, and should not pay for them."""
    presence, frequency = options.get("presence_penalty"), options.get("frequency_penalty")
    adjustments = Adjustments(
        read_penalty("presence_penalty", default.presence if presence is None else presence),
        read_penalty("frequency_penalty", default.frequency if frequency is None else frequency),
        _bias(options.get("logit_bias"), vocabulary),
    )
    return None if adjustments == Adjustments() else adjustments


def read_penalty(name: str, value: object) -> float:
    return checks.number(name, value, -LARGEST_PENALTY, LARGEST_PENALTY)


def _bias(given: object, vocabulary: int) -> dict[int, float]:
    """An id may be a string, as JSON's keys are. A larger bias is clamped, as in vLLM."""
    if given is None:
        return {}
    if not isinstance(given, Mapping):
        raise InvalidRequest(f"logit_bias must map token ids to numbers, and is a {type(given).__name__}")
    if len(given) > MOST_BIASES:
        raise InvalidRequest(f"logit_bias has {len(given)} ids; give at most {MOST_BIASES}")
    bias = {}
    for key, value in given.items():
        is_id = isinstance(key, str) and key.isdecimal() and len(key) < 20
        id = checks.integer("each id of logit_bias", int(key) if is_id else key, 0, vocabulary - 1)
        if isinstance(value, int | float) and abs(value) > LARGEST_BIAS:
            value = LARGEST_BIAS if value > 0 else -LARGEST_BIAS
        if amount := checks.number("each value of logit_bias", value, -LARGEST_BIAS, LARGEST_BIAS):
            bias[id] = amount
    return bias
