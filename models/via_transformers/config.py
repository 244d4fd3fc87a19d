"""Decides from a config alone whether a transformers class can run, and with what limits."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from omnihal.models.text.decoder import token_bytes
from omnihal.models.text.processor import TextProcessor
from omnihal.models.via_transformers.decoder import ClassDecoder
from omnihal.models.via_transformers.experts import check_experts, experts_of
from omnihal.models.via_transformers.filling import fill
from omnihal.models.via_transformers.layout import in_class_layout
from omnihal.models.via_transformers.probe import Probe
from omnihal.models.via_transformers.skeleton import (
    Unsupported,
    build_skeleton,
    class_names,
    read_class_config,
    refusing,
)
from omnihal.models.via_transformers.survey import Survey, survey
from omnihal.platforms.ops.table import OpTable
from omnihal.runtime.layers.pipeline import Pipeline
from omnihal.runtime.loading.config import Config
from omnihal.runtime.loading.weights import WeightLoader
from omnihal.runtime.settings import Settings

log = logging.getLogger("omnihal")

_LONGEST_CONTEXT = 2**24
"""The survey evaluates a row of each mask."""


@dataclass(frozen=True)
class ClassConfig:
    name: str
    """Of the class in transformers."""
    values: Mapping[str, Any]
    survey: Survey
    max_context: int
    weight_count: int
    weights_per_step: int
    head_weights: int
    survives_float16: bool
    """Only a model that was saved in float16 is known to."""

    @staticmethod
    def read(config: Config) -> "ClassConfig":
        names = class_names(config.string("model_type"))
        config.only("architectures", *([name] for name in names))
        name = (config.values.get("architectures") or names)[0]
        with refusing(name, "does not take this config.json"):
            settings = read_class_config(name, config.values)
            text = Config(settings.get_text_config().to_dict(), config.file)
            context, whole_context = _contexts(text, settings.get_text_config())
            _refuse_what_a_short_prompt_hides(Config(settings.to_dict(), config.file), text)
            model = build_skeleton(name, config.values, torch.device("meta"))
        with refusing(name, "does work that cannot be batched and captured"):
            found = survey(model, context)
            for module in experts_of(model).values():
                check_experts(module)
        log.warning("%s runs through transformers' own class, over omnihal's attention", name)
        if context < whole_context:
            log.warning("its context ends at %d tokens, past which its RoPE changes", context)
        count = sum(weight.numel() for path, weight in model.named_parameters() if path in found.used)
        counts = count, count - _unread_weights(model, text), model.get_output_embeddings().weight.numel()
        return ClassConfig(name, config.values, found, context, *counts, settings.dtype == torch.float16)

    @property
    def vocabulary(self) -> int:
        return self.survey.vocabulary

    def check_split(self, settings: Settings) -> None:
        settings.refuse_ranks(f"{self.name} runs through transformers, on one rank; leave it at 1")

    def build(self, loader: WeightLoader, ops: OpTable, max_batch: int) -> Pipeline:
        loader.check_room(self.weight_count, unquantised=self.head_weights)
        model = build_skeleton(self.name, self.values, loader.device)
        with loader.open(view=partial(in_class_layout, model)) as weights:
            fill(model, self.survey.used, weights, ops)
        with refusing(self.name, "fails on a short prompt"):
            # Random weights may be on the meta device, and give nothing that could be wrong.
            probe = None if loader.random else Probe(model, self.vocabulary, self.max_context, loader.device)
            decoder = ClassDecoder(model, self.survey, self.max_context, ops, loader.dtype, loader.device)
            if probe:
                probe.check(decoder, ops)
        return Pipeline(decoder, token_bytes=partial(token_bytes, loader, self.vocabulary))


def _refuse_what_a_short_prompt_hides(whole: Config, text: Config) -> None:
    whole.only("is_encoder_decoder", False)
    for kind in text.values.get("layer_types") or ():
        if kind not in ("full_attention", "sliding_attention"):
            raise Unsupported(f"has {kind} layers (layer_types)")
    text.only("attn_temperature_tuning", False)  # It counts a row's tokens, and ignores their positions.


def _unread_weights(model: Any, text: Config) -> int:
    """Those of the experts that a token does not choose."""
    chosen = text.integer("num_experts_per_tok", 1, low=0)
    stacks = [stack for module in experts_of(model).values() for stack in module.parameters()]
    return sum(stack[chosen:].numel() for stack in stacks)


def _contexts(text: Config, settings: Any) -> tuple[int, int]:
    """The longest sequence whose RoPE is that of a short one, and the longest of all.

    LongRoPE turns all of a sequence's keys anew once it passes a length, and cached keys cannot follow.
    """
    if not (whole := getattr(settings, "max_position_embeddings", None)):
        raise Unsupported("has no max_position_embeddings, as models with ALiBi or recurrent layers do")
    if not 2 <= whole <= _LONGEST_CONTEXT:
        raise Unsupported(f"has max_position_embeddings = {whole}, which is not from 2 to {_LONGEST_CONTEXT}")
    rope = text.values.get("rope_parameters") or {}
    sections = [rope, *(section for section in rope.values() if isinstance(section, dict))]
    limits = [s["original_max_position_embeddings"] for s in sections if s.get("rope_type") == "longrope"]
    return min([whole, *limits]), whole


class ClassProcessor(TextProcessor):
    built_in_sizes = {}  # noqa: RUF012
    read_config = staticmethod(ClassConfig.read)  # type: ignore[assignment]
