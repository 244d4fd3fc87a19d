"""Runs speech calls: joins the parts of a text into one stream, and applies `max_frames` and `speed`."""

import logging
from collections.abc import AsyncIterable, Iterable
from dataclasses import replace
from typing import Any

import numpy as np

from omnihal.models.protocols import Speaks
from omnihal.models.protocols.speech import SpeechOptions
from omnihal.runtime.errors import InvalidRequest
from omnihal.runtime.extra_outputs import ExtraOutputs
from omnihal.runtime.messages import FinishReason
from omnihal.runtime.worker.caller import Caller
from omnihal.runtime.worker.client import Client
from omnihal.runtime.worker.pools import Pool
from omnihal.speech.cleaning import may_divide_words
from omnihal.speech.narration import Narration, Part
from omnihal.speech.order import LiveText, Order
from omnihal.speech.parts import LONGEST
from omnihal.speech.references import References
from omnihal.speech.results import Speech, SpeechChunk
from omnihal.speech.voices import Voices
from omnihal.stream import Call
from omnihal.text.results import TextChunk

log = logging.getLogger("omnihal")

MOST_STREAMED_PARTS = 16
"""That run at once. A listener needs no more, and may hang up."""

SpeechText = str | Iterable[str] | Iterable[TextChunk]
AnySpeechText = SpeechText | AsyncIterable[str] | AsyncIterable[TextChunk]


class Speaker:
    def __init__(self, processor: Speaks, client: Client, voices: Voices) -> None:
        self._processor, self._client, self._saved = processor, client, voices
        self._references = References(processor, voices)
        self._parallel = max(2, client.ready.limits.max_batch // 2)  # Half is left to other calls.
        self.task, self.takes_instructions = processor.task, processor.takes_instructions
        self.languages = processor.languages
        self.sample_rate = processor.sample_rate

    @property
    def voices(self) -> tuple[str, ...]:
        if self.task == "base":
            return tuple(voice.name for voice in self._saved.list())
        return self._processor.voices

    async def speak(self, text: AnySpeechText, options: SpeechOptions, caller: Caller) -> Speech:
        with await self.stream(text, options, caller, streamed=False) as speaking:
            chunks = [chunk async for chunk in speaking]
        return await caller.offload("outputs" if chunks[1:] else None, _joined, chunks)

    async def stream(
        self, text: AnySpeechText, options: SpeechOptions, caller: Caller, streamed: bool = True
    ) -> "Speaking":
        """Checks its arguments. Unless `streamed`, a chunk is a part."""
        self._client.check_awake()
        if caller.loop is None and isinstance(text, AsyncIterable):
            if not isinstance(text, Iterable):
                raise InvalidRequest("text is an async iterable; use model.aio.speak or .stream_speech")
            text = iter(text)
        options = await self._references.with_words(options, caller)
        length = sum(len(each) for each in (text, options.get("instructions")) if isinstance(each, str))
        speed = options.get("speed")
        keeps_speed = speed is None or (isinstance(speed, int | float) and speed == 1)
        is_brief = length <= LONGEST and not (isinstance(text, str) and may_divide_words(text))
        pool: Pool | None = None if is_brief and keeps_speed and self.task != "base" else "inputs"
        checking = (self._processor, self._references, text, options, self._client.ready.limits.max_context)
        order = await caller.offload(pool, Order.check, *checking, streamed)
        parallel = min(self._parallel, MOST_STREAMED_PARTS) if streamed else self._parallel
        return Speaking(self._client, caller, order, parallel, self.sample_rate)


class Speaking(Call[SpeechChunk]):
    def __init__(self, client: Client, caller: Caller, order: Order, parallel: int, sample_rate: int) -> None:
        super().__init__(caller)
        self._client, self._parallel, self._sample_rate = client, parallel, sample_rate
        self._text: str | LiveText = order.text
        self._script, self._cloning, self._tempo = order.script, order.cloning, order.tempo
        self._narration: Narration | None = None
        self._part: Part | None = None
        self._latest: SpeechChunk | None = None
        self._part_reason: FinishReason | None = None
        self._reason: FinishReason = "stop"
        self._frames = 0
        self._tokens, self._characters = 0, order.resume_from
        """Of the parts that have been left."""

    async def _next(self) -> SpeechChunk:
        chunk = await self._next_of_the_parts(self._narration or await self._start())
        if (bound := self._script.max_frames) is not None and self._frames + len(chunk.codes) >= bound:
            chunk = replace(_first_frames(chunk, bound - self._frames), finish_reason="length")
        self._frames += len(chunk.codes)
        last = chunk.finish_reason is not None
        if self._tempo.changes_speed:
            chunk = replace(
                chunk, audio=await self._caller.offload("outputs", self._tempo.add, chunk.audio, last)
            )
        self._ended = last
        return chunk

    async def _start(self) -> Narration:
        if self._cloning:
            self._script = self._script.with_clone(await self._cloning.clone(self._client, self._caller))
        text, self._text = self._text, ""  # Only its reader holds a live source, and lets go when it stops.
        self._narration = Narration(
            text, self._script, self._client, self._caller, self._parallel, self._characters
        )
        return self._narration

    async def _next_of_the_parts(self, narration: Narration) -> SpeechChunk:
        if self._part and self._latest and self._part_reason:
            left = await narration.leave(self._part)
            self._tokens += self._script.length(self._part.tokens)
            self._part, self._characters = None, left.characters
            if left.ends_text:  # Its speech ended before its text did, so only the counts are still to give.
                end_mark = replace(_first_frames(self._latest, 0), finish_reason=self._reason)
                return replace(end_mark, prompt_tokens=self._tokens, characters=self._characters)
            if self._part_reason == "length":
                log.warning("the part that ends at character %d was cut off", self._characters)
        part = self._part = self._part or await narration.next_part()
        output = await narration.next_output(part)
        assert output.signal is not None
        self._part_reason = output.finish_reason
        if self._part_reason == "length":
            self._reason = "length"
        end = part.end if self._part_reason else None
        self._latest = SpeechChunk(
            output.signal,
            self._sample_rate,
            output.ids,
            self._reason if end and end.ends_text else None,
            self._tokens + self._script.length(part.tokens),
            end.characters if end else self._characters,
            output.extras.logprobs,
            output.extras.hidden_states,
        )
        return self._latest


def _joined(chunks: list[SpeechChunk]) -> Speech:
    audio, codes = np.concatenate([c.audio for c in chunks]), np.concatenate([c.codes for c in chunks])
    last = chunks[-1]
    extras = ExtraOutputs.join([ExtraOutputs(c.logprobs, c.hidden_states) for c in chunks])
    assert last.finish_reason is not None
    return Speech(
        audio, last.sample_rate, codes, last.finish_reason, last.prompt_tokens, **_of_speech(extras)
    )


def _first_frames(chunk: SpeechChunk, count: int) -> SpeechChunk:
    samples = count and len(chunk.audio) // len(chunk.codes) * count
    extras = ExtraOutputs(chunk.logprobs, chunk.hidden_states)[:count]
    return replace(chunk, audio=chunk.audio[:samples], codes=chunk.codes[:count], **_of_speech(extras))


def _of_speech(extras: ExtraOutputs) -> dict[str, Any]:
    return {"logprobs": extras.logprobs, "hidden_states": extras.hidden_states}
