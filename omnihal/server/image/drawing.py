"""Draws one of a request's pictures, and encodes it. All of it blocks, so it runs as a job's work."""

import base64
import math
from collections.abc import Generator, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any

from PIL import Image

from omnihal.image.encoding import encode_image
from omnihal.image.results import PictureChunk
from omnihal.runtime.refinement import Refinement
from omnihal.server.image.fields import Controls, ImageFields
from omnihal.server.job import Run
from omnihal.server.photos import Photos, Sources
from omnihal.server.schema import without_nulls
from omnihal.server.service import Service


@dataclass
class Tokens:
    """What a reply's `usage` counts."""

    prompt: int
    photos: int
    """Of the prompt's."""
    picture: int
    thought: int = 0

    @staticmethod
    def of(refinement: Refinement) -> "Tokens":
        rows = refinement.prefixes[0]
        photos = sum(int(rows.last_visible[first]) + 1 - first for first in rows.blocks)
        return Tokens(len(rows), photos, refinement.rows)


class Drawing:
    def __init__(self, service: Service, fields: ImageFields, prompt: str, sources: Sources) -> None:
        self.tokens: dict[int, Tokens] = {}
        """By picture."""
        self._painter, self._defaults = service.painter, service.options.image_defaults
        self._fields, self._prompt, self._photos = fields, prompt, Photos(sources, service.options)
        self._first: Refinement | None = None

    def chunks(self, index: int, run: Run) -> Iterator[PictureChunk]:
        """Checks the request at once. Its pictures differ only in their seeds, which count up."""
        self._first = self._first or self._checked(run)
        seed = self._first.seed + index
        refinement = replace(self._first, seed=seed if seed < 2**64 else seed - 2**64)
        self.tokens[index] = Tokens.of(refinement)
        return _watched(self._painter.run(refinement, run.cancellation), run, self.tokens[index])

    def encoded(self, image: Image.Image) -> str:
        """In base64."""
        data = encode_image(image, self._fields.output_format, self._fields.output_compression)
        return base64.b64encode(data).decode()

    def url(self, image: Image.Image) -> str:
        return f"data:image/{self._fields.output_format};base64,{self.encoded(image)}"

    def _checked(self, run: Run) -> Refinement:
        given = {name: getattr(self._fields, name) for name in (*Controls.model_fields, "seed")}
        defaults, area = dict(self._defaults), None
        with self._photos.opened(run) as files:
            if files and "size" in defaults:  # It would squeeze a photo, so only its area is taken.
                area = math.prod(defaults.pop("size"))
            given |= {"size": self._fields.dimensions, "images": list(files.values())}
            options: Any = defaults | without_nulls(given)
            return self._painter.check(self._prompt, options, area)


def _watched(chunks: Generator[PictureChunk, None, None], run: Run, tokens: Tokens) -> Iterator[PictureChunk]:
    with closing(chunks):
        for chunk in chunks:
            tokens.thought += chunk.stage == "think"
            if chunk.picture or chunk.preview or chunk.thought:
                run.output()
            yield chunk
