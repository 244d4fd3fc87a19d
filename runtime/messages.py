"""What passes between a model's front end and its engine, in a thread or in another process."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray

from omnihal.platforms import PlatformInfo
from omnihal.platforms.errors import Error
from omnihal.runtime.readings import Readings, Wanted
from omnihal.runtime.refinement import Progress, Refinement
from omnihal.runtime.rows import Ints, Rows
from omnihal.runtime.settings import Limits

FinishReason = Literal["stop", "length"]


@dataclass(frozen=True)
class Sampling:
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0


@dataclass(frozen=True)
class Request:
    """An output is one row of ids. Its first id is the one that is penalised, and that may be a stop."""

    prompt: Rows
    max_outputs: int
    sampling: tuple[Sampling, ...] = (Sampling(),)
    """One for each sampler of the model."""
    seed: int = 0
    repetition_penalty: float = 1.0
    penalised: Ints = field(default_factory=lambda: np.zeros(0, np.int64))
    """Ids that count as seen from the start."""
    stop_ids: frozenset[int] = frozenset()
    min_outputs: int = 0
    """The model is told to rule out its stop until there are this many outputs."""
    cues: Ints = field(default_factory=lambda: np.zeros((1, 0), np.int64))
    """The input row after output t is cues[t] followed by that output. The last cue repeats."""
    live: bool = False
    """More cues will come, by `Feed`. Until the last has, the generation pauses where they run out."""
    decode: bool = False
    """The outputs go on to the streaming decoder."""
    primer: Ints | None = None
    """Frames that the decoder takes before the outputs, and whose signal is dropped."""
    streamed: bool = False
    """Someone takes the result as it comes, so it must keep pace. Otherwise it comes as one `Output`."""
    continues: bool = False
    """It is a later part of a stream that has begun, and so goes ahead of the newcomers that wait."""
    wanted: Wanted = field(default_factory=Wanted)
    grammar: str | None = None
    """What the outputs must spell, from `grammars.py`."""


@dataclass(frozen=True)
class Output:
    id: int
    ids: Ints
    """[outputs, width]"""
    signal: NDArray[np.float32] | None = None
    """What the streaming decoder made of them."""
    finish_reason: FinishReason | None = None
    readings: Readings = field(default_factory=Readings)
    """One for each row of `ids`, from the position that it was drawn at."""
    prompt_readings: Readings = field(default_factory=Readings)
    """In a request's first output: one for each row of the prompt but the last, which `readings` start at."""

    @staticmethod
    def join(parts: Sequence["Output"]) -> "Output":
        signals = [part.signal for part in parts if part.signal is not None]
        return Output(
            parts[0].id,
            np.concatenate([part.ids for part in parts]),
            np.concatenate(signals) if signals else None,
            parts[-1].finish_reason,
            Readings.join([part.readings for part in parts]),
            parts[0].prompt_readings,
        )


@dataclass(frozen=True)
class Encoded:
    id: int
    outputs: dict[str, NDArray[Any]]


@dataclass(frozen=True)
class Failure:
    id: int
    error: Error


Result = Output | Progress | Encoded | Failure


@dataclass(frozen=True)
class Stats:
    graph_replays: int
    eager_decode_steps: int
    """Autoregressive steps after prefill that ran with no graph."""
    preemptions: int
    free_pages: int
    """Cached prefixes count as free."""
    total_pages: int
    cached_tokens: int
    """Prompt rows that came from the prefix cache."""
    fallbacks: tuple[str, ...]
    """Each kernel or graph that failed, with the cause."""
    running: int
    waiting: int
    """Requests that wait for a slot or for pages. Each part of a long text is one."""


@dataclass(frozen=True)
class KernelUse:
    op: str
    dtype: str
    kernel: str
    reason: str
    """Why the candidates that rank higher were passed over."""
    shapes: int
    """How many shapes it was chosen for."""


@dataclass(frozen=True)
class Submit:
    id: int
    request: Request | Refinement


@dataclass(frozen=True)
class Feed:
    """More cues for a live request."""

    id: int
    cues: Ints
    max_outputs: int | None = None
    """Given with the last cues, and at least two more than the number of cues before them."""


@dataclass(frozen=True)
class Encode:
    id: int
    inputs: dict[str, NDArray[np.float32]]


@dataclass(frozen=True)
class Cancel:
    id: int


@dataclass(frozen=True)
class Inspect:
    """Asks for a `Report`."""

    id: int
    warm_up: bool = False
    kernels: bool = False


@dataclass(frozen=True)
class Sleep:
    """Answered by a `Report`, once the accepted requests have ended and the memory is free."""

    id: int
    level: int


@dataclass(frozen=True)
class Wake:
    """Answered by a `Report`."""

    id: int


@dataclass(frozen=True)
class Close:
    pass


@dataclass(frozen=True)
class Ready:
    platform: PlatformInfo
    dtype: torch.dtype
    limits: Limits

    @property
    def pool_bytes(self) -> int:
        return self.limits.pool_bytes


@dataclass(frozen=True)
class Report:
    id: int
    stats: Stats
    kernels: tuple[KernelUse, ...]
    """Empty unless they were asked for."""


@dataclass(frozen=True)
class Stopped:
    """The worker's last message."""

    error: Error


@dataclass(frozen=True)
class Fault:
    """A rank's last message, when it cannot go on."""

    error: Error
    echo: bool = False
    """It lost touch with a peer, which may have a better cause to tell."""


Command = Submit | Feed | Encode | Cancel | Inspect | Sleep | Wake | Close
Reply = Ready | Result | Report | Stopped
