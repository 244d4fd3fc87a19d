"""A text decoder's configuration, weights and arithmetic."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from omnihal.models.text.architectures import ARCHITECTURES
from omnihal.models.tokenizer import load_tokenizer
from omnihal.models.transformer import Transformer, TransformerConfig
from omnihal.platforms.ops.paged_batch import KVCache, PackedBatch, PagedBatch
from omnihal.platforms.ops.table import OpTable
from omnihal.runtime.distributed.ranks import PipelineStage
from omnihal.runtime.layers.linear import TokenTable
from omnihal.runtime.layers.pipeline import Pipeline, StepShape
from omnihal.runtime.layers.sampler import Sampler
from omnihal.runtime.loading.config import Config
from omnihal.runtime.loading.weights import WeightLoader, Weights
from omnihal.runtime.settings import Settings

MODEL_TYPES = tuple(ARCHITECTURES)


@dataclass(frozen=True)
class TextConfig:
    stack: TransformerConfig
    vocabulary: int
    tied: bool
    max_context: int

    @staticmethod
    def read(config: Config) -> "TextConfig":
        architecture = ARCHITECTURES[config.string("model_type")]
        config.only("architectures", [architecture.name])
        config.only("is_causal", True)
        config.only("is_encoder_decoder", False)
        config.only("per_layer_config", {})
        for key in ("dual_chunk_attention_config", "attention_chunk_size", "kv_sharing_modes"):
            config.only(key)
        stack = architecture.read(config)
        context = stack.rotary.extend(config.integer("max_position_embeddings", architecture.context, low=2))
        if (stack.window or 0) >= context:  # It hides nothing, and some kernels take no window.
            stack = replace(stack, window=None, full_layers=frozenset())
        vocabulary = config.integer("vocab_size")
        return TextConfig(stack, vocabulary, config.flag("tie_word_embeddings"), context)

    @property
    def weights_per_step(self) -> int:
        return self.stack.weights_per_token + self.head_weights

    @property
    def head_weights(self) -> int:
        return self.vocabulary * self.stack.width

    @property
    def weight_count(self) -> int:
        """Of those that memory must hold. A head that may be tied counts once."""
        return self.stack.weight_count + (2 - self.tied) * self.head_weights

    @property
    def survives_float16(self) -> bool:
        return True

    def check_split(self, settings: Settings) -> None:
        reason = "a text model has no guidance branches to spread; leave it at 1, or use tensor_parallel"
        settings.refuse_ranks(reason, "cfg_parallel")
        self.stack.check_split(settings)

    def build(self, loader: WeightLoader, ops: OpTable, max_batch: int) -> Pipeline:
        stage, layers = loader.stage, loader.stage.layers(self.stack.layers)
        own = replace(self, stack=self.stack.only(layers))
        table = self.head_weights * (stage.index == 0 or stage.is_last)
        loader.check_room(own.weight_count if stage.count == 1 else own.stack.weight_count + table, table)
        with loader.open() as weights:
            (weights / "model.layers").leave_to_other_ranks(*set(range(self.stack.layers)) - set(layers))
            decoder = (
                TextDecoder(self, weights, ops)
                if stage.count == 1
                else DecoderStage(own, weights, ops, stage)
            )
        return Pipeline(decoder, token_bytes=partial(token_bytes, loader, self.vocabulary))


def token_bytes(loader: WeightLoader, vocabulary: int) -> list[bytes]:
    tokenizer = load_tokenizer(loader.checkpoint, loader.random)
    return [
        b"" if tokenizer is None or id in tokenizer.special_ids else tokenizer.token_bytes(id)
        for id in range(vocabulary)
    ]


class TextDecoder:
    def __init__(self, config: TextConfig, weights: Weights, ops: OpTable) -> None:
        self._ops = ops
        self._load_tables(config, weights)
        self.stack = Transformer(config.stack, weights / "model", ops)
        self.attention = self.stack.attention
        self.shape = StepShape(
            config.stack.width,
            config.vocabulary,
            warm_up_layers=self.stack.warm_up_layers,
            routed=any(layer.experts for layer in self.stack.layers),
        )

    def _load_tables(self, config: TextConfig, weights: Weights) -> None:
        self._take_tables(config, weights, embeds=True, heads=True)

    def _take_tables(self, config: TextConfig, weights: Weights, embeds: bool, heads: bool) -> None:
        size = (config.vocabulary, config.stack.width)
        tied = config.tied and weights.tie("lm_head.weight", to="model.embed_tokens.weight")
        one_table = tied and not weights.for_head.quantize
        if embeds or one_table:
            self.embedding = self.head = TokenTable(weights / "model.embed_tokens", self._ops, *size)
        if heads and not one_table:
            self.head = TokenTable(weights.for_head / "lm_head", self._ops, *size, embeds=False)

    def embed(self, inputs: Tensor) -> Tensor:
        return self.embedding.embed(inputs)

    def forward(
        self,
        x: Tensor,
        positions: Tensor,
        caches: Sequence[KVCache],
        batch: PagedBatch | PackedBatch,
        rows: Tensor | None = None,
    ) -> Tensor:
        return self.stack(x, self.stack.rotary(positions), caches, batch, rows)

    def choose(self, hidden: Tensor, sampler: Sampler) -> Tensor:
        return sampler.sample(self.logits(hidden))[:, None]

    def normalise(self, hidden: Tensor) -> Tensor:
        return self._ops.rms_norm(hidden, self.stack.norm)

    def logits(self, hidden: Tensor) -> Tensor:
        return self.head.logits(hidden, self.stack.norm)


class DecoderStage(TextDecoder):
    """A run of the layers. Only the first stage has the embedding, and only the last the head.

    The others run the same steps as the last, on zeros in place of logits, and nothing reads what those give.
    """

    def __init__(self, config: TextConfig, weights: Weights, ops: OpTable, stage: PipelineStage) -> None:
        self._stage = stage
        super().__init__(config, weights, ops)

    def _load_tables(self, config: TextConfig, weights: Weights) -> None:
        embeds, heads = self._stage.index == 0, self._stage.is_last
        weights.leave_to_other_ranks(*["model.embed_tokens"] * (not embeds), *["lm_head"] * (not heads))
        if embeds or heads:
            self._take_tables(config, weights, embeds, heads)

    def embed(self, inputs: Tensor) -> Tensor:
        if self._stage.index == 0:
            return super().embed(inputs)
        return torch.empty(len(inputs), self.shape.hidden, dtype=self.attention.dtype, device=inputs.device)

    def forward(
        self,
        x: Tensor,
        positions: Tensor,
        caches: Sequence[KVCache],
        batch: PagedBatch | PackedBatch,
        rows: Tensor | None = None,
    ) -> Tensor:
        stage = self._stage
        x = super().forward(
            stage.before.broadcast(x), positions, caches, batch, rows if stage.is_last else None
        )
        stage.after.broadcast(x)
        return x if rows is None or stage.is_last else x[: len(rows)]

    def choose(self, hidden: Tensor, sampler: Sampler) -> Tensor:
        if self._stage.is_last:
            return super().choose(hidden, sampler)
        sampler.logits = self.logits(hidden)
        return torch.zeros(len(hidden), 1, dtype=torch.int64, device=hidden.device)

    def logits(self, hidden: Tensor) -> Tensor:
        if self._stage.is_last:
            return super().logits(hidden)
        return hidden.new_zeros(1, 1).expand(len(hidden), self.shape.vocabulary)
