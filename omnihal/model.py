"""`load`, and the model that it returns."""

from __future__ import annotations

import logging
import os
from collections.abc import Generator
from contextlib import closing
from typing import TYPE_CHECKING, Any

from omnihal.models.families import FrontEnd, find_checkpoint, open_front_end
from omnihal.models.qwen3_tts import SpeechFrontEnd, SpeechOptions
from omnihal.models.text import Prompt, TextFrontEnd, TextOptions
from omnihal.platforms.ops.selection import dtype_name
from omnihal.platforms.registry import check_device
from omnihal.results import Speech, SpeechChunk, Text, TextChunk
from omnihal.runtime.client import Client
from omnihal.runtime.engine import Job
from omnihal.runtime.errors import InvalidRequest
from omnihal.runtime.messages import Request, Stats
from omnihal.runtime.settings import Settings

if TYPE_CHECKING:
    from typing_extensions import Unpack

log = logging.getLogger("omnihal")


def load(model: str | os.PathLike[str], **settings: Any) -> Model:
    """Loads a folder or a Hugging Face id. The settings are listed in docs/python.md."""
    return Model(*start(model, Settings.parse(**settings)))


def start(model: str | os.PathLike[str], settings: Settings) -> tuple[FrontEnd, Client]:
    if not isinstance(model, str | os.PathLike):
        raise InvalidRequest(f"the model must be a folder or a Hugging Face id, not {type(model).__name__}")
    check_device(settings.device, settings.simulate)
    checkpoint = find_checkpoint(model, settings.random_weights)
    front_end = open_front_end(checkpoint, settings.random_weights)
    if (settings.max_context or 0) > front_end.blueprint.max_context:
        raise InvalidRequest(
            f"max_context is {settings.max_context}, and the model's is {front_end.blueprint.max_context}"
        )
    if not settings.random_weights:
        checkpoint = checkpoint.with_weights()  # Last, so that no mistake waits for gigabytes.
    client = Client(Job(front_end.blueprint, checkpoint, settings))
    if client.ready.platform.simulated:
        log.warning(
            "%s is simulated on the CPU: nothing here runs on its hardware", client.ready.platform.name
        )
    return front_end, client


class Model:
    """Calls are thread-safe, and those made at the same time are batched.

    A stream checks its arguments at once and starts at the first `next`. Closing it cancels its request.
    """

    def __init__(self, front_end: FrontEnd, client: Client) -> None:
        self._front_end, self._client = front_end, client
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
        (whole,) = self._text_chunks(self._writer.request(prompt, options, self.max_context, streamed=False))
        assert whole.finish_reason is not None
        return Text(whole.text, whole.token_ids, whole.finish_reason)

    def stream_text(self, prompt: Prompt, **options: Unpack[TextOptions]) -> Generator[TextChunk, None, None]:
        return self._text_chunks(self._writer.request(prompt, options, self.max_context, streamed=True))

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
    def _writer(self) -> TextFrontEnd:
        if not isinstance(self._front_end, TextFrontEnd):
            raise InvalidRequest("this model speaks and does not write text; use speak")
        return self._front_end

    @property
    def _speaker(self) -> SpeechFrontEnd:
        if not isinstance(self._front_end, SpeechFrontEnd):
            raise InvalidRequest("this model writes text and does not speak; use generate")
        return self._front_end

    def _text_chunks(self, request: Request) -> Generator[TextChunk, None, None]:
        detokenizer = self._writer.detokenizer()
        with closing(self._client.stream(request)) as outputs:
            for output in outputs:
                ids, reason = output.ids[:, 0].tolist(), output.finish_reason
                yield TextChunk(
                    detokenizer.add(ids[:-1] if reason == "stop" else ids, bool(reason)), ids, reason
                )

    def _speech_chunks(self, request: Request) -> Generator[SpeechChunk, None, None]:
        with closing(self._client.stream(request)) as outputs:
            for output in outputs:
                assert output.signal is not None
                yield SpeechChunk(output.signal, self.sample_rate, output.ids, output.finish_reason)
