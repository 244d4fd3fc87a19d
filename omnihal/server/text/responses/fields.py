"""A request to `/v1/responses`, as a chat's options."""

from typing import Annotated, Any, Literal

from pydantic import Field

from omnihal.models.protocols.text import MOST_MESSAGES, TextOptions
from omnihal.server.errors import ApiError
from omnihal.server.kinds import OPENAI_CHAT_MODELS
from omnihal.server.schema import Items
from omnihal.server.text.chat_fields import CHAT_SYNONYMS, ChatFields
from omnihal.server.text.fields import Fields, TextBody
from omnihal.server.text.messages import Turn
from omnihal.server.text.reply import Json
from omnihal.server.text.responses.items import Item, read_items
from omnihal.server.text.structured import ANY_OBJECT
from omnihal.server.unsupported import UNSUPPORTED, Neutral, refuse_unsupported

_STATE = ("previous_response_id", "conversation", "store", "background", "prompt")
_UNSUPPORTED: Neutral = {
    **dict.fromkeys(("context_management", "max_tokens", "logprobs", "return_token_ids"), (0,)),
    "prompt_logprobs": (),
    "truncation": ("disabled",),
}


class Format(Fields):
    type: Literal["text", "json_object", "json_schema"]
    definition: dict[str, Any] | None = Field(None, alias="schema")


class TextFields(Fields):
    format: Format | None = None


class Reasoning(Fields):
    effort: str | None = None


class ResponseBody(TextBody, ChatFields):
    input: str | Annotated[Items[Item], Field(min_length=1, max_length=MOST_MESSAGES)]
    instructions: str | None = None
    max_output_tokens: Annotated[int, Field(ge=1, lt=2**31)] | None = None
    text: TextFields | None = None
    reasoning: Reasoning | None = None
    include: Items[str] | None = None
    metadata: dict[str, str] | None = None
    n: Literal[1] | None = None

    def turns(self, sees: bool) -> list[Turn]:
        given = self.input
        turns = [Turn("user", given, {})] if isinstance(given, str) else read_items(given, sees)
        return [Turn("system", self.instructions, {}), *turns] if self.instructions else turns

    def library_options(self, sampling_temperature: float) -> TextOptions:
        self._refuse_unsupported()
        effort = (self.reasoning and self.reasoning.effort) or self.reasoning_effort
        chat = self.model_copy(update={"reasoning_effort": effort}).chat_options()
        limit = self.token_limit(self.max_output_tokens)
        return self.options(sampling_temperature, max_tokens=limit, logprobs=None, **chat)[0]

    def synonyms(self) -> dict[str, str]:
        fields = {
            name: "text.format" if f == "response_format" else f for name, f in super().synonyms().items()
        }
        inputs = dict.fromkeys(("prompt", "role", "messages"), "input")
        return CHAT_SYNONYMS | inputs | {"max_tokens": "max_output_tokens"} | fields

    def echoed(self) -> Json:
        """A response repeats what it was asked with."""
        given = self.model_dump(include={"text", "reasoning"}, by_alias=True, exclude_none=True)
        return {
            "instructions": self.instructions,
            "max_output_tokens": self.max_output_tokens,
            "metadata": self.metadata or {},
            "parallel_tool_calls": self.parallel_tool_calls is not False,
            "previous_response_id": None,
            "reasoning": given.get("reasoning"),
            "store": False,
            "temperature": self.temperature,
            "text": given.get("text") or {"format": {"type": "text"}},
            "tool_choice": self.tool_choice or "auto",
            "tools": self.tools or [],
            "top_p": self.top_p,
            "truncation": "disabled",
        }

    def _response_schema(self) -> dict[str, Any] | None:
        if not (form := self.text and self.text.format):
            return super()._response_schema()
        if (form.type == "json_schema") != (form.definition is not None):
            message = "the type json_schema needs a schema, and no other takes one"
            raise ApiError(400, message, param="text.format")
        return ANY_OBJECT if form.type == "json_object" else form.definition

    def _refuse_unsupported(self) -> None:
        for name in _STATE:
            if (self.model_extra or {}).get(name):
                message = f"{name} needs state, and this server keeps none; send the history as input"
                raise ApiError(400, message, param=name, code=UNSUPPORTED)
        declared = {"return_token_ids": self.return_token_ids, "prompt_logprobs": self.prompt_logprobs}
        refuse_unsupported((self.model_extra or {}) | declared, _UNSUPPORTED)
        # The Agents SDK adds a low verbosity to its default model's name, though nobody asked for it.
        neutral = ("medium", "low") if OPENAI_CHAT_MODELS.fullmatch(self.model or "") else ("medium",)
        refuse_unsupported(self.text.model_extra if self.text else None, {"verbosity": neutral}, "text.")
        if "message.output_text.logprobs" in (self.include or ()):
            message = "a response has no logprobs; use /v1/chat/completions"
            raise ApiError(400, message, param="include", code=UNSUPPORTED)
