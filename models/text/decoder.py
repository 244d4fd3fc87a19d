"""A text decoder's configuration, weights and arithmetic."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

from torch import Tensor

from omnihal.models.tokenizer import MOST_TOKENS, load_tokenizer
from omnihal.models.transformer import Transformer, TransformerConfig
from omnihal.platforms.ops.paged_batch import KVCache, PagedBatch
from omnihal.platforms.ops.table import OpTable
from omnihal.runtime.config import Config
from omnihal.runtime.errors import InvalidRequest
from omnihal.runtime.linear import TokenTable
from omnihal.runtime.pipeline import Pipeline, StepShape
from omnihal.runtime.sampler import Sampler
from omnihal.runtime.weights import WeightLoader, Weights

MODEL_TYPES = ("llama", "qwen2", "qwen3")


@dataclass(frozen=True)
class TextBlueprint:
    stack: TransformerConfig
    vocabulary: int
    tied: bool
    max_context: int

    @staticmethod
    def read(config: Config) -> "TextBlueprint":
        kind = config.string("model_type")
        config.only("architectures", [f"{kind.capitalize()}ForCausalLM"])
        config.only("dual_chunk_attention_config")
        if kind == "llama":
            stack = replace(TransformerConfig.read(config), mlp_bias=config.flag("mlp_bias"))
        elif kind == "qwen2":
            stack = replace(TransformerConfig.read(config), qkv_bias=True, out_bias=False)
        else:
            stack = replace(TransformerConfig.read(config, head_dim=128), head_norms=("norm",))
        context = config.integer("max_position_embeddings", 2048 if kind == "llama" else 32_768, low=2)
        vocabulary = config.integer("vocab_size", below=MOST_TOKENS + 1)
        return TextBlueprint(stack, vocabulary, config.flag("tie_word_embeddings"), context)

    @property
    def weights_per_step(self) -> int:
        return self.stack.weight_count + self.vocabulary * self.stack.width

    def check_split(self, tensor_parallel: int, cfg_parallel: int) -> None:
        if cfg_parallel != 1:
            raise InvalidRequest(
                f"cfg_parallel is {cfg_parallel}, and a text model has no guidance branches to spread; "
                "leave it at 1, or use tensor_parallel"
            )
        self.stack.check_split(tensor_parallel)

    def build(self, loader: WeightLoader, ops: OpTable, max_batch: int) -> Pipeline:
        loader.check_room(self.weights_per_step)
        with loader.open() as weights:
            return Pipeline(TextDecoder(self, weights, ops), spellings=partial(self.spellings, loader))

    def spellings(self, loader: WeightLoader) -> list[bytes]:
        tokenizer = load_tokenizer(loader.checkpoint, loader.random)
        return [
            b"" if tokenizer is None or id in tokenizer.special_ids else tokenizer.token_bytes(id)
            for id in range(self.vocabulary)
        ]


class TextDecoder:
    def __init__(self, config: TextBlueprint, weights: Weights, ops: OpTable) -> None:
        size = (config.vocabulary, config.stack.width)
        self._ops = ops
        tied = config.tied and weights.tie("lm_head.weight", to="model.embed_tokens.weight")
        self.embedding = TokenTable(weights / "model.embed_tokens", ops, *size)
        self.stack = Transformer(config.stack, weights / "model", ops)
        self.head = self.embedding if tied else TokenTable(weights / "lm_head", ops, *size)
        self.attention = self.stack.attention
        self.shape = StepShape(config.stack.width, config.vocabulary)

    def embed(self, inputs: Tensor) -> Tensor:
        return self.embedding.embed(inputs)

    def forward(self, x: Tensor, positions: Tensor, caches: Sequence[KVCache], batch: PagedBatch) -> Tensor:
        return self.stack(x, self.stack.rotary(positions), caches, batch)

    def choose(self, hidden: Tensor, sampler: Sampler) -> Tensor:
        return sampler.draw(self.logits(hidden))[:, None]

    def normalise(self, hidden: Tensor) -> Tensor:
        return self._ops.rms_norm(hidden, self.stack.norm)

    def logits(self, hidden: Tensor) -> Tensor:
        return self.head.logits(hidden, self.stack.norm)
