"""Decodes a recording's windows, judges each result, and cuts it into segments."""

import zlib
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from omnihal.models.protocols.transcription import Heard, Segment, Window
from omnihal.models.tokenizer import Tokenizer
from omnihal.models.whisper.languages import LANGUAGES
from omnihal.models.whisper.rules import CERTAIN, CHANCE, DETECT, NO_SPEECH, TOKEN, prompt_rows
from omnihal.models.whisper.spectrogram import FRAMES_PER_TOKEN, HOP, SAMPLE_RATE
from omnihal.models.whisper.vocabulary import Vocabulary
from omnihal.runtime.messages import Output, Request, Sampling
from omnihal.runtime.tokens import Tokens

Run = Callable[[Request], Awaitable[Output]]

_TICK = FRAMES_PER_TOKEN * HOP
"""Samples from one timestamp to the next."""
_LEAD, _LONGEST_LEAD = SAMPLE_RATE // 2, 2 * SAMPLE_RATE
"""Whisper dates its first words to the window's start, so a long silence before them is cut to `_LEAD`."""
# The thresholds of Whisper's paper.
_REPEATS_ABOVE, _NO_SPEECH_ABOVE, _UNSURE_BELOW = 2.4, 0.6, -1.0
_STOCK_PHRASE = 12
"""For a click or a buzz it writes so few characters, such as "Thank you."."""
_SURELY_NO_SPEECH_ABOVE = 0.8
"""It is sure of a stock phrase, and of a loop over music, so their probability says nothing."""


@dataclass(frozen=True)
class _Attempt:
    whole: Segment
    language: str
    cut_off: bool


@dataclass
class WhisperTranscription:
    """No window sees the text of the one before, so a mistake cannot repeat through a recording."""

    vocabulary: Vocabulary
    tokenizer: Tokenizer
    language: str | None
    translate: bool
    timestamps: bool
    prompt: Sequence[int]
    temperatures: Sequence[float]
    seed: int
    max_tokens: int | None
    guessed: bool = False
    """`language` comes of a doubtful window, as of music before a talk, so the next one detects it again."""

    def request(self, window: Window) -> Request:
        tags = self._tags()
        return Request(
            Tokens.causal(prompt_rows(self.prompt, tags, self.timestamps)),
            len(tags) + (self.max_tokens or self.vocabulary.size),
            (Sampling(self.temperatures[0]),),
            self.seed,
            stop_ids=frozenset({self.vocabulary.stop}),
            source=window.features,
        )

    async def hear(self, window: Window, start: int, is_last: bool, run: Run) -> Heard:
        self.timestamps |= not is_last  # They say where the next window starts.
        nothing = Heard([], window.samples if is_last else window.samples - _LEAD)
        if window.onset is None:
            return nothing
        if self.timestamps and window.onset > _LONGEST_LEAD:
            return Heard([], window.onset - _LEAD)
        attempt = await self._best_attempt(window, run)
        whole = attempt.whole
        if _is_no_speech(whole) or (_repeats(whole) and whole.no_speech_prob > _SURELY_NO_SPEECH_ABOVE):
            return nothing
        if attempt.cut_off and not (self.timestamps or self.max_tokens):  # It takes more than one context.
            self.timestamps = True
            return await self.hear(window, start, is_last, run)
        if not self._settled_language:
            doubtful = _is_unsure(whole) or _repeats(whole) or whole.no_speech_prob > _NO_SPEECH_ABOVE
            self.language, self.guessed = attempt.language, doubtful
        return self._cut(whole, start, window.samples)

    @property
    def _settled_language(self) -> str | None:
        return None if self.guessed else self.language

    async def _best_attempt(self, window: Window, run: Run) -> _Attempt:
        """The first that does not repeat itself. If all do, so may the speaker, and the first stands."""
        first = None
        for temperature in self.temperatures:
            attempt = await self._attempt(window, temperature, run)
            whole, is_retry = attempt.whole, first is not None
            first = first or attempt
            if not (_repeats(whole) or (is_retry and _is_unsure(whole))):
                return attempt
            if _is_no_speech(first.whole):
                break
        assert first is not None
        return first

    async def _attempt(self, window: Window, temperature: float, run: Run) -> _Attempt:
        vocabulary, tags = self.vocabulary, self._tags()
        output = await run(replace(self.request(window), sampling=(Sampling(temperature),)))
        rows = output.ids[len(tags) :]
        tokens = tuple(id for id in rows[:, TOKEN].tolist() if id != vocabulary.stop)
        text = self._text(tokens)
        logprob = float(np.log(np.maximum(rows[:, CHANCE], 1) / CERTAIN).mean())
        ratio = len(text.encode()) / len(zlib.compress(text.encode()))
        no_speech = float(output.ids[0, NO_SPEECH]) / CERTAIN
        if not (language := self._settled_language):
            language = list(LANGUAGES)[vocabulary.languages.index(int(output.ids[0, TOKEN]))]
        whole = Segment(0, 0, text, tokens, temperature, logprob, ratio, no_speech)
        return _Attempt(whole, language, output.finish_reason == "length")

    def _tags(self) -> list[int]:
        vocabulary, tags = self.vocabulary, []
        if vocabulary.multilingual:
            language = self._settled_language
            tags.append(vocabulary.languages[list(LANGUAGES).index(language)] if language else DETECT)
            tags.append(vocabulary.translate if self.translate else vocabulary.transcribe)
        return tags if self.timestamps else [*tags, vocabulary.no_timestamps]

    def _text(self, tokens: Sequence[int]) -> str:
        return self.tokenizer.decode([id for id in tokens if id < self.vocabulary.stop])

    def _cut(self, whole: Segment, start: int, samples: int) -> Heard:
        """Two timestamps in a row part two segments. A last one that is left open is heard again."""
        tokens, first_time = whole.tokens, self.vocabulary.first_time
        times = [
            min((id - first_time) * _TICK, samples) if self.timestamps and id >= first_time else None
            for id in tokens
        ]
        cuts = [at for at in range(1, len(times)) if None not in times[at - 1 : at + 1]]
        closed = len(times) > 1 and times[-1] is not None and times[-2] is None
        done = samples
        if cuts and not closed:
            done = times[cuts[-1] - 1] or samples
        elif tokens:
            cuts.append(len(tokens))
        segments = []
        for first, end in pairwise([0, *cuts]):
            begins, ends, text = times[first] or 0, times[end - 1] or samples, self._text(tokens[first:end])
            if text.strip() and begins < samples:
                seconds = (start + begins) / SAMPLE_RATE, (start + ends) / SAMPLE_RATE
                segments.append(
                    replace(whole, start=seconds[0], end=seconds[1], text=text, tokens=tokens[first:end])
                )
        return Heard(segments, done)


def _is_unsure(heard: Segment) -> bool:
    return heard.avg_logprob < _UNSURE_BELOW


def _repeats(heard: Segment) -> bool:
    return heard.compression_ratio > _REPEATS_ABOVE


def _is_no_speech(heard: Segment) -> bool:
    if len(heard.text) <= _STOCK_PHRASE and heard.no_speech_prob > _SURELY_NO_SPEECH_ABOVE:
        return True
    return heard.no_speech_prob > _NO_SPEECH_ABOVE and _is_unsure(heard)
