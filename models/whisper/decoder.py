"""Whisper's decoder. Its own keys and those of the recording lie in the same pool of pages."""

from collections.abc import Sequence

import torch
from torch import Tensor

from omnihal.models.rotary import no_rotation
from omnihal.models.whisper.layers import Attention, LayerNorm, Mlp, StackConfig
from omnihal.models.whisper.rules import ROW_WIDTH, Rules
from omnihal.models.whisper.vocabulary import Vocabulary
from omnihal.platforms.ops.paged_batch import KVCache, PackedBatch, PagedBatch, Rope
from omnihal.platforms.ops.table import OpTable
from omnihal.runtime.layers.linear import ColumnLinear, RowLinear, TokenTable
from omnihal.runtime.layers.pipeline import AttentionShape, StepShape
from omnihal.runtime.layers.sampler import Sampler
from omnihal.runtime.loading.weights import Weights


class Layer:
    def __init__(self, config: StackConfig, weights: Weights, ops: OpTable) -> None:
        self._ops, self._heads = ops, config.heads
        width, own = config.width, weights / "self_attn"
        self.norm = LayerNorm(weights / "self_attn_layer_norm", width)
        self.qkv = ColumnLinear(own, ops, width, dict.fromkeys(("q_proj", "k_proj", "v_proj"), width))
        query, value = (own.take(f"{part}_proj.bias", width) for part in "qv")
        no_key_bias = torch.zeros(width, dtype=own.dtype, device=own.device)
        self.qkv.bias = torch.cat([query, no_key_bias, value])
        self.out = RowLinear(own / "out_proj", ops, width, width, bias=True)
        self.cross = Attention(weights, ops, "encoder_attn", width)
        self.mlp = Mlp(config, weights, ops)

    def __call__(self, x: Tensor, rope: Rope, cache: KVCache, text: PagedBatch, source: PagedBatch) -> Tensor:
        x = self.out(self._ops.self_attention(self.qkv(self.norm(x)), None, rope, cache, text), x)
        cross = self.cross
        q = cross.query(cross.norm(x)).view(len(x), self._heads, -1)
        return self.mlp(cross.out(self._ops.paged_attention(q, cache, source), x))


class Decoder:
    def __init__(
        self,
        config: StackConfig,
        vocabulary: Vocabulary,
        weights: Weights,
        ops: OpTable,
        embedding: TokenTable,
        head: TokenTable,
    ) -> None:
        self._ops, self.embedding, self.head = ops, embedding, head
        self._source_tokens = vocabulary.size - vocabulary.first_time - 1
        self.positions = weights.take("embed_positions.weight", config.positions, config.width)[None]
        self.layers = [Layer(config, weights / "layers" / index, ops) for index in range(config.layers)]
        self.norm = LayerNorm(weights / "layer_norm", config.width)
        self.rules = Rules(vocabulary, weights.device)
        sizes = (config.layers, config.heads, config.heads, config.head_dim)
        self.attention = AttentionShape(*sizes, weights.dtype, weights.device)
        self.shape = StepShape(config.width, vocabulary.size, ROW_WIDTH)

    def embed(self, inputs: Tensor) -> Tensor:
        return self.embedding.embed(inputs[:, :1])

    def forward(
        self,
        x: Tensor,
        positions: Tensor,
        caches: Sequence[KVCache],
        batch: PagedBatch | PackedBatch,
        rows: Tensor | None = None,
    ) -> Tensor:
        assert isinstance(batch, PagedBatch)
        x = x + self._ops.embed(self.positions, positions)
        rope = no_rotation(len(x), self.attention.head_dim, x.device)
        batches = self._split(batch, caches[0].keys.shape[1])
        for layer, cache in zip(self.layers, caches, strict=False):
            x = layer(x, rope, cache, *batches)
        return x if rows is None else x.index_select(0, rows)

    def choose(self, hidden: Tensor, sampler: Sampler) -> Tensor:
        return self.rules.choose(self.logits(hidden), sampler)

    def normalise(self, hidden: Tensor) -> Tensor:
        return self.norm(hidden)

    def logits(self, hidden: Tensor) -> Tensor:
        return self.head.logits(self.norm(hidden), None)

    def _split(self, batch: PagedBatch, page_size: int) -> tuple[PagedBatch, PagedBatch]:
        """The batch over the text's pages, and over the source's, all of which every row sees."""
        keys, sequences, tokens = self._source_tokens, len(batch.table), len(batch.write_at)
        pages = -(-keys // page_size)
        seen = torch.full((tokens,), keys, dtype=torch.int32, device=batch.table.device)
        visible = seen if tokens > sequences else None  # A single row is causal, which more kernels take.
        table = batch.table[:, :pages].contiguous()
        source = PagedBatch(table, seen[:sequences], batch.write_at, [keys] * sequences, visible)
        return batch._replace(table=batch.table[:, pages:].contiguous()), source
