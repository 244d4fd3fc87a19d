"""Checks a speech call as far as that is possible with no engine."""

from collections.abc import AsyncIterable, Iterable, Mapping, Set
from dataclasses import dataclass
from typing import Any

from omnihal.audio.tempo import Tempo
from omnihal.models.protocols import Speaks
from omnihal.models.protocols.speech import SpeechOptions, SpeechScript
from omnihal.runtime import checks
from omnihal.runtime.errors import InvalidRequest
from omnihal.speech.cleaning import is_blank
from omnihal.speech.parts import LONGEST, whole_parts
from omnihal.speech.references import Cloning, References
from omnihal.text.results import TextChunk

MAX_CHARACTERS = 10_000_000
"""Of a text, or of one piece of live text: about a week of speech."""
MAX_HELD_CHARACTERS = 1_000_000
"""Of a text that is not streamed, whose caller holds all its audio: about 18 hours, or 6 GB."""
_MOST_TOKENS = 12 * LONGEST
"""Of a part. A token holds at least a byte, and the tokenizer's NFC can make 12 bytes of a character."""


_END = object()


class LiveText:
    """Pieces that may still be being written. Each is checked as it is read."""

    def __init__(self, source: Iterable[object] | AsyncIterable[object], streamed: bool) -> None:
        self.is_async = isinstance(source, AsyncIterable)
        self._source, self._streamed, self._characters = source, streamed, 0
        self._pieces: Any = None

    async def next(self) -> str | None:
        """None at the end. It blocks, unless the source `is_async`."""
        if (pieces := self._pieces) is None:
            source = self._source
            pieces = self._pieces = aiter(source) if isinstance(source, AsyncIterable) else iter(source)
        piece = await anext(pieces, _END) if self.is_async else next(pieces, _END)
        if piece is _END:
            return None
        given = piece.text if isinstance(piece, TextChunk) else piece
        text = checks.text("a piece of the text", given, MAX_CHARACTERS)
        self._characters += len(text)
        if not self._streamed:
            _check_held(self._characters)
        return text


@dataclass(frozen=True)
class Order:
    text: str | LiveText
    script: SpeechScript
    """If it clones a voice, the embedding and codes are zeros until `cloning` fills them in."""
    cloning: Cloning | None
    tempo: Tempo
    resume_from: int

    @staticmethod
    def check(
        processor: Speaks,
        references: References,
        text: object,
        options: SpeechOptions,
        max_context: int,
        streamed: bool,
    ) -> "Order":
        checks.known_options(options, SpeechOptions)
        if not isinstance(text, Iterable | AsyncIterable) or isinstance(
            text, bytes | bytearray | Mapping | Set
        ):
            raise InvalidRequest(
                f"text must be a string or an iterable of strings, not {type(text).__name__}"
            )
        speed = options.get("speed")
        tempo = Tempo(1 if speed is None else speed, processor.sample_rate)
        cloning = references.find(options)
        clone = cloning.stand_in if cloning else None
        script = processor.script(options, max_context, streamed, clone, live=not isinstance(text, str))
        checked = _whole(text, script, streamed) if isinstance(text, str) else LiveText(text, streamed)
        return Order(checked, script, cloning, tempo, _start(checked, options.get("resume_from")))


def _start(text: str | LiveText, resume_from: object) -> int:
    if resume_from is None:
        return 0
    if not isinstance(text, str):
        raise InvalidRequest("resume_from is for a whole text, and this one comes in pieces; join them")
    return checks.integer("resume_from", resume_from, 0, len(text) - 1)


def _whole(text: str, script: SpeechScript, streamed: bool) -> str:
    if not streamed:
        _check_held(len(text))
    if len(text) > MAX_CHARACTERS:
        raise InvalidRequest(
            f"the text has {len(text)} characters; the most is {MAX_CHARACTERS}, so split it"
        )
    if is_blank(checks.text("text", text)):
        raise InvalidRequest("the text is empty")
    if script.length(_MOST_TOKENS) >= script.max_context:
        for part in whole_parts(text):
            script.check(len(script.encode(part.text)))
    return text


def _check_held(characters: int) -> None:
    if characters > MAX_HELD_CHARACTERS:
        raise InvalidRequest(
            f"speak holds all its audio, so it takes at most {MAX_HELD_CHARACTERS} characters; "
            "use stream_speech or omnihal speak"
        )
