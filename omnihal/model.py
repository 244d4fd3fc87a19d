"""`load`, and the model that it returns."""

from __future__ import annotations

import os
from collections.abc import Generator
from contextlib import closing
from typing import TYPE_CHECKING, Any

from omnihal.models.families import as_speaker, as_writer
from omnihal.models.qwen3_tts import SpeechFrontEnd, SpeechOptions
from omnihal.models.text import Prompt, TextOptions
from omnihal.plan import Plan
from omnihal.platforms.ops.selection import dtype_name
from omnihal.runtime.messages import Request, Stats
from omnihal.runtime.settings import Settings
from omnihal.speech.results import Speech, SpeechChunk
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
        client = plan.start()
        self._front_end, self._client = plan.front_end, client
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

    def stats(self) -> Stats:
        return self._client.inspect()

    def warm_up(self) -> None:
        """Compiles and captures now all that a request can need. Otherwise each happens at its first use."""
        self._client.inspect(warm_up=True)

    def generate(self, prompt: Prompt, **options: Unpack[TextOptions]) -> Text:
        """`prompt` is one user turn, a list of chat messages, or a list of token ids."""
        return self._writer.write(prompt, options)

    def stream_text(self, prompt: Prompt, **options: Unpack[TextOptions]) -> Generator[TextChunk, None, None]:
        return self._writer.stream(prompt, options, streamed=True)

    def speak(self, text: str, **options: Unpack[SpeechOptions]) -> Speech:
        (whole,) = self._speech_chunks(self._speaker.request(text, options, self.max_context, streamed=False))
        assert whole.finish_reason is not None
        return Speech(whole.audio, whole.sample_rate, whole.codes, whole.finish_reason)

    def stream_speech(
        self, text: str, **options: Unpack[SpeechOptions]
    ) -> Generator[SpeechChunk, None, None]:
        return self._speech_chunks(self._speaker.request(text, options, self.max_context, streamed=True))

    @property
    def voices(self) -> tuple[str, ...]:
        return tuple(self._speaker.layout.voices)

    @property
    def languages(self) -> tuple[str, ...]:
        return self._speaker.layout.languages

    @property
    def sample_rate(self) -> int:
        return self._speaker.blueprint.codec.sample_rate

    @property
    def _writer(self) -> Writer:
        return Writer(as_writer(self._front_end), self._client)

    @property
    def _speaker(self) -> SpeechFrontEnd:
        return as_speaker(self._front_end)

    def _speech_chunks(self, request: Request) -> Generator[SpeechChunk, None, None]:
        with closing(self._client.stream(request)) as outputs:
            for output in outputs:
                assert output.signal is not None
                yield SpeechChunk(output.signal, self.sample_rate, output.ids, output.finish_reason)
