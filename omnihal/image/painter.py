"""Runs image requests, and turns the engine's progress into pictures."""

from __future__ import annotations

from collections import deque
from collections.abc import Generator
from contextlib import closing
from typing import TYPE_CHECKING

from omnihal.image.encoding import to_image
from omnihal.image.results import Picture, PictureChunk
from omnihal.runtime.cancellation import Cancellation
from omnihal.runtime.client import Client

if TYPE_CHECKING:
    from omnihal.models.sensenova import ImageFrontEnd, ImageOptions
    from omnihal.runtime.messages import Refinement


class Painter:
    def __init__(self, front_end: ImageFrontEnd, client: Client) -> None:
        self._front_end, self._client = front_end, client

    def paint(self, prompt: str, options: ImageOptions) -> Picture:
        (last,) = deque(self.stream(prompt, options), maxlen=1)
        assert last.picture is not None
        return last.picture

    def stream(
        self, prompt: str, options: ImageOptions, cancellation: Cancellation | None = None
    ) -> Generator[PictureChunk, None, None]:
        """Checks its arguments at once, and starts at the first `next`."""
        refinement = self._front_end.drawing(prompt, options, self._client.ready.limits)
        return self._chunks(refinement, bool(options.get("think")), cancellation)

    def _chunks(
        self, refinement: Refinement, thinks: bool, cancellation: Cancellation | None
    ) -> Generator[PictureChunk, None, None]:
        detokenizer, pieces, steps = self._front_end.thought_text(), [], len(refinement.steps)
        with closing(self._client.refine(refinement, cancellation)) as reports:
            for progress in reports:
                thinking, sample = progress.stage == "think", progress.sample
                pieces.append(detokenizer.add(progress.ids if thinking else [], not thinking))
                if progress.done:
                    break
                step = progress.step if progress.stage == "denoise" else 0
                preview = None if sample is None else to_image(sample)
                yield PictureChunk(progress.stage, step, steps, pieces[-1], preview, None)
        assert sample is not None
        thought = "".join(pieces) if thinks else None
        picture = Picture(to_image(sample), sample, thought, refinement.seed, len(refinement.prefixes[0]))
        yield PictureChunk("denoise", steps, steps, pieces[-1], None, picture)
