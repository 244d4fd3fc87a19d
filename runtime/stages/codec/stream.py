"""The host's record of one request in the codec stage."""

import hashlib
from dataclasses import replace

from omnihal.runtime.extra_outputs import NO_EXTRAS, ExtraOutputs
from omnihal.runtime.messages import FinishReason, Output, Request
from omnihal.runtime.stages.codec.steps import CHUNK_FRAMES
from omnihal.runtime.tokens import Ints


class Stream:
    def __init__(self, id: int, request: Request) -> None:
        self.id, self.streamed = id, request.streamed
        self.frames: list[Ints] = [] if request.primer is None else list(request.primer)
        """The primer's, and then the outputs."""
        self.primer = len(self.frames)
        self.primer_key: tuple[bytes, bytes] | None = None
        """Equal for the requests that may share the state after their primer."""
        if request.primer is not None and self.primer:
            self.primer_key = request.cache_salt, hashlib.blake2b(request.primer.tobytes()).digest()
        self.position = 0
        """Frames that the slot's state has taken in."""
        self.voiced = 0
        """Outputs whose signal has been launched."""
        self.slot = 0
        """0 while it has none."""
        self.in_flight = 0
        self.finish_reason: FinishReason | None = None
        self._extras: list[ExtraOutputs] = []  # One for each output whose signal has yet to be sent.
        self._prompt_extras = NO_EXTRAS

    def add(self, output: Output) -> Ints:
        """Takes an output of the stage before, and gives its frames. A stop is not a frame."""
        frames = output.ids[:-1] if output.finish_reason == "stop" else output.ids
        if len(self.frames) == self.primer:
            self._prompt_extras = output.prompt_extras
        self.frames.extend(frames)
        if output.extras is not NO_EXTRAS:
            self._extras += [output.extras[index : index + 1] for index in range(len(frames))]
        self.finish_reason = output.finish_reason
        return frames

    def with_extras(self, output: Output) -> Output:
        """Hands over those of the output's frames, which are the oldest."""
        if not self._extras and self._prompt_extras is NO_EXTRAS:
            return output
        own, self._extras = self._extras[: len(output.ids)], self._extras[len(output.ids) :]
        of_prompt, self._prompt_extras = self._prompt_extras, NO_EXTRAS
        return replace(output, extras=ExtraOutputs.join(own), prompt_extras=of_prompt)

    @property
    def pending(self) -> int:
        """Outputs that have yet to be voiced."""
        return len(self.frames) - self.primer - self.voiced

    @property
    def is_awaited(self) -> bool:
        """Only this stage stands between the caller and a first output: a first chunk, or a whole clip."""
        return self.voiced == 0 if self.streamed else self.finish_reason is not None

    @property
    def is_ready(self) -> bool:
        return self.pending >= (1 if self.finish_reason else self._usual_chunk)

    @property
    def can_wait(self) -> bool:
        """It is in full flow, and has less than two chunks waiting."""
        return not self.finish_reason and self.pending < 2 * CHUNK_FRAMES[-1] <= 2 * self._usual_chunk

    def silent_frames(self, position: int) -> int:
        """How many frames after `position` only build the state, since they come before the next signal."""
        return self.primer + self.voiced - position

    def next_chunk(self, position: int) -> int:
        """The size of the chunk that follows `position`, for a stream that is ready."""
        if silent := self.silent_frames(position):
            return max(size for size in CHUNK_FRAMES if size <= silent)
        return min(size for size in CHUNK_FRAMES if size >= min(self._usual_chunk, self.pending))

    @property
    def _usual_chunk(self) -> int:
        """A listener gets one frame at once, and then chunks that grow as its buffer does."""
        return min(self.voiced + 1, CHUNK_FRAMES[-1]) if self.streamed else CHUNK_FRAMES[-1]
