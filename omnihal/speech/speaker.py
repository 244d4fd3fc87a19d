"""Runs speech calls: joins the parts of a text into one stream, bounds it and sets its pace."""

import logging
from collections.abc import Generator, Iterable, Iterator
from dataclasses import replace

import numpy as np

from omnihal.models.qwen3_tts import SpeechFrontEnd, SpeechOptions
from omnihal.models.qwen3_tts.script import Script
from omnihal.runtime.cancellation import Cancellation
from omnihal.runtime.client import Client
from omnihal.runtime.messages import FinishReason, Output
from omnihal.runtime.readings import Readings
from omnihal.speech.narration import Narration, Part
from omnihal.speech.order import Order
from omnihal.speech.references import References
from omnihal.speech.results import Speech, SpeechChunk
from omnihal.speech.voices import Voices
from omnihal.text.results import TextChunk

log = logging.getLogger("omnihal")

SpeechText = str | Iterable[str] | Iterable[TextChunk]


class Speaker:
    def __init__(self, front_end: SpeechFrontEnd, client: Client, voices: Voices) -> None:
        self._front_end, self._client, self._saved = front_end, client, voices
        self._references = References(front_end, voices)
        self._parallel = max(2, client.ready.limits.max_batch // 2)  # Half is left to other calls.
        self.task, self.takes_instructions = front_end.task, front_end.takes_instructions
        self.languages = front_end.layout.languages
        self.sample_rate = front_end.blueprint.codec.sample_rate

    @property
    def voices(self) -> tuple[str, ...]:
        if self.task == "base":
            return tuple(voice.name for voice in self._saved.list())
        return tuple(self._front_end.layout.voices) if self.task == "custom_voice" else ()

    def speak(self, text: SpeechText, options: SpeechOptions) -> Speech:
        chunks = list(self.stream(text, options, streamed=False))
        audio, codes = np.concatenate([c.audio for c in chunks]), np.concatenate([c.codes for c in chunks])
        last, read = chunks[-1], Readings.join([Readings(c.logprobs, c.hidden_states) for c in chunks])
        assert last.finish_reason is not None
        return Speech(audio, self.sample_rate, codes, last.finish_reason, last.prompt_tokens, **vars(read))

    def stream(
        self,
        text: SpeechText,
        options: SpeechOptions,
        streamed: bool,
        cancellation: Cancellation | None = None,
    ) -> Generator[SpeechChunk, None, None]:
        """Checks its arguments now, and starts at the first `next`. Unless `streamed`, a chunk is a part."""
        self._client.check_awake()
        context = self._client.ready.limits.max_context
        order = Order.check(self._front_end, self._references, text, options, context, streamed)
        return self._run(order, cancellation or Cancellation())

    def _run(self, order: Order, cancellation: Cancellation) -> Generator[SpeechChunk, None, None]:
        cancellation.check()
        script = order.voiced(self._client, cancellation)
        narration = Narration(script, self._client, self._parallel, Cancellation())
        cancellation.watch(narration.stop.cancel)
        text = order.text
        try:
            parts = narration.of_text(text) if isinstance(text, str) else narration.of_pieces(text)
            for chunk in _bounded(self._joined(parts, script), script.max_frames):
                if chunk.finish_reason:
                    narration.stop.cancel()  # The caller need not ask for another chunk.
                yield replace(chunk, audio=order.tempo.add(chunk.audio, bool(chunk.finish_reason)))
        finally:
            cancellation.unwatch(narration.stop.cancel)
            narration.stop.cancel()

    def _joined(self, parts: Iterator[Part], script: Script) -> Iterator[SpeechChunk]:
        reason: FinishReason = "stop"
        tokens = characters = 0
        part: Part | None = next(parts)
        while part:
            for output in part.outputs():
                end = part.end if output.finish_reason else None
                reason = "length" if output.finish_reason == "length" else reason
                last = reason if end and end.ends_text else None
                so_far = tokens + script.length(part.tokens)
                yield self._chunk(output, last, so_far, end.characters if end else characters)
                if last:
                    return
            # A live part's speech may end before its text. Its figures are final once the next part comes.
            spoken, part = part, next(parts, None)
            assert spoken.end is not None
            tokens, characters = tokens + script.length(spoken.tokens), spoken.end.characters
            if part and output.finish_reason == "length":
                log.warning("the part that ends at character %d was cut off", characters)
        yield _first_frames(self._chunk(output, reason, tokens, characters), 0)

    def _chunk(
        self, output: Output, reason: FinishReason | None, tokens: int, characters: int
    ) -> SpeechChunk:
        assert output.signal is not None
        return SpeechChunk(
            output.signal, self.sample_rate, output.ids, reason, tokens, characters, **vars(output.readings)
        )


def _first_frames(chunk: SpeechChunk, count: int) -> SpeechChunk:
    samples = count and len(chunk.audio) // len(chunk.codes) * count
    read = Readings(chunk.logprobs, chunk.hidden_states)[:count]
    return replace(chunk, audio=chunk.audio[:samples], codes=chunk.codes[:count], **vars(read))


def _bounded(chunks: Iterator[SpeechChunk], max_frames: int | None) -> Iterator[SpeechChunk]:
    frames = 0
    for chunk in chunks:
        if max_frames is not None and frames + len(chunk.codes) >= max_frames:
            yield replace(_first_frames(chunk, max_frames - frames), finish_reason="length")
            return
        frames += len(chunk.codes)
        yield chunk
