"""What passes between a model's processor and its engine, in a thread or in another process."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray

from omnihal.platforms import PlatformInfo
from omnihal.platforms.errors import Error
from omnihal.runtime.diffusion_request import DiffusionRequest, Progress
from omnihal.runtime.extra_outputs import NO_EXTRAS, ExtraOutputs, OutputOptions
from omnihal.runtime.limits import Limits
from omnihal.runtime.token_counts import Histogram
from omnihal.runtime.tokens import KV, Ints, Tokens

FinishReason = Literal["stop", "length"]
NEWCOMER_SLACK = 2.0
MOST_BIASES = 1024


@dataclass(frozen=True)
class Sampling:
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    """An id stays if it is at least this many times as likely as the likeliest, after the temperature."""


@dataclass(frozen=True)
class Adjustments:
    """Changes to the logits that a text request samples from. Its logprobs do not show them."""

    presence: float = 0.0
    """Taken off each id that is among the outputs so far."""
    frequency: float = 0.0
    """Taken off once for each time that it is."""
    bias: Mapping[int, float] = field(default_factory=dict)
    """Added, by id. At most `MOST_BIASES`."""


@dataclass(frozen=True)
class Request:
    """An output is one row of ids. Its first id is the one that is penalised, and that may be a stop."""

    prompt: Tokens
    max_outputs: int
    sampling: tuple[Sampling, ...] = (Sampling(),)
    """One for each sampler of the model."""
    seed: int = 0
    repetition_penalty: float = 1.0
    penalised: Ints = field(default_factory=lambda: np.zeros(0, np.int64))
    """Ids that count as seen from the start."""
    adjustments: Adjustments | None = None
    stop_ids: frozenset[int] = frozenset()
    min_outputs: int = 0
    """No stop id is sampled until there are this many outputs."""
    banned: tuple[tuple[int, ...], ...] = ()
    """Runs of ids that no output may complete, counting the prompt's. A run of one id is never sampled."""
    banned_first: frozenset[int] = frozenset()
    """Ids that the first output may not be."""
    cache_salt: bytes = b""
    """Only requests with the same salt share cached pages."""
    streamed_text: Ints = field(default_factory=lambda: np.zeros((1, 0), np.int64))
    """The input after output t is streamed_text[t] followed by that output. The last one repeats."""
    live: bool = False
    """More streamed text tokens will come, by `Feed`. Until then the sequence pauses where they run out."""
    decode: bool = False
    """The outputs go on to the streaming decoder."""
    primer: Ints | None = None
    """Frames that the decoder takes before the outputs, and whose signal is dropped."""
    streamed: bool = False
    """Someone takes the result as it comes, so it must keep pace. Otherwise it comes as one `Output`."""
    watched: bool = False
    """Its caller may end it at any output, so each comes at once. It need not keep pace."""
    slack: float = NEWCOMER_SLACK
    """Seconds until its caller needs it. Of the requests that wait, the one that is due first is admitted."""
    output_options: OutputOptions = field(default_factory=OutputOptions)
    grammar: str | None = None
    """What the outputs must spell, from `grammars.py`."""
    source: NDArray[np.float32] | None = None
    """What an encoder-decoder model encodes, and attends to. Such a request shares no cached page."""
    kv: KV | None = None
    """Of its prompt. The whole pages among them are copied in, and not computed."""
    exports: bool = False
    """It has one output, and its result is an `Encoded` with the parts of its prompt's `KV`, in order."""


@dataclass(slots=True)
class Output:
    """Nothing changes one. It is not frozen only because a step makes hundreds, at a third of the cost."""

    id: int
    ids: Ints
    """[outputs, width]"""
    signal: NDArray[np.float32] | None = None
    """What the streaming decoder made of them."""
    finish_reason: FinishReason | None = None
    extras: ExtraOutputs = NO_EXTRAS
    """One for each row of `ids`, from the position that it was sampled at."""
    prompt_extras: ExtraOutputs = NO_EXTRAS
    """In a request's first output: one for each token of the prompt but the last, where `extras` start."""
    cached_tokens: int = 0
    """In a request's first output: the tokens of its prompt that came from the prefix cache."""

    @staticmethod
    def join(parts: Sequence["Output"]) -> "Output":
        signals = [part.signal for part in parts if part.signal is not None]
        return Output(
            parts[0].id,
            np.concatenate([part.ids for part in parts]),
            np.concatenate(signals) if signals else None,
            parts[-1].finish_reason,
            ExtraOutputs.join([part.extras for part in parts]),
            parts[0].prompt_extras,
            parts[0].cached_tokens,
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
    """Steps that only decode, and that ran with no graph."""
    preemptions: int
    free_pages: int
    """Cached prefixes count as free."""
    total_pages: int
    cached_tokens: int
    """Prompt tokens that came from the prefix cache."""
    fallbacks: tuple[str, ...]
    """Each kernel or graph that failed, with the cause."""
    running: int
    waiting: int
    """Requests that wait for a slot or for pages. Each part of a long text is one."""
    prompt_tokens: int
    """Of the requests that have had an output, cached or not."""
    generated_tokens: int
    """A frame of speech is one."""
    inter_token_seconds: Histogram
    drafted_tokens: int = 0
    """Drafts that a step has checked."""
    accepted_tokens: int = 0
    """Those of them that were right, and so saved a step each."""
    restored_tokens: int = 0
    """Those of `cached_tokens` that came from the host tier or from another engine."""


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
    request: Request | DiffusionRequest


@dataclass(frozen=True)
class Feed:
    """More streamed text tokens for a live request."""

    id: int
    streamed_text: Ints
    max_outputs: int | None = None
    """Given with the last tokens, and at least two more than the number of tokens before them."""
    min_outputs: int | None = None
    """Replaces the request's. How many outputs it takes to read a text is known only when the text ends."""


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
class Shrink:
    """Asks for the KV pool to be cut to one context, for another model's sake. Answered by a `Report`."""

    id: int


@dataclass(frozen=True)
class Close:
    pass


@dataclass(frozen=True)
class Ready:
    platform: PlatformInfo
    dtype: torch.dtype
    limits: Limits
    may_shrink: bool = False
    """`Shrink` would free some of the device's memory."""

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


Command = Submit | Feed | Encode | Cancel | Inspect | Sleep | Wake | Shrink | Close
Reply = Ready | Result | Report | Stopped
