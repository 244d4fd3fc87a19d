"""Checks a speech call as far as that is possible with no engine."""

from collections.abc import Iterable, Iterator, Mapping, Set
from dataclasses import dataclass, replace

from omnihal.audio.tempo import Tempo
from omnihal.models.qwen3_tts import SpeechFrontEnd, SpeechOptions
from omnihal.models.qwen3_tts.script import Script
from omnihal.runtime import checks
from omnihal.runtime.cancellation import Cancellation
from omnihal.runtime.client import Client
from omnihal.runtime.errors import InvalidRequest
from omnihal.speech.parts import LONGEST, whole_parts
from omnihal.speech.references import Cloning, References
from omnihal.text.results import TextChunk

MAX_CHARACTERS = 10_000_000
"""Of a text, or of one piece of live text: about a week of speech."""
MAX_HELD_CHARACTERS = 1_000_000
"""Of a text that is not streamed, whose caller holds all its audio: about 18 hours, or 6 GB."""
_MOST_TOKENS = 12 * LONGEST
"""Of a part. A token holds at least a byte, and the tokenizer's NFC can make 12 bytes of a character."""


@dataclass(frozen=True)
class Order:
    text: str | Iterator[str]
    """Live pieces are checked as they are read."""
    script: Script
    """With a stand-in for the clone, if there is one."""
    cloning: Cloning | None
    tempo: Tempo

    @staticmethod
    def check(
        front_end: SpeechFrontEnd,
        references: References,
        text: object,
        options: SpeechOptions,
        max_context: int,
        streamed: bool,
    ) -> "Order":
        checks.known_options(options, SpeechOptions)
        if not isinstance(text, Iterable) or isinstance(text, bytes | bytearray | Mapping | Set):
            raise InvalidRequest(
                f"text must be a string or an iterable of strings, not {type(text).__name__}"
            )
        speed = options.get("speed")
        tempo = Tempo(1 if speed is None else speed, front_end.blueprint.codec.sample_rate)
        cloning = references.find(options)
        clone = cloning.stand_in if cloning else None
        script = front_end.script(options, max_context, streamed, clone, live=not isinstance(text, str))
        checked = _whole(text, script, streamed) if isinstance(text, str) else _live(text, streamed)
        return Order(checked, script, cloning, tempo)

    def voiced(self, client: Client, cancellation: Cancellation) -> Script:
        """The script with its real clone, which may take device work."""
        if self.cloning is None:
            return self.script
        clone, voicing = self.cloning.clone(client, cancellation), self.script.voicing
        vectors = dict.fromkeys(voicing.vectors, clone.embedding)
        codes = None if voicing.ref_codes is None else clone.codes
        return replace(self.script, voicing=replace(voicing, vectors=vectors, ref_codes=codes))


def _whole(text: str, script: Script, streamed: bool) -> str:
    if not streamed:
        _check_held(len(text))
    if len(text) > MAX_CHARACTERS:
        raise InvalidRequest(
            f"the text has {len(text)} characters; the most is {MAX_CHARACTERS}, so split it"
        )
    if not checks.text("text", text).replace("\ufeff", "").strip():
        raise InvalidRequest("the text is empty")
    if script.length(_MOST_TOKENS) >= script.max_context:
        for part in whole_parts(text):
            script.check(len(script.layout.encode(part.text)))
    return text


def _live(pieces: Iterable[object], streamed: bool) -> Iterator[str]:
    characters = 0
    for piece in pieces:
        given = piece.text if isinstance(piece, TextChunk) else piece
        text = checks.text("a piece of the text", given, MAX_CHARACTERS)
        characters += len(text)
        if not streamed:
            _check_held(characters)
        yield text


def _check_held(characters: int) -> None:
    if characters > MAX_HELD_CHARACTERS:
        raise InvalidRequest(
            f"speak holds all its audio, so it takes at most {MAX_HELD_CHARACTERS} characters; "
            "use stream_speech or omnihal speak"
        )
