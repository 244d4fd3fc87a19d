"""Sampling settings: a checkpoint's defaults, and a caller's changes to them."""

import hashlib
import secrets
from dataclasses import dataclass, replace
from typing import TypedDict

from omnihal.runtime import checks
from omnihal.runtime.loading.config import Config
from omnihal.runtime.messages import Request, Sampling

GREEDY_BELOW = 1e-5  # Dividing by a smaller temperature can overflow, and picks the same token.


class SamplingOptions(TypedDict, total=False):
    temperature: float | None
    top_k: int | None
    top_p: float | None
    repetition_penalty: float | None
    seed: int | None
    ignore_eos: bool | None
    cache_salt: str | None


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
    temperature_if_asked: float = 1.0
    """For a checkpoint that is greedy by default, when a caller asks to sample and gives no temperature."""

    @property
    def temperature(self) -> float:
        """Of a request that asks to sample and gives none."""
        return self.samplers[0].temperature or self.temperature_if_asked

    def apply(self, request: Request, options: SamplingOptions, min_p: object = None) -> Request:
        """What the caller sets holds for every sampler of the model."""
        penalty, temperature = options.get("repetition_penalty"), options.get("temperature")
        if temperature is None and not self.samplers[0].temperature and _asks_to_sample(options, min_p):
            temperature = self.temperature
        return replace(
            request,
            sampling=tuple(_changed(sampler, temperature, options, min_p) for sampler in self.samplers),
            seed=read_seed(options.get("seed"), bits=63),
            cache_salt=read_cache_salt(options.get("cache_salt")),
            repetition_penalty=checks.number(
                "repetition_penalty", self.repetition_penalty if penalty is None else penalty, 0.01, 100
            ),
        )


def read_seed(value: object, bits: int) -> int:
    """With none given, it picks a random one of that many bits."""
    return secrets.randbits(bits) if value is None else checks.integer("seed", value, -(2**63), 2**64 - 1)


def read_cache_salt(value: object) -> bytes:
    """A digest, so that a salt of any length costs the engine the same. An empty salt is no salt."""
    text = "" if value is None else checks.text("cache_salt", value)
    return hashlib.sha256(text.encode()).digest() if text else b""


def _asks_to_sample(options: SamplingOptions, min_p: object) -> bool:
    """Whether a limit on the candidate tokens is set. Many clients always send the values that set none."""
    return _changed(Sampling(), 1.0, options, min_p) != Sampling(1.0)


def _changed(default: Sampling, temperature: object, options: SamplingOptions, min_p: object) -> Sampling:
    top_k, top_p = options.get("top_k"), options.get("top_p")
    heat = checks.number("temperature", default.temperature if temperature is None else temperature, 0, 100)
    least = checks.number("min_p", default.min_p if min_p is None else min_p, 0, 1)
    greedy = heat < GREEDY_BELOW
    return Sampling(
        0.0 if greedy else heat,
        max(checks.integer("top_k", default.top_k if top_k is None else top_k, -1), 0),
        checks.number("top_p", default.top_p if top_p is None else top_p, 1e-6, 1),
        0.0 if greedy else least,
    )


def ignores_eos(options: SamplingOptions) -> bool:
    value = options.get("ignore_eos")
    return value is not None and checks.flag("ignore_eos", value)
