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
        return Order(_whole(text, script) if isinstance(text, str) else _live(text), script, cloning, tempo)

    def voiced(self, client: Client, cancellation: Cancellation) -> Script:
        """The script with its real clone, which may take device work."""
        if self.cloning is None:
            return self.script
        clone, voicing = self.cloning.clone(client, cancellation), self.script.voicing
        vectors = dict.fromkeys(voicing.vectors, clone.embedding)
        codes = None if voicing.ref_codes is None else clone.codes
        return replace(self.script, voicing=replace(voicing, vectors=vectors, ref_codes=codes))


def _whole(text: str, script: Script) -> str:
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


def _live(pieces: Iterable[object]) -> Iterator[str]:
    for piece in pieces:
        text = piece.text if isinstance(piece, TextChunk) else piece
        yield checks.text("a piece of the text", text, MAX_CHARACTERS)
