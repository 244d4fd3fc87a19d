"""`load`, and the model that it returns."""

from __future__ import annotations

import os
from collections.abc import Generator
from typing import TYPE_CHECKING, Any

from omnihal.image.painter import Painter
from omnihal.image.results import Picture, PictureChunk
from omnihal.models.families import ONLY_WRITES, as_painter, as_writer
from omnihal.models.qwen3_tts import SpeechFrontEnd, SpeechOptions
from omnihal.models.sensenova import ImageOptions
from omnihal.models.text import Prompt, TextFrontEnd, TextOptions
from omnihal.plan import Plan
from omnihal.platforms.ops.selection import dtype_name
from omnihal.runtime.errors import InvalidRequest
from omnihal.runtime.messages import Stats
from omnihal.runtime.settings import Settings
from omnihal.speech.results import Speech, SpeechChunk
from omnihal.speech.speaker import Speaker, SpeechText
from omnihal.speech.voices import Voices
from omnihal.text.results import Text, TextChunk
from omnihal.text.writer import Writer

if TYPE_CHECKING:
    from typing_extensions import Unpack


def load(model: str | os.PathLike[str], **settings: Any) -> Model:
    """Loads a folder or a Hugging Face id. The settings are listed in docs/python.md."""
    return Model(Plan.make(model, Settings.parse(**settings)).download())


class Model:
    """Calls are thread-safe, and those made at the same time are batched.

    A stream checks its arguments at once and starts at the first `next`. Closing it cancels its request.
    """

    def __init__(self, plan: Plan) -> None:
        """Use `omnihal.load`."""
        front_end, voices = plan.front_end, Voices(plan.settings.voices_dir)
        client = self._client = plan.start()
        self._front_end = front_end
        self._speaking = Speaker(front_end, client, voices) if isinstance(front_end, SpeechFrontEnd) else None
        self.device = client.ready.platform.name
        self.simulated = client.ready.platform.simulated
        self.dtype = dtype_name(client.ready.dtype)
        self.max_context = client.ready.limits.max_context

    def __enter__(self) -> Model:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Fails the calls that are still running, and frees the device's memory."""
        self._client.close()
        if isinstance(self._front_end, TextFrontEnd):
            self._front_end.close()

    def stats(self) -> Stats:
        return self._client.inspect()

    def warm_up(self) -> None:
        """Compiles and captures now all that a request can need. Otherwise each happens at its first use."""
        self._client.inspect(warm_up=True)

    def sleep(self, level: int = 1) -> None:
        """Frees the device once running calls end. Level 1 moves the weights to the host; 2 drops them."""
        self._client.sleep(level)

    def wake(self) -> None:
        """Returns once the model serves again."""
        self._client.wake()

    @property
    def asleep(self) -> bool:
        """While it is, requests raise `Asleep`."""
        return self._client.asleep

    def generate(self, prompt: Prompt, **options: Unpack[TextOptions]) -> Text:
        """`prompt` is one user turn, a list of chat messages, or a list of token ids."""
        return self._writer.write(prompt, options)

    def stream_text(self, prompt: Prompt, **options: Unpack[TextOptions]) -> Generator[TextChunk, None, None]:
        return self._writer.stream(prompt, options, streamed=True)

    def speak(self, text: SpeechText, **options: Unpack[SpeechOptions]) -> Speech:
        """`text` is a string of any length, or an iterable of pieces that may still be being written."""
        return self._speaker.speak(text, options)

    def stream_speech(
        self, text: SpeechText, **options: Unpack[SpeechOptions]
    ) -> Generator[SpeechChunk, None, None]:
        return self._speaker.stream(text, options, streamed=True)

    def image(self, prompt: str, **options: Unpack[ImageOptions]) -> Picture:
        """Draws `prompt` or, given `images`, edits them as it says."""
        return self._painter.paint(prompt, options)

    def stream_image(
        self, prompt: str, **options: Unpack[ImageOptions]
    ) -> Generator[PictureChunk, None, None]:
        return self._painter.stream(prompt, options)

    @property
    def voices(self) -> tuple[str, ...]:
        """The checkpoint's own or, for one that clones, the saved ones."""
        return self._speaker.voices

    @property
    def languages(self) -> tuple[str, ...]:
        return self._speaker.languages

    @property
    def sample_rate(self) -> int:
        return self._speaker.sample_rate

    @property
    def _writer(self) -> Writer:
        return Writer(as_writer(self._front_end), self._client)

    @property
    def _painter(self) -> Painter:
        return Painter(as_painter(self._front_end), self._client)

    @property
    def _speaker(self) -> Speaker:
        if self._speaking is None:
            raise InvalidRequest(ONLY_WRITES)
        return self._speaking
