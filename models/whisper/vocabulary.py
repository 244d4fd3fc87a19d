"""The ids that follow Whisper's text tokens, in the one order that every release has them."""

from dataclasses import dataclass

from omnihal.models.whisper.languages import LANGUAGES
from omnihal.runtime.loading.config import Config

_TAGS = ("translate", "transcribe", "unused", "previous", "no_speech", "no_timestamps")
"""They lie between the languages and the timestamps."""
_ENGLISH_ONLY_STOP = 50_256


@dataclass(frozen=True)
class Vocabulary:
    size: int
    stop: int
    """The text's ids are those below it."""
    start: int
    languages: range
    multilingual: bool
    translate: int
    transcribe: int
    previous: int
    no_speech: int
    no_timestamps: int
    first_time: int
    """The timestamp of a window's start. Each later id is one of the encoder's tokens later."""
    latest_opening: int
    """The latest timestamp that a window's text may open with."""
    suppressed: tuple[int, ...]
    suppressed_first: tuple[int, ...]

    @staticmethod
    def read(config: Config, generation: Config, source_tokens: int) -> "Vocabulary":
        size = config.integer("vocab_size")
        stop, first_time = config.integer("eos_token_id", below=size), size - source_tokens - 1
        tags = dict(zip(_TAGS, range(first_time - len(_TAGS), first_time), strict=True))
        del tags["unused"]
        languages = range(stop + 2, tags["translate"])
        if not 0 < len(languages) <= len(LANGUAGES):
            config.refuse("vocab_size", "which does not fit Whisper's languages, tags and timestamps")
        config.only("decoder_start_token_id", stop + 1)
        generation.only("no_timestamps_token_id", tags["no_timestamps"])

        def ids(key: str) -> tuple[int, ...]:
            return tuple(id for id in generation.integers(key, config.integers(key, ())) if id < size)

        return Vocabulary(
            size,
            stop,
            stop + 1,
            languages,
            generation.flag("is_multilingual", stop != _ENGLISH_ONLY_STOP),
            **tags,
            first_time=first_time,
            latest_opening=first_time + generation.integer("max_initial_timestamp_index", 50, low=0),
            suppressed=ids("suppress_tokens"),
            suppressed_first=ids("begin_suppress_tokens"),
        )
