"""A family that draws and edits pictures."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Protocol, TypedDict, runtime_checkable

from omnihal.models.detokenizer import Detokenizer
from omnihal.models.photos import Photo
from omnihal.models.protocols.processor import Processor
from omnihal.models.transformer import TransformerConfig
from omnihal.runtime.diffusion_request import DiffusionRequest
from omnihal.runtime.limits import Limits


class ImageOptions(TypedDict, total=False):
    images: Photo | Sequence[Photo] | None
    size: tuple[int, int] | None
    steps: int | None
    cfg_scale: float | None
    img_cfg_scale: float | None
    cfg_norm: str | None
    cfg_interval: tuple[float, float] | None
    timestep_shift: float | None
    think: bool | None
    seed: int | None
    resize_inputs: bool | None
    previews: int | None
    kv: bytes | None


@runtime_checkable
class Draws(Processor, Protocol):
    denoiser_stack: TransformerConfig
    """The layers that a denoising step runs, from which a benchmark works out the hardware's floor."""

    @abstractmethod
    def drawing(
        self, prompt: str, options: ImageOptions, limits: Limits | None, area: int | None = None
    ) -> DiffusionRequest:
        """Without `limits`, it checks all that needs no engine. `area` is for a picture that has no size."""

    @abstractmethod
    def thought_text(self) -> Detokenizer:
        """For the tokens that the model writes before it draws."""
