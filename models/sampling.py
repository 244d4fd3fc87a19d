"""Sampling settings: a checkpoint's defaults, and a caller's changes to them."""

import secrets
from dataclasses import dataclass, replace
from typing import TypedDict

from omnihal.runtime import checks
from omnihal.runtime.config import Config
from omnihal.runtime.messages import Request, Sampling

GREEDY_BELOW = 1e-5  # Dividing by a smaller temperature can overflow, and draws the same token.


class SamplingOptions(TypedDict, total=False):
    temperature: float | None
    top_k: int | None
    top_p: float | None
    repetition_penalty: float | None
    seed: int | None
    ignore_eos: bool | None


def read_sampler(config: Config, switch: str, prefix: str, default: Sampling) -> Sampling:
    """One sampler's keys of `generation_config.json`. It samples by default if `default` does."""
    samples = config.flag(switch, default.temperature > 0)
    return Sampling(
        config.number(f"{prefix}temperature", default.temperature or 1.0) if samples else 0.0,
        max(config.integer(f"{prefix}top_k", default.top_k, low=-1), 0),
        config.number(f"{prefix}top_p", default.top_p),
    )


@dataclass(frozen=True)
class SamplingDefaults:
    samplers: tuple[Sampling, ...]
    repetition_penalty: float

    def apply(self, request: Request, options: SamplingOptions) -> Request:
        """What the caller sets holds for every sampler of the model."""
        penalty = options.get("repetition_penalty")
        return replace(
            request,
            sampling=tuple(_changed(sampler, options) for sampler in self.samplers),
            seed=read_seed(options.get("seed"), bits=63),
            repetition_penalty=checks.number(
                "repetition_penalty", self.repetition_penalty if penalty is None else penalty, 0.01, 100
            ),
        )


def read_seed(value: object, bits: int) -> int:
    """With none given, it draws one of that many bits."""
    return secrets.randbits(bits) if value is None else checks.integer("seed", value, -(2**63), 2**64 - 1)


def _changed(default: Sampling, options: SamplingOptions) -> Sampling:
    temperature, top_k, top_p = options.get("temperature"), options.get("top_k"), options.get("top_p")
    temperature = checks.number(
        "temperature", default.temperature if temperature is None else temperature, 0, 100
    )
    return Sampling(
        0.0 if temperature < GREEDY_BELOW else temperature,
        max(checks.integer("top_k", default.top_k if top_k is None else top_k, -1), 0),
        checks.number("top_p", default.top_p if top_p is None else top_p, 1e-6, 1),
    )


def ignores_eos(options: SamplingOptions) -> bool:
    value = options.get("ignore_eos")
    return value is not None and checks.flag("ignore_eos", value)
