"""Draws one of a request's pictures, and encodes it. All of it blocks, so it runs as a job's work."""

import base64
import math
from collections.abc import Generator, Iterator
from contextlib import closing
from dataclasses import dataclass
from typing import Any

from PIL import Image

from omnihal.image.encoding import encode_image
from omnihal.image.results import PictureChunk
from omnihal.models.families import as_painter
from omnihal.models.photos import read_photo
from omnihal.models.sensenova.inputs import fit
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
        self._size_step = as_painter(service.plan.front_end).size_step
        self._fields, self._prompt, self._photos = fields, prompt, Photos(sources, service.options)

    def chunks(self, index: int, run: Run) -> Iterator[PictureChunk]:
        """Checks the request at once. The seeds of its pictures count up from the given one."""
        fields = self._fields
        given = {name: getattr(fields, name) for name in Controls.model_fields}
        given |= {
            "size": fields.dimensions,
            "seed": None if fields.seed is None else (fields.seed + index) % 2**64,
        }
        options: Any = {**self._defaults, **without_nulls(given)}
        with self._photos.opened(run.cancellation) as files:
            if files:
                options["images"] = list(files.values())
                if "size" in options and fields.dimensions is None:
                    # The server's default would squeeze a photo into its shape, so only its area is taken.
                    (name, first), area = next(iter(files.items())), math.prod(options["size"])
                    options["size"] = fit(read_photo(first, name).size, self._size_step, area, area)
            refinement = self._painter.check(self._prompt, options)
        self.tokens[index] = Tokens.of(refinement)
        return _watched(self._painter.run(refinement, run.cancellation), run, self.tokens[index])

    def encoded(self, image: Image.Image) -> str:
        """In base64."""
        data = encode_image(image, self._fields.output_format, self._fields.output_compression)
        return base64.b64encode(data).decode()

    def url(self, image: Image.Image) -> str:
        return f"data:image/{self._fields.output_format};base64,{self.encoded(image)}"


def _watched(chunks: Generator[PictureChunk, None, None], run: Run, tokens: Tokens) -> Iterator[PictureChunk]:
    with closing(chunks):
        for chunk in chunks:
            tokens.thought += chunk.stage == "think"
            if chunk.picture or chunk.preview or chunk.thought:
                run.output()
            yield chunk
