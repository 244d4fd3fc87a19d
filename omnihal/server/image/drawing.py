"""Checks a request's pictures, counts their tokens, and encodes them."""

import base64
import math
from dataclasses import dataclass, replace
from typing import Any

from PIL import Image

from omnihal.image.encoding import encode_image
from omnihal.image.painter import Painter
from omnihal.image.results import PictureChunk
from omnihal.runtime.diffusion_request import DiffusionRequest
from omnihal.runtime.worker.caller import LoopCaller
from omnihal.server.image.fields import Controls, ImageFields
from omnihal.server.job import Job
from omnihal.server.options import ServerOptions
from omnihal.server.photos import Sources, blaming_photos, load_photos
from omnihal.server.schema import without_nulls


@dataclass
class Tokens:
    """What a reply's `usage` counts."""

    prompt: int
    photos: int
    """How many of the prompt's tokens stand for photos."""
    picture: int
    thought: int = 0

    @staticmethod
    def of(request: DiffusionRequest) -> "Tokens":
        prompt = request.prefixes[0]
        photos = sum(int(prompt.last_visible[first]) + 1 - first for first in prompt.blocks)
        return Tokens(len(prompt), photos, request.tokens)


class Drawing:
    """One picture, which starts at the first read of `chunks`."""

    def __init__(self, painter: Painter, request: DiffusionRequest, fields: ImageFields) -> None:
        self.chunks, self.tokens, self._fields = (
            painter.run(request, LoopCaller()),
            Tokens.of(request),
            fields,
        )

    def note(self, chunk: PictureChunk, job: Job) -> None:
        """Call it for each chunk."""
        self.tokens.thought += chunk.stage == "think"
        if chunk.picture or chunk.preview or chunk.thought:
            job.output()

    def encoded(self, image: Image.Image) -> str:
        """In base64. It is slow."""
        data = encode_image(image, self._fields.output_format, self._fields.output_compression)
        return base64.b64encode(data).decode()

    def url(self, image: Image.Image) -> str:
        return f"data:image/{self._fields.output_format};base64,{self.encoded(image)}"


async def check_drawings(
    job: Job, painter: Painter, server: ServerOptions, fields: ImageFields, prompt: str, sources: Sources
) -> list[Drawing]:
    """A request's pictures differ only in their seeds, which count up."""
    photos = await load_photos(sources, server, job.share)
    defaults, area = dict(server.image_defaults), None
    if photos and "size" in defaults:  # It would squeeze a photo, so only its area is taken.
        area = math.prod(defaults.pop("size"))
    given = {name: getattr(fields, name) for name in (*Controls.model_fields, "seed")}
    given |= {"size": fields.dimensions, "images": list(photos.values()) or None}
    options: Any = defaults | without_nulls(given)
    with blaming_photos(sources):
        first = await painter.check(prompt, options, LoopCaller(), area)
    seeds = [seed if seed < 2**64 else seed - 2**64 for seed in range(first.seed, first.seed + fields.n)]
    return [Drawing(painter, replace(first, seed=seed), fields) for seed in seeds]
