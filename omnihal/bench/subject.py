"""What is timed, and how it is loaded for that."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from omnihal.models.families import built_in_size
from omnihal.plan import Plan
from omnihal.platforms.ops.selection import dtype_name
from omnihal.runtime.messages import Ready
from omnihal.runtime.settings import Settings


@dataclass(frozen=True)
class Subject:
    model: str
    weights: str
    dtype: str
    quantize: str | None
    device: str
    hardware: str
    simulated: bool


def plan_for_timing(model: str, flags: Mapping[str, Any]) -> Plan:
    """The prefix cache is off, so every prompt is computed whole."""
    random = (
        built_in_size(model) is not None if flags.get("random_weights") is None else flags["random_weights"]
    )
    return Plan.make(
        model, Settings.parse(**{**flags, "random_weights": random, "prefix_cache": False})
    ).lead()


def describe_subject(model: str, plan: Plan, ready: Ready) -> Subject:
    weights, info = "random" if plan.settings.random_weights else "real", ready.platform
    return Subject(
        model, weights, dtype_name(ready.dtype), plan.layout, info.name, info.hardware, info.simulated
    )
