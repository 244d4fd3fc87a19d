"""The branch of the model that draws: it predicts the clean image from a noisy one and a prefix."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from omnihal.models.rotary import rotary_frequencies
from omnihal.models.sensenova.guidance import guide
from omnihal.models.sensenova.heads import MlpHead, PixelHead
from omnihal.models.sensenova.vision import Dense, Vision, VisionConfig
from omnihal.models.transformer import Transformer, TransformerConfig
from omnihal.platforms.ops.paged_batch import KVCache, PagedBatch
from omnihal.platforms.ops.table import OpTable
from omnihal.runtime.diffusion_request import DenoisingStep
from omnihal.runtime.layers.pipeline import StepShape
from omnihal.runtime.loading.weights import Weights

_WAVES = 256
_LEAST_TIME_LEFT = 0.02  # The official calls use this, and never the config's t_eps.


@dataclass(frozen=True)
class DenoiserConfig:
    stack: TransformerConfig
    vision: VisionConfig
    pixel_head: bool
    embeds_noise: bool


@dataclass(frozen=True)
class StepSettings:
    time: float
    next_time: float
    noise_level: float
    """The noise's scale, over the largest that it can have."""
    weights: tuple[float, ...] = (1,)
    norm: str = "none"


class _NumberEmbedding:
    def __init__(self, weights: Weights, hidden: int) -> None:
        self.first, self.second = (
            Dense(weights / "mlp.0", hidden, _WAVES),
            Dense(weights / "mlp.2", hidden, hidden),
        )
        self._frequencies = rotary_frequencies(10_000.0, _WAVES)[None].to(weights.device)

    def __call__(self, number: float) -> Tensor:
        angles = self._frequencies * number
        waves = torch.cat([angles.cos(), angles.sin()], 1).to(self.first.weight.dtype)
        return self.second(F.silu(self.first(waves)))


class Denoiser:
    most_branches = 3
    example: tuple[tuple[int, ...], DenoisingStep]

    def __init__(self, config: DenoiserConfig, weights: Weights, ops: OpTable) -> None:
        hidden, own = config.stack.width, weights / "fm_modules"
        self._ops, self._side = ops, config.vision.side
        self.stack = Transformer(
            replace(config.stack, suffix="_mot_gen"), weights / "language_model.model", ops
        )
        self.vision = Vision(config.vision, own / "vision_model_mot_gen.embeddings", hidden)
        self.time = _NumberEmbedding(own / "timestep_embedder", hidden)
        self.noise = _NumberEmbedding(own / "noise_scale_embedder", hidden) if config.embeds_noise else None
        head = own / "fm_head"
        self.head = PixelHead(head, hidden) if config.pixel_head else MlpHead(head, hidden, self._side)
        self.shape = StepShape(hidden, vocabulary=0, axes=3)
        mlp = 3 * config.stack.mlp_width // weights.shards.size  # Its gate, its input and their product.
        self.row_bytes = (2 * hidden + mlp) * weights.dtype.itemsize + 2 * 3 * self._side**2 * 4
        self.example = (3, self._side, self._side), DenoisingStep((0,), StepSettings(0, 1, 1), preview=True)

    def embed(self, sample: Tensor, settings: StepSettings) -> Tensor:
        state = self.time(settings.time)
        if self.noise:
            state = state + self.noise(settings.noise_level)
        return self.vision(sample.permute(1, 2, 0)) + state

    def forward(self, x: Tensor, positions: Tensor, caches: Sequence[KVCache], batch: PagedBatch) -> Tensor:
        return self._ops.rms_norm(self.stack(x, self.stack.rotary(positions), caches, batch), self.stack.norm)

    def predict(self, hidden: Tensor, shape: Sequence[int]) -> Tensor:
        return self.head(hidden.view(shape[1] // self._side, shape[2] // self._side, -1)).permute(2, 0, 1)

    def advance(
        self, sample: Tensor, predictions: Tensor, settings: StepSettings, preview: bool
    ) -> tuple[Tensor, Tensor | None]:
        left = 1 - settings.time
        velocities = (predictions - sample) / max(left, _LEAST_TIME_LEFT)
        velocity = guide(velocities, settings.weights, settings.norm, self._side)
        following = sample + velocity * (settings.next_time - settings.time)
        return following, predictions[0] if preview else None
