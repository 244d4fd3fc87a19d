"""What the engine needs from a model: a short pipeline of stages whose kinds it knows."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from omnihal.platforms.ops.attention import PagedSpec
from omnihal.platforms.ops.op import bucket
from omnihal.platforms.ops.paged_batch import KVCache, PagedBatch
from omnihal.platforms.ops.table import OpTable
from omnihal.runtime.grammars import Spellings
from omnihal.runtime.refinement import Pass
from omnihal.runtime.sampler import Sampler
from omnihal.runtime.step_inputs import Arrays
from omnihal.runtime.weights import WeightLoader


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

    @property
    def token_bytes(self) -> int:
        return 2 * self.layers * self.kv_heads * self.head_dim * self.dtype.itemsize

    def spec(self, sequences: int = 1, rows: int = 1, page_size: int = 16, causal: bool = True) -> PagedSpec:
        sizes = (bucket(sequences), bucket(rows), self.heads, self.kv_heads, self.head_dim, page_size)
        return PagedSpec(self.dtype, *sizes, self.window, causal, self.norms, self.slices)

    def allocate(self, pages: int, page_size: int) -> list[KVCache]:
        def half() -> Tensor:
            return torch.empty(
                pages, page_size, self.kv_heads, self.head_dim, dtype=self.dtype, device=self.device
            )

        return [KVCache(half(), half(), self.window) for _ in range(self.layers)]


@dataclass(frozen=True)
class StepShape:
    hidden: int
    vocabulary: int
    """Of an output's first id."""
    output_width: int = 1
    cue_width: int = 0
    samplers: int = 1
    axes: int = 1
    longest_block: int = 1
    """The most rows that a bidirectional block of a prompt can have."""
    vectors: int = 0
    """The most rows of a prompt that carry a vector."""


class Autoregressive(Protocol):
    """Its methods must be safe to capture: no reads to the host, and no shapes that depend on values."""

    attention: AttentionShape
    shape: StepShape

    def embed(self, inputs: Tensor) -> Tensor:
        """[tokens, hidden], from inputs [tokens, width]."""

    def forward(self, x: Tensor, positions: Tensor, caches: Sequence[KVCache], batch: PagedBatch) -> Tensor:
        """Hidden states [tokens, hidden], from embedded rows and their positions [tokens, axes].

        A warm-up may bring only the first layer's cache, and then only that layer runs.
        """

    def choose(self, hidden: Tensor, sampler: Sampler) -> Tensor:
        """Outputs, int64 [sequences, output_width], from each sequence's last hidden state."""

    def normalise(self, hidden: Tensor) -> Tensor:
        """Hidden states after the final norm, which `forward` stops short of."""

    def logits(self, hidden: Tensor) -> Tensor:
        """[tokens, vocabulary]: what `choose` would draw each row's first id from."""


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


class Iterative(Protocol):
    """It shares the generator's pages. A sample is float32. No method may wait for the device."""

    shape: StepShape
    most_branches: int
    row_bytes: int
    """The least memory that a step needs for each row of each branch."""
    example: tuple[tuple[int, ...], Pass]
    """The shape of a sample of one row, and a step of one branch, to warm up with."""

    def embed(self, sample: Tensor, settings: Any) -> Tensor:
        """[rows, hidden], for every branch alike."""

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


@dataclass(frozen=True)
class Pipeline:
    """Sleep pickles it around its tensors, so it holds no closure."""

    generator: Autoregressive
    decoder: StreamingDecoder | None = None
    encoder: Encoder | None = None
    spellings: Spellings | None = None
    """Lets grammars constrain a generator whose output is one token, drawn from all of its logits."""
    iterative: Iterative | None = None
    embed_block: Callable[[Tensor], Tensor] | None = None
    """[rows, hidden], from the media of one of a prompt's `blocks`."""


class Blueprint(Protocol):
    """A model's parsed configuration. It is pickled on its way to a child process."""

    @property
    def max_context(self) -> int: ...

    @property
    def weights_per_step(self) -> int:
        """How many weights one decode step reads, which sets the hardware's floor."""

    def check_split(self, tensor_parallel: int, cfg_parallel: int) -> None:
        """Raises `InvalidRequest`, with the reason, if the model cannot be spread over these ranks."""

    def build(self, loader: WeightLoader, ops: OpTable, max_batch: int) -> Pipeline: ...
