"""The talker: reads text and the frames so far, and chooses each frame's first code."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from omnihal.models.qwen3_tts.codec_reading import MOST_CODEBOOKS
from omnihal.models.qwen3_tts.predictor import CodePredictor
from omnihal.models.transformer import Transformer, TransformerConfig
from omnihal.platforms.ops.paged_batch import KVCache, PackedBatch, PagedBatch
from omnihal.platforms.ops.table import OpTable
from omnihal.runtime.layers.linear import ColumnLinear, RowLinear
from omnihal.runtime.layers.pipeline import StepShape
from omnihal.runtime.layers.sampler import Sampler
from omnihal.runtime.loading.config import Config
from omnihal.runtime.loading.weights import Weights


@dataclass(frozen=True)
class TalkerConfig:
    stack: TransformerConfig
    predictor: TransformerConfig
    codebooks: int
    codebook_size: int
    vocabulary: int
    """The first codebook, followed by ids for tags, languages, voices and the stop."""
    stop_id: int
    text_vocabulary: int
    text_width: int

    @staticmethod
    def read(config: Config) -> "TalkerConfig":
        predictor = config.section("code_predictor_config")
        vocabulary = config.integer("vocab_size")
        return TalkerConfig(
            replace(TransformerConfig.read(config), head_norms=("norm",)),
            replace(TransformerConfig.read(predictor, head_dim=128), head_norms=("norm",)),
            config.integer("num_code_groups", low=2, below=MOST_CODEBOOKS + 1),
            predictor.integer("vocab_size", below=vocabulary),
            vocabulary,
            config.integer("codec_eos_token_id", below=vocabulary),
            config.integer("text_vocab_size"),
            config.integer("text_hidden_size"),
        )

    @property
    def weights_per_frame(self) -> int:
        passes = self.codebooks - 1
        return self.stack.weight_count + passes * self.predictor.weight_count + self.head_weights

    @property
    def head_weights(self) -> int:
        """Of a frame's heads, and of the projection into the predictor."""
        width, narrow = self.stack.width, self.predictor.width
        each_pass = narrow * (self.codebook_size + (width != narrow) * width)
        return width * self.vocabulary + (self.codebooks - 1) * each_pass


class Talker:
    """An input row is a text id and then a frame's codes, whose embeddings add up. A code of -1 is absent."""

    def __init__(
        self, config: TalkerConfig, weights: Weights, ops: OpTable, max_batch: int, clones: bool = False
    ) -> None:
        width, text_width = config.stack.width, config.text_width
        self._ops = ops
        text_table = weights.take("model.text_embedding.weight", config.text_vocabulary, text_width)
        self.text_table = text_table[None]
        projection = weights.unquantised / "text_projection"
        self.text_in = ColumnLinear(projection, ops, text_width, {"linear_fc1": text_width}, bias=True)
        self.text_out = RowLinear(projection / "linear_fc2", ops, text_width, width, bias=True)
        self.code_tables = _code_tables(config, weights)
        self.stack = Transformer(config.stack, weights / "model", ops)
        self.head = ColumnLinear(weights.unquantised, ops, width, {"codec_head": config.vocabulary})
        self.predictor = CodePredictor(
            config.predictor,
            weights / "code_predictor",
            ops,
            self.code_tables,
            config.codebook_size,
            max_batch,
        )
        allowed = (torch.arange(config.vocabulary, device="cpu") < config.codebook_size).repeat(2, 1)
        allowed[1, config.stop_id] = True
        self._allowed = allowed.to(weights.device)  # Without the stop, and with it.
        self.attention = self.stack.attention
        self.shape = StepShape(
            width, config.vocabulary, config.codebooks, streamed_width=1, samplers=2, vectors=int(clones)
        )

    def embed(self, rows: Tensor) -> Tensor:
        text = F.silu(self.text_in(self._ops.embed(self.text_table, rows[:, :1])))
        return self.text_out(text, residual=self._ops.embed(self.code_tables, rows[:, 1:]))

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
        allowed = self._allowed.index_select(0, sampler.may_stop)
        hidden = self.normalise(hidden)
        return self.predictor(hidden, sampler.sample(self.head(hidden), allowed=allowed), sampler)

    def normalise(self, hidden: Tensor) -> Tensor:
        return self._ops.rms_norm(hidden, self.stack.norm)

    def logits(self, hidden: Tensor) -> Tensor:
        return self.head(self.normalise(hidden))


def _code_tables(config: TalkerConfig, weights: Weights) -> Tensor:
    """Every codebook's embeddings, padded to the first one's length so that one op sums a frame."""
    width, size = config.stack.width, config.codebook_size
    first = weights.take("model.codec_embedding.weight", config.vocabulary, width)
    tables = torch.zeros(config.codebooks, *first.shape, dtype=weights.dtype, device=weights.device)
    tables[0].copy_(first)
    for index in range(config.codebooks - 1):
        tables[index + 1, :size].copy_(
            weights.take(f"code_predictor.model.codec_embedding.{index}.weight", size, width)
        )
    return tables
