"""A family that speaks."""

import re
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from omnihal.models.output_options import ExtraOutputOptions
from omnihal.models.protocols.processor import Processor
from omnihal.models.sampling import SamplingDefaults, SamplingOptions
from omnihal.runtime import checks
from omnihal.runtime.messages import Request
from omnihal.runtime.tokens import Ints

TASKS = {"custom_voice": "CustomVoice", "voice_design": "VoiceDesign", "base": "Base"}
"""Where a checkpoint's voice comes from (its own, a description, or a clip), and the name that users see."""
MAX_NOTE_CHARACTERS = 10_000
"""Of `instructions`, and of `ref_text`."""
_LANGUAGES = {
    "de": "german",
    "en": "english",
    "es": "spanish",
    "fr": "french",
    "it": "italian",
    "ja": "japanese",
    "ko": "korean",
    "pt": "portuguese",
    "ru": "russian",
    "zh": "chinese",
}


class SpeechOptions(SamplingOptions, ExtraOutputOptions, total=False):
    voice: str | None
    language: str | None
    instructions: str | None
    ref_audio: Any
    ref_text: str | None
    transcriber: object
    x_vector_only_mode: bool | None
    speaker_embedding: Sequence[float] | NDArray[np.floating[Any]] | None
    non_streaming_mode: bool | None
    min_frames: int | None
    max_frames: int | None
    speed: float | None
    resume_from: int | None


@dataclass(frozen=True)
class Clone:
    """A voice to clone: the speaker embedding and the codec's codes of a reference clip."""

    embedding: NDArray[np.float32]
    codes: Ints
    ref_text: str | None
    """None clones from the embedding alone."""


def note(name: str, value: object) -> str:
    """Checks `instructions` or `ref_text`, and drops byte-order marks, carriage returns and outer blanks."""
    text = "" if value is None else checks.text(name, value, MAX_NOTE_CHARACTERS)
    return text.replace("\ufeff", "").replace("\r\n", "\n").replace("\r", "\n").strip()


def language_name(value: object) -> str:
    """From a name in any case, or a tag such as en, en-US or zh_CN. What is neither comes back as it is."""
    given = "auto" if value is None else checks.text("language", value, MAX_NOTE_CHARACTERS).strip().lower()
    return _LANGUAGES.get(re.split("[-_]", given)[0], given)


class ClipEncoder(Protocol):
    """The host's side of the pipeline's `Encoder`, which gives a clip's "embedding" and "codes"."""

    @property
    def sample_rate(self) -> int: ...

    @property
    def width(self) -> int:
        """Of the embedding."""

    @property
    def codebooks(self) -> int: ...

    def frames(self, samples: int) -> int: ...

    def inputs(self, samples: NDArray[np.float32]) -> dict[str, NDArray[np.float32]]:
        """From a mono clip at `sample_rate`."""


class LiveTokenizer(Protocol):
    """Tokenises text that arrives in pieces. `ids` only grows, and ends as the whole text's."""

    ids: list[int]

    def add(self, text: str, last: bool) -> None: ...


class SpeechScript(Protocol):
    """A checked speech call. A long text is cut into parts, and this makes the engine's request for each."""

    @property
    def max_frames(self) -> int | None:
        """The caller's bound on all the parts together."""

    @property
    def max_context(self) -> int: ...

    def with_clone(self, clone: Clone) -> "SpeechScript":
        """With the clip's real features, in place of the zeros that the call was checked with."""

    def encode(self, text: str) -> list[int]: ...

    def live_tokenizer(self) -> LiveTokenizer: ...

    def request(self, tokens: Sequence[int], alone: bool = True) -> Request:
        """For a part whose text is complete. It is `alone` if it is the whole text."""

    def live_request(self, tokens: Sequence[int]) -> Request | None:
        """For a part whose text is still arriving. None while the prompt needs more of it."""

    def more_streamed_text(self, tokens: Sequence[int], sent: int, last: bool) -> Ints:
        """For a live request that has had `sent` of the part's tokens."""

    def least_frames(self, tokens: int) -> int:
        """The frames that a part of this many text tokens makes before it may end."""

    def most_frames(self, tokens: int, alone: bool) -> int:
        """The frames after which a part of this many text tokens is cut off."""

    def length(self, tokens: int) -> int:
        """The positions of the context that a part takes by the time its text tokens have all been read."""

    def check(self, tokens: int) -> None:
        """Raises `InvalidRequest` if a part of this many text tokens does not fit the context."""


@runtime_checkable
class Speaks(Processor, Protocol):
    takes_adapters: ClassVar[bool] = False
    task: str
    """One of `TASKS`."""
    voices: tuple[str, ...]
    """The checkpoint's own, in lower case. The first is the default."""
    languages: tuple[str, ...]
    sample_rate: int
    takes_instructions: bool
    sampling: SamplingDefaults
    clip_encoder: ClipEncoder | None
    """None unless the checkpoint clones voices."""

    @abstractmethod
    def request(self, text: str, options: SpeechOptions, max_context: int, streamed: bool) -> Request:
        """The whole text as one part, at the model's own speed."""

    @abstractmethod
    def script(
        self,
        options: SpeechOptions,
        max_context: int,
        streamed: bool,
        clone: Clone | None,
        live: bool = False,
    ) -> SpeechScript:
        """Checks the options. The caller has turned those that name a reference clip into `clone`."""
