"""`load`, and the model that it returns."""

from __future__ import annotations

import os
from collections.abc import Generator, Iterable
from functools import partial
from typing import TYPE_CHECKING, Any

from omnihal.audio.recording import AnyAudio
from omnihal.image.painter import Painter
from omnihal.image.results import Picture, PictureChunk
from omnihal.models.protocols import Draws, Speaks, Transcribes, Writes, cannot
from omnihal.models.protocols.image import ImageOptions
from omnihal.models.protocols.speech import SpeechOptions
from omnihal.models.protocols.text import Prompt, TextOptions
from omnihal.models.protocols.transcription import TranscriptionOptions
from omnihal.plan import Plan
from omnihal.platforms.ops.selection import dtype_name
from omnihal.runtime.messages import Stats
from omnihal.runtime.settings import Settings
from omnihal.runtime.worker.caller import LoopCaller, ThreadCaller, complete
from omnihal.runtime.worker.client import Client
from omnihal.runtime.worker.shared_device import wake_client
from omnihal.speech.results import Speech, SpeechChunk
from omnihal.speech.speaker import AnySpeechText, Speaker, SpeechText
from omnihal.speech.voices import Voices
from omnihal.stream import AsyncStream, Stream
from omnihal.text.many import write_many
from omnihal.text.results import Text, TextChunk
from omnihal.text.writer import Writer
from omnihal.transcription.results import Transcript, TranscriptChunk
from omnihal.transcription.transcriber import Transcriber
from omnihal.transfers import Transfers

if TYPE_CHECKING:
    from typing_extensions import Unpack


def load(model: str | os.PathLike[str], **settings: Any) -> Model:
    """Loads a folder or a Hugging Face id. The settings are listed in docs/using/settings.md."""
    return Model(Plan.make(model, Settings.parse(**settings)).lead().download())


class Model:
    """Calls are thread-safe, and those made at the same time are batched.

    A stream checks its arguments at once and starts at the first `next`. Closing it, from any thread, cancels
    its request.
    """

    def __init__(self, plan: Plan, voices: Voices | None = None, client: Client | None = None) -> None:
        """Use `omnihal.load`. `voices` stands in for the folder that the settings name.

        `client` is of a worker that has loaded the plan already, beside other models.
        """
        processor = plan.processor
        voices = Voices(plan.settings.voices_dir) if voices is None else voices
        client = self._client = client or plan.start()
        self._processor = processor
        self._transfers = transfers = Transfers(plan, client)
        self._writing = Writer(processor, client, transfers) if isinstance(processor, Writes) else None
        self._painting = Painter(processor, client, transfers) if isinstance(processor, Draws) else None
        self._speaking = Speaker(processor, client, voices) if isinstance(processor, Speaks) else None
        self._transcribing = Transcriber(processor, client) if isinstance(processor, Transcribes) else None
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

    def sleep(self, level: int = 1) -> None:
        """Frees the device once running calls end. Level 1 moves the weights to the host; 2 drops them."""
        self._client.sleep(level)

    def wake(self) -> None:
        """Returns once the model serves again."""
        wake_client(self._client)

    @property
    def asleep(self) -> bool:
        """While it is, requests raise `Asleep`."""
        return self._client.asleep

    def generate(self, prompt: Prompt, **options: Unpack[TextOptions]) -> Text:
        """`prompt` is one user turn, a list of chat messages, or a list of token ids."""
        return complete(self._writer.write(prompt, options, ThreadCaller()))

    def generate_many(self, prompts: Iterable[Prompt], **options: Unpack[TextOptions]) -> list[Text]:
        """A result for each prompt, in order. All are checked before any runs. A terminal shows progress."""
        return write_many(self._writer, prompts, options, in_flight=2 * self._client.ready.limits.max_batch)

    def stream_text(self, prompt: Prompt, **options: Unpack[TextOptions]) -> Generator[TextChunk, None, None]:
        return Stream(complete(self._writer.stream(prompt, options, ThreadCaller())))

    def prefill(self, prompt: Prompt, **options: Unpack[TextOptions]) -> bytes:
        """Only reads the prompt. Another load of the model takes the result as the same call's `kv`."""
        return complete(self._writer.prefill(prompt, options, ThreadCaller()))

    def tokenize(self, prompt: Prompt, **options: Unpack[TextOptions]) -> list[int]:
        """The ids that `generate` would give the model, even if they are too many for its context."""
        return self._writer.tokenize(prompt, options)

    def detokenize(self, ids: Iterable[int]) -> str:
        """With the names of special tokens."""
        return self._writer.detokenize(ids)

    def speak(self, text: SpeechText, **options: Unpack[SpeechOptions]) -> Speech:
        """`text` is a string of any length, or an iterable of pieces that may still be being written."""
        return complete(self._speaker.speak(text, options, ThreadCaller()))

    def stream_speech(
        self, text: SpeechText, **options: Unpack[SpeechOptions]
    ) -> Generator[SpeechChunk, None, None]:
        return Stream(complete(self._speaker.stream(text, options, ThreadCaller())))

    def image(self, prompt: str, **options: Unpack[ImageOptions]) -> Picture:
        """Draws `prompt` or, given `images`, edits them as it says."""
        return complete(self._painter.paint(prompt, options, ThreadCaller()))

    def stream_image(
        self, prompt: str, **options: Unpack[ImageOptions]
    ) -> Generator[PictureChunk, None, None]:
        return Stream(complete(self._painter.stream(prompt, options, ThreadCaller())))

    def think(self, prompt: str, **options: Unpack[ImageOptions]) -> bytes:
        """Only thinks. Another load of the model draws the picture, given `think` and this as `kv`."""
        return complete(self._painter.think(prompt, options, ThreadCaller()))

    def transcribe(self, audio: AnyAudio, **options: Unpack[TranscriptionOptions]) -> Transcript:
        """`audio`, of any length, is a path, a file or its bytes, or `(samples, sample_rate)`."""
        return complete(self._transcriber.transcribe(audio, options, ThreadCaller()))

    def stream_transcript(
        self, audio: AnyAudio, **options: Unpack[TranscriptionOptions]
    ) -> Generator[TranscriptChunk, None, None]:
        return Stream(complete(self._transcriber.stream(audio, options, ThreadCaller())))

    @property
    def aio(self) -> AsyncModel:
        """The same calls, for asyncio."""
        return AsyncModel(self)

    @property
    def voices(self) -> tuple[str, ...]:
        """The checkpoint's own or, for one that clones, the saved ones."""
        return self._speaker.voices

    @property
    def languages(self) -> tuple[str, ...]:
        return (self._transcribing or self._speaker).languages

    @property
    def sample_rate(self) -> int:
        return (self._transcribing or self._speaker).sample_rate

    @property
    def _writer(self) -> Writer:
        if self._writing is None:
            raise cannot(self._processor, "write text")
        return self._writing

    @property
    def _painter(self) -> Painter:
        if self._painting is None:
            raise cannot(self._processor, "draw")
        return self._painting

    @property
    def _speaker(self) -> Speaker:
        if self._speaking is None:
            raise cannot(self._processor, "speak")
        return self._speaking

    @property
    def _transcriber(self) -> Transcriber:
        if self._transcribing is None:
            raise cannot(self._processor, "transcribe")
        return self._transcribing


class AsyncModel:
    """`model.aio`. Cancelling a task cancels its request, and no call holds up the event loop.

    A stream checks its arguments and starts at its first read. Live text may also be an async iterable.
    """

    def __init__(self, model: Model) -> None:
        self._model = model

    async def generate(self, prompt: Prompt, **options: Unpack[TextOptions]) -> Text:
        return await self._model._writer.write(prompt, options, LoopCaller())

    def stream_text(self, prompt: Prompt, **options: Unpack[TextOptions]) -> AsyncStream[TextChunk]:
        return AsyncStream(partial(self._model._writer.stream, prompt, options))

    async def prefill(self, prompt: Prompt, **options: Unpack[TextOptions]) -> bytes:
        return await self._model._writer.prefill(prompt, options, LoopCaller())

    async def speak(self, text: AnySpeechText, **options: Unpack[SpeechOptions]) -> Speech:
        return await self._model._speaker.speak(text, options, LoopCaller())

    def stream_speech(
        self, text: AnySpeechText, **options: Unpack[SpeechOptions]
    ) -> AsyncStream[SpeechChunk]:
        return AsyncStream(partial(self._model._speaker.stream, text, options))

    async def image(self, prompt: str, **options: Unpack[ImageOptions]) -> Picture:
        return await self._model._painter.paint(prompt, options, LoopCaller())

    def stream_image(self, prompt: str, **options: Unpack[ImageOptions]) -> AsyncStream[PictureChunk]:
        return AsyncStream(partial(self._model._painter.stream, prompt, options))

    async def think(self, prompt: str, **options: Unpack[ImageOptions]) -> bytes:
        return await self._model._painter.think(prompt, options, LoopCaller())

    async def transcribe(self, audio: AnyAudio, **options: Unpack[TranscriptionOptions]) -> Transcript:
        return await self._model._transcriber.transcribe(audio, options, LoopCaller())

    def stream_transcript(
        self, audio: AnyAudio, **options: Unpack[TranscriptionOptions]
    ) -> AsyncStream[TranscriptChunk]:
        return AsyncStream(partial(self._model._transcriber.stream, audio, options))
