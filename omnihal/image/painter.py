"""Runs image requests, and turns the engine's progress into pictures."""

from collections import deque
from collections.abc import Generator
from contextlib import closing

from omnihal.image.encoding import to_image
from omnihal.image.results import Picture, PictureChunk
from omnihal.models.sensenova import ImageFrontEnd, ImageOptions
from omnihal.runtime.cancellation import Cancellation
from omnihal.runtime.client import Client
from omnihal.runtime.refinement import Refinement


class Painter:
    def __init__(self, front_end: ImageFrontEnd, client: Client) -> None:
        self._front_end, self._client = front_end, client

    def paint(self, prompt: str, options: ImageOptions) -> Picture:
        (last,) = deque(self.stream(prompt, options), maxlen=1)
        assert last.picture is not None
        return last.picture

    def stream(self, prompt: str, options: ImageOptions) -> Generator[PictureChunk, None, None]:
        """Checks its arguments at once, and starts at the first `next`."""
        return self.run(self.check(prompt, options), None)

    def check(self, prompt: str, options: ImageOptions, area: int | None = None) -> Refinement:
        self._client.check_awake()
        return self._front_end.drawing(prompt, options, self._client.ready.limits, area)

    def run(
        self, refinement: Refinement, cancellation: Cancellation | None
    ) -> Generator[PictureChunk, None, None]:
        detokenizer, pieces, steps = self._front_end.thought_text(), [], len(refinement.steps)
        with closing(self._client.refine(refinement, cancellation)) as reports:
            for progress in reports:
                pieces.append(detokenizer.add(progress.ids, last=progress.stage != "think"))
                if progress.done:
                    break
                preview = None if progress.sample is None else to_image(progress.sample)
                yield PictureChunk(progress.stage, progress.step, steps, pieces[-1], preview, None)
        # The request has ended before the caller, who may be slow, gets the last chunk.
        pixels, thought = progress.sample, "".join(pieces) if refinement.thought else None
        assert pixels is not None
        picture = Picture(to_image(pixels), pixels, thought, refinement.seed, len(refinement.prefixes[0]))
        yield PictureChunk("denoise", steps, steps, pieces[-1], None, picture)
