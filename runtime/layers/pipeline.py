"""What the engine needs from a model: a short pipeline of stages whose kinds it knows."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from omnihal.platforms.ops.attention import PagedSpec
from omnihal.platforms.ops.op import bucket
from omnihal.platforms.ops.packed_attention import PackedSpec
from omnihal.platforms.ops.paged_batch import KVCache, PackedBatch, PagedBatch
from omnihal.platforms.ops.table import OpTable
from omnihal.runtime.diffusion_request import DenoisingStep
from omnihal.runtime.execution.step_inputs import Arrays
from omnihal.runtime.layers.sampler import Sampler
from omnihal.runtime.loading.weights import WeightLoader
from omnihal.runtime.settings import Settings

TokenBytes = Callable[[], Sequence[bytes]]
"""Reads the bytes of each id of a model. They are empty for an id that is no text."""


@dataclass(frozen=True)
class AttentionShape:
    """A transformer's attention layers, as far as their cache and kernels care."""

    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    dtype: torch.dtype
    device: torch.device
    norms: int = 0
    window: int | None = None
    slices: tuple[int, ...] = ()
    full_layers: frozenset[int] = frozenset()
    """Those that see every token, although the others have a window."""
    fp8_cache: bool = False
    """The engine sets this for the generator, from `kv_dtype`."""

    @property
    def cache_dtype(self) -> torch.dtype:
        return torch.uint8 if self.fp8_cache else self.dtype

    @property
    def kv_bytes_per_token(self) -> int:
        return 2 * self.layers * self.kv_heads * self.head_dim * self.cache_dtype.itemsize

    def spec(self, sequences: int = 1, rows: int = 1, page_size: int = 16, causal: bool = True) -> PagedSpec:
        sizes = (bucket(sequences), bucket(rows), self.heads, self.kv_heads, self.head_dim, page_size)
        rotation = self.norms, self.slices
        return PagedSpec(self.dtype, *sizes, self.window, causal, *rotation, fp8_cache=self.fp8_cache)

    def packed_spec(self, tokens: int, page_size: int) -> PackedSpec:
        sizes = (bucket(tokens), self.heads, self.kv_heads, self.head_dim, page_size)
        return PackedSpec(self.dtype, *sizes, self.window, self.norms, self.slices, self.fp8_cache)

    def allocate(self, pages: int, page_size: int) -> list[KVCache]:
        def half() -> Tensor:
            return torch.empty(
                pages, page_size, self.kv_heads, self.head_dim, dtype=self.cache_dtype, device=self.device
            )

        windows = [None if layer in self.full_layers else self.window for layer in range(self.layers)]
        return [KVCache(half(), half(), window) for window in windows]


@dataclass(frozen=True)
class StepShape:
    hidden: int
    vocabulary: int
    """Of an output's first id."""
    output_width: int = 1
    streamed_width: int = 0
    samplers: int = 1
    axes: int = 1
    longest_block: int = 1
    """The most tokens that a bidirectional block of a prompt can have."""
    vectors: int = 0
    """The most tokens of a prompt that carry a vector."""
    warm_up_layers: int = 1
    """How many of the first layers it takes to meet every kind of layer, and so every kernel."""
    routed: bool = False
    """Some layers have experts, and tell `OpTable.note_routes` which ones each token takes."""


class Autoregressive(Protocol):
    """Its methods must be safe to capture: no reads to the host, and no shapes that depend on values."""

    attention: AttentionShape
    shape: StepShape

    def embed(self, inputs: Tensor) -> Tensor:
        """[tokens, hidden], from inputs [tokens, width]."""

    def forward(
        self,
        x: Tensor,
        positions: Tensor,
        caches: Sequence[KVCache],
        batch: PagedBatch | PackedBatch,
        rows: Tensor | None = None,
    ) -> Tensor:
        """Hidden states [tokens, hidden], from embedded tokens and their positions [tokens, axes].

        With `rows`, only those tokens' states. A warm-up may bring only the first layers' caches, and then
        only those layers run.
        """

    def choose(self, hidden: Tensor, sampler: Sampler) -> Tensor:
        """Outputs, int64 [sequences, output_width], from each sequence's last hidden state."""

    def normalise(self, hidden: Tensor) -> Tensor:
        """Hidden states after the final norm, which `forward` stops short of."""

    def logits(self, hidden: Tensor) -> Tensor:
        """[tokens, vocabulary]: what `choose` would sample each token's first id from."""


@dataclass(frozen=True)
class FrameShape:
    width: int
    samples: int
    sample_rate: int
    state_size: int
    """Values that a stream carries from chunk to chunk, beside its keys and values. All 0 at first."""


class StreamingDecoder(Protocol):
    attention: AttentionShape
    """It has a window, so a stream's cache is a ring."""
    shape: FrameShape

    def decode(
        self, frames: Tensor, positions: Tensor, caches: Sequence[KVCache], batch: PagedBatch, state: Tensor
    ) -> tuple[Tensor, Tensor]:
        """From frames [streams x count, width] and state [streams, size]: samples a frame, and new state."""


class Diffusion(Protocol):
    """It shares the generator's pages. A sample is float32. No method may wait for the device."""

    shape: StepShape
    most_branches: int
    row_bytes: int
    """The least memory that a step needs for each token of each branch."""
    example: tuple[tuple[int, ...], DenoisingStep]
    """The shape of a sample of one token, and a step of one branch, to warm up with."""

    def embed(self, sample: Tensor, settings: Any) -> Tensor:
        """[tokens, hidden], for every branch alike."""

    def forward(self, x: Tensor, positions: Tensor, caches: Sequence[KVCache], batch: PagedBatch) -> Tensor:
        """As the generator's."""

    def predict(self, hidden: Tensor, shape: Sequence[int]) -> Tensor:
        """From one branch's hidden states, a tensor of the sample's shape."""

    def advance(
        self, sample: Tensor, predictions: Tensor, settings: Any, preview: bool
    ) -> tuple[Tensor, Tensor | None]:
        """From predictions [branches, *shape]: the next sample and, if asked, a guess at the last."""


@dataclass(frozen=True)
class Encoder:
    encode: Callable[[Mapping[str, Tensor]], dict[str, Tensor]]
    """Takes float32 tensors of any size. It must not wait for the device."""
    example: Arrays
    """Inputs to warm up with."""


class SourceEncoder(Protocol):
    """An encoder-decoder model's encoder. Its cross-attention keys and values lie in the generator's pool.

    Each page table that the generator gets starts with the pages of the sequence's source, and no batch is
    packed. Its `choose` may read `Sampler.last_inputs`.
    """

    shape: tuple[int, ...]
    """Of a request's `source`."""
    tokens: int
    """How many keys a source gives."""

    def encode(self, sources: Tensor, caches: Sequence[KVCache], pages: Tensor) -> None:
        """Fills int64 `pages` [sources, pages] to their ends. It must be safe to capture."""


@dataclass(frozen=True)
class DraftGenerator:
    """A smaller text model, whole on every rank, that guesses the generator's outputs."""

    generator: Autoregressive
    relative_size: float
    """Of the weights that a rank reads in a step."""


@dataclass(frozen=True)
class Pipeline:
    """Sleep pickles it around its tensors, so it holds no closure."""

    generator: Autoregressive
    decoder: StreamingDecoder | None = None
    encoder: Encoder | None = None
    token_bytes: TokenBytes | None = None
    """Lets grammars constrain a generator whose output is one token, sampled from all of its logits."""
    diffusion: Diffusion | None = None
    embed_block: Callable[[Tensor], Tensor] | None = None
    """[tokens, hidden], from the media of one of a prompt's `blocks`."""
    source_encoder: SourceEncoder | None = None
    draft: DraftGenerator | None = None
    """The engine adds it, from the `draft` setting."""


class ModelConfig(Protocol):
    """A model's parsed configuration. It is pickled on its way to a child process."""

    @property
    def max_context(self) -> int: ...

    @property
    def weights_per_step(self) -> int:
        """How many weights one decode step reads, which sets the hardware's floor."""

    @property
    def head_weights(self) -> int:
        """Those of `weights_per_step` that are not in a layer, and so are not quantised as layers are."""

    @property
    def survives_float16(self) -> bool:
        """Whether its activations stay in float16's range. If not, it defaults to float32 in its place."""

    def check_split(self, settings: Settings) -> None:
        """Raises `InvalidRequest`, with the reason, if the model cannot be spread over these ranks."""

    def build(self, loader: WeightLoader, ops: OpTable, max_batch: int) -> Pipeline: ...
