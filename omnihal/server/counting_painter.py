"""A painter that also gives the counts that a reply's `usage` has."""

from collections.abc import Generator
from dataclasses import dataclass

from omnihal.image.painter import Painter
from omnihal.image.results import PictureChunk
from omnihal.models.sensenova import ImageOptions
from omnihal.runtime.cancellation import Cancellation


@dataclass
class Tokens:
    prompt: int
    photos: int
    """Of the prompt's."""
    picture: int
    thought: int = 0


class CountingPainter(Painter):
    def counted(
        self, prompt: str, options: ImageOptions, cancellation: Cancellation
    ) -> tuple[Generator[PictureChunk, None, None], Tokens]:
        """As `stream`. The thought is for the reader to count, a token to each of its chunks."""
        refinement = self._front_end.drawing(prompt, options, self._client.ready.limits)
        rows = refinement.prefixes[0]
        photos = sum(int(rows.last_visible[first]) + 1 - first for first in rows.blocks)
        return self._chunks(refinement, cancellation), Tokens(len(rows), photos, refinement.rows)
