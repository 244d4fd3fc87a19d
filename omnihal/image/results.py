"""What an image model's calls return."""

import os
import reprlib
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from omnihal.image.encoding import encode_image
from omnihal.image.file import image_writer


@dataclass(frozen=True, eq=False)
class Picture:
    image: Image.Image
    pixels: NDArray[np.float32]
    """[3, height, width]: the model's own output, from about -1 to 1."""
    thought: str | None
    """None unless `think` was set."""
    seed: int
    prompt_tokens: int

    def save(self, path: str | os.PathLike[str]) -> None:
        """The suffix picks the format."""
        with image_writer(path) as write:
            write(self.image)

    def __repr__(self) -> str:
        thought = "" if self.thought is None else f", thought={reprlib.repr(self.thought)}"
        return f"Picture({self.image.width}x{self.image.height}, seed={self.seed}{thought})"

    def _repr_png_(self) -> bytes:
        """What a notebook shows."""
        return encode_image(self.image, "png")


@dataclass(frozen=True, eq=False)
class PictureChunk:
    stage: Literal["think", "prefill", "denoise"]
    step: int
    """How many of `steps` are done."""
    steps: int
    thought: str
    """New text. The chunks' pieces join into the picture's thought."""
    preview: Image.Image | None
    picture: Picture | None
    """Set on the last chunk."""
