"""A family that turns speech into text, one window of a recording at a time."""

from abc import abstractmethod
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple, Protocol, TypedDict, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from omnihal.models.protocols.processor import Processor
from omnihal.runtime.messages import Output, Request


class TranscriptionOptions(TypedDict, total=False):
    language: str | None
    timestamps: bool | None
    translate: bool | None
    prompt: str | None
    temperature: float | None
    seed: int | None
    max_tokens: int | None


@dataclass(frozen=True)
class Segment:
    """A phrase. The last four figures are those of the window that it was heard in."""

    start: float
    end: float
    """Seconds into the recording."""
    text: str
    """With the space before it, if it has one, so that segments join as they are."""
    tokens: tuple[int, ...]
    temperature: float
    avg_logprob: float
    compression_ratio: float
    no_speech_prob: float


class Window(NamedTuple):
    """As much of a recording as the model hears at once."""

    features: NDArray[np.float32]
    samples: int
    onset: int | None
    """The sample at which speech may begin. None if there is none."""


class Heard(NamedTuple):
    segments: list[Segment]
    samples: int
    """How many are done with, at least one. The next window starts after them."""


class Transcription(Protocol):
    """One recording's checked options, and what its earlier windows have settled."""

    language: str | None
    """Its code. None until it has been detected."""

    def request(self, window: Window) -> Request:
        """The first that `hear` would run."""

    async def hear(
        self, window: Window, start: int, is_last: bool, run: Callable[[Request], Awaitable[Output]]
    ) -> Heard:
        """The window begins at sample `start`. It awaits only `run`, which gives a request's whole output."""


@runtime_checkable
class Transcribes(Processor, Protocol):
    sample_rate: int
    window_samples: int
    languages: Mapping[str, str]
    """Their English names in lower case, by code."""

    @abstractmethod
    def window(self, samples: NDArray[np.float32]) -> Window:
        """From 1 to `window_samples` of them."""

    @abstractmethod
    def transcription(self, options: TranscriptionOptions, max_context: int) -> Transcription: ...
