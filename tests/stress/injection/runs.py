"""The runs, and models small enough to repeat each of them for every point."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Literal

import numpy as np
from PIL import Image

from omnihal import Model
from omnihal.models.families import BUILT_IN_SIZES

Call = Callable[[Model], list[Any]]
"""Makes a request, and gives the arrays that must come out the same each time."""

_SMALLER = {
    "num_hidden_layers": 1,
    "num_code_groups": 2,
    "num_quantizers": 2,
    "upsample_rates": [2],
    "enc_res2net_scale": 2,
}
_SAMPLED: Any = {"temperature": 0.9, "seed": 1}
_PROMPT = list(range(20))  # Two chunks, and a full page for the prefix cache.


@dataclass(frozen=True)
class Run:
    """It loads, may sleep and wake, and makes its calls."""

    name: str
    model: str
    under_test: Literal["load", "sleep", "calls"]
    """The part whose points are failed."""
    call: Call
    bystander: Call | None = None
    """It joins while `call` is in its first prefill."""
    sleep_level: int | None = None
    warm: bool = False
    settings: Mapping[str, Any] = field(default_factory=dict)
    rank: int | None = None
    """The one that fails, if there are two."""


def write_models(folder: Path) -> None:
    for run in RUNS.values():
        for name, config in BUILT_IN_SIZES[run.model].items():
            path = folder / run.name / name
            path.parent.mkdir(parents=True, exist_ok=True)
            config = config if "pipeline_parallel" in run.settings else _smaller(config)
            path.write_text(json.dumps(config | {"encoder_valid_num_quantizers": 2}))


def _smaller(config: Any) -> Any:
    if not isinstance(config, dict):
        return config
    return {key: _SMALLER.get(key, _smaller(value)) for key, value in config.items()}


def _write(model: Model) -> list[Any]:
    return [model.generate([*_PROMPT, 7], max_tokens=3, repetition_penalty=1.5, **_SAMPLED).token_ids]


def _write_constrained(model: Model) -> list[Any]:
    text = model.generate(_PROMPT, max_tokens=3, regex="[a-z]{9}", logprobs=2, **_SAMPLED)
    return [text.token_ids, [each.logprob for each in text.logprobs or ()]]


def _write_drafted(model: Model) -> list[Any]:
    """The draft model guesses, and a check samples each position in turn."""
    text = model.generate(_PROMPT, max_tokens=5, logprobs=1, **_SAMPLED)
    return [text.token_ids, [each.logprob for each in text.logprobs or ()]]


def _write_evicted(model: Model) -> list[Any]:
    """The pool has two pages, so each prompt sends the other's full one to the host."""
    prompts = (_PROMPT, _PROMPT[::-1], _PROMPT)
    return [_first_token(model, prompt) for prompt in prompts]


def _write_transferred(model: Model) -> list[Any]:
    return [_first_token(model, _PROMPT, kv=model.prefill(_PROMPT))]


def _first_token(model: Model, prompt: list[int], **options: Any) -> list[float]:
    """Its logprob shows a wrong page, which a token may not."""
    text = model.generate(prompt, max_tokens=1, temperature=0, logprobs=0, **options)
    return [each.logprob for each in text.logprobs or ()]


def _speak(model: Model, text: str, **options: Any) -> list[Any]:
    chunks = list(model.stream_speech(text, max_frames=2, ignore_eos=True, **_SAMPLED, **options))
    return [np.concatenate([c.codes for c in chunks]), np.concatenate([c.audio for c in chunks])]


def _clone(model: Model) -> list[Any]:
    clip = (0.3 * np.sin(np.arange(7680, dtype=np.float32) / 10), 24_000)
    return _speak(model, "Hi.", ref_audio=clip, ref_text="Oh.")


def _draw(model: Model, **options: Any) -> list[Any]:
    return [model.image("A fox.", size=(32, 32), steps=2, seed=1, **options).pixels]


_edit = partial(_draw, images=[Image.new("RGB", (32, 32), "teal")])
_ROOMY = {"max_context": 2048}
_ONE = {"max_batch": 1}
_DRAFTING = {"draft": "tiny-text", "draft_tokens": 2, "max_batch": 1}
_TIERED = {"max_batch": 1, "kv_tokens": 32, "host_kv_tokens": 64, "graphs": False}
_UNCACHED = {"max_batch": 1, "prefix_cache": False, "graphs": False}
_SHARDED = {"tensor_parallel": 2}
_STAGED = {"pipeline_parallel": 2}

RUNS = {
    run.name: run
    for run in (
        Run("load-text", "tiny-text", "load", _write),
        Run("load-speech", "tiny-cloning", "load", _clone),
        Run("load-image", "tiny-image", "load", _draw, settings=_ROOMY),
        Run("text", "tiny-text", "calls", _write_constrained, _write),
        Run("load-drafts", "tiny-text", "load", _write_drafted, settings=_DRAFTING),
        Run("drafts", "tiny-text", "calls", _write_drafted, settings=_DRAFTING),
        Run("load-host-tier", "tiny-text", "load", _write_evicted, settings=_TIERED),
        Run("host-tier", "tiny-text", "calls", _write_evicted, settings=_TIERED),
        Run("transfer", "tiny-text", "calls", _write_transferred, settings=_UNCACHED),
        Run("speech", "tiny-speech", "calls", partial(_speak, text="Hi."), partial(_speak, text="Oh.")),
        Run("cloning", "tiny-cloning", "calls", _clone, settings=_ONE),
        Run("picture", "tiny-image", "calls", _edit, _write, settings=_ROOMY),
        Run("sleep-1", "tiny-text", "sleep", _write, sleep_level=1, warm=True, settings=_ONE),
        Run("sleep-2", "tiny-text", "sleep", _write, sleep_level=2),
        Run("ranks-load", "tiny-text", "load", _write, settings=_SHARDED, rank=1),
        Run("ranks-text", "tiny-text", "calls", _write, settings=_ONE | _SHARDED, rank=1),
        Run("ranks-drafts", "tiny-text", "calls", _write_drafted, settings=_DRAFTING | _SHARDED, rank=1),
        Run("ranks-host-tier", "tiny-text", "calls", _write_evicted, settings=_TIERED | _SHARDED, rank=1),
        Run(
            "ranks-transfer", "tiny-text", "calls", _write_transferred, settings=_UNCACHED | _SHARDED, rank=1
        ),
        Run("ranks-picture", "tiny-image", "calls", _draw, settings=_ROOMY | _SHARDED, rank=0),
        Run("ranks-sleep", "tiny-text", "sleep", _write, None, 1, True, _ONE | _SHARDED, rank=1),
        Run("stages-first", "tiny-text", "calls", _write, settings=_ONE | _STAGED, rank=0),
        Run("stages-last", "tiny-text", "calls", _write_constrained, settings=_ONE | _STAGED, rank=1),
        Run("experts", "tiny-moe", "calls", _write, settings=_ONE | {"expert_parallel": 2}, rank=1),
    )
}
LONG = (
    "drafts",
    "ranks-drafts",
    "speech",
    "cloning",
    "picture",
    "ranks-text",
    "ranks-host-tier",
    "ranks-transfer",
    "ranks-picture",
    "ranks-sleep",
    "stages-first",
    "stages-last",
    "experts",
)
"""Trying every point of one of these takes over 10 minutes of CPU time."""
