"""A family that writes text."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Protocol, runtime_checkable

from omnihal.models.output_options import ExtraOutputOptions
from omnihal.models.photos import Photo
from omnihal.models.protocols.processor import Processor
from omnihal.models.sampling import SamplingOptions
from omnihal.runtime.messages import Request

Prompt = str | Sequence[Mapping[str, Any]] | Sequence[int]

MOST_MESSAGES = 10_000
MOST_TOOLS = 512
CONSTRAINTS = ("json_schema", "regex", "grammar")
"""The options that each hold a whole answer to a form."""


@dataclass(frozen=True)
class ToolCall:
    id: str = field(compare=False)
    name: str
    arguments: str
    """A JSON object."""


Parts = tuple[str | None, int, list[ToolCall] | None, list[ToolCall] | None]
"""A chunk's `reasoning`, `reasoning_tokens`, `tool_calls` and `partial_calls`."""


class TextOptions(SamplingOptions, ExtraOutputOptions, total=False):
    images: Photo | Sequence[Photo] | None
    max_tokens: int | None
    min_tokens: int | None
    min_p: float | None
    presence_penalty: float | None
    frequency_penalty: float | None
    logit_bias: Mapping[int, float] | Mapping[str, float] | None
    stop_token_ids: Sequence[int] | None
    skip_special_tokens: bool | None
    stop: str | Sequence[str] | None
    prompt_logprobs: int | None
    routed_experts: bool | None
    kept_tokens: bool | None
    json_schema: Mapping[str, object] | str | type | None
    regex: str | None
    grammar: str | None
    tools: Sequence[Mapping[str, Any]] | None
    tool_choice: str | Mapping[str, Any] | None
    parallel_tool_calls: bool | None
    think: bool | None
    template_options: Mapping[str, Any] | None
    continue_final_message: bool | None
    kv: bytes | None


class Parser(Protocol):
    def take(self) -> Parts:
        """What the reply has held beside its text, since the last call."""


class Reply(Protocol):
    """Turns one request's tokens into text as they arrive."""

    has_stop_strings: bool

    @property
    def parser(self) -> Parser | None:
        """None for a reply that can have no thought and no call."""

    @property
    def stopped(self) -> bool:
        """Whether a stop string has ended the text."""

    def add(self, ids: Sequence[int], last: bool) -> str:
        """The text that is now known to be part of the reply."""


@runtime_checkable
class Writes(Processor, Protocol):
    reads_images: ClassVar[bool] = False
    vocabulary: int
    sampling_temperature: float
    """Of a request that asks to sample and gives none."""

    @abstractmethod
    def request(self, prompt: Prompt, options: TextOptions, max_context: int, streamed: bool) -> Request:
        """Raises `InvalidRequest` for a prompt or an option that the model does not take."""

    @abstractmethod
    def reply_text(self, prompt: Prompt, options: TextOptions, request: Request) -> Reply:
        """For the request that was made from `prompt` and `options`."""

    @abstractmethod
    def tokenize(self, prompt: Prompt, options: TextOptions, max_context: int) -> list[int]:
        """The ids of the prompt that `request` would make."""

    @abstractmethod
    def detokenize(self, ids: Sequence[int]) -> str:
        """With the names of special tokens."""

    @abstractmethod
    def encode(self, text: str, max_context: int, start: bool = True) -> list[int]:
        """A whole prompt, with no chat template around it. Special tokens typed in it count.

        With `start`, it gets the checkpoint's start token.
        """

    @abstractmethod
    def token_bytes(self, id: int) -> bytes:
        """They may be part of a character. A special token gives its name."""

    @abstractmethod
    def adds_text(self, id: int) -> bool:
        """False for a special token, which a reply's text leaves out."""
