"""The fields that both text routes take. Ranges are the library's to check."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, field_validator

from omnihal.models.protocols.text import TextOptions
from omnihal.runtime.extra_outputs import MOST_LIKELIEST
from omnihal.server.cache_salt import CallerFields
from omnihal.server.errors import ApiError
from omnihal.server.schema import Items, Seed, without_nulls
from omnihal.server.text.structured import (
    ANY_OBJECT,
    Alternatives,
    Constraint,
    JsonSchema,
    StructuredOutputs,
    Whitespace,
    one_of,
)
from omnihal.server.unsupported import REQUEST, refuse_unsupported

MAX_CHOICES = 128

Likeliest = Annotated[int, Field(ge=0, le=MOST_LIKELIEST)]
_SAMPLING = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")
ADJUSTMENTS = ("presence_penalty", "frequency_penalty", "logit_bias")
_ENDING = ("min_tokens", "ignore_eos", "stop_token_ids")
_OUTPUTS = ("logprob_token_ids", "routed_experts", "kept_tokens")
_AS_THEY_ARE = (*_SAMPLING, *ADJUSTMENTS, *_ENDING, *_OUTPUTS, "skip_special_tokens")


class Fields(BaseModel):
    model_config = ConfigDict(strict=True, extra="allow", allow_inf_nan=False)


class NamedSchema(Fields):
    definition: dict[str, Any] = Field(alias="schema")


class ResponseFormat(Fields):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None


class StreamOptions(Fields):
    include_usage: bool | None = None


class TextBody(Fields, CallerFields):
    model: str | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] | None = None
    seed: Seed = None
    min_tokens: int | None = None
    n_predict: Annotated[int, Field(ge=-2, lt=2**31)] | None = None
    """llama.cpp's name for `max_tokens`. Its negative values set no limit."""
    stop: str | Items[str] | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: dict[str, Any] | None = None
    ignore_eos: bool | None = None
    stop_token_ids: Items[int] | None = None
    skip_special_tokens: bool | None = None
    return_token_ids: bool | None = None
    prompt_logprobs: Likeliest | None = None
    logprob_token_ids: Items[int] | None = None
    routed_experts: bool | None = None
    kept_tokens: bool | None = None
    response_format: ResponseFormat | None = None
    json_schema: dict[str, Any] | None = None
    regex: str | None = None
    grammar: str | None = None
    structured_outputs: StructuredOutputs | None = None
    guided_json: JsonSchema | None = None
    guided_regex: str | None = None
    guided_choice: Alternatives | None = None
    guided_grammar: str | None = None
    guided_whitespace_pattern: Whitespace | None = None

    def options(self, sampling_temperature: float, **more: Any) -> list[TextOptions]:
        """For each of the `n` choices of a prompt. Their seeds count up from the given one."""
        refuse_unsupported(self.model_extra, REQUEST)
        given = {name: getattr(self, name) for name in _AS_THEY_ARE} | more
        given["stop"] = self.stop or None
        if constraint := self.constraint():
            given[constraint.option] = constraint.value
        if self.logprob_token_ids and given["logprobs"] is None:
            raise ApiError(400, "logprob_token_ids needs logprobs; set that too", param="logprob_token_ids")
        given["cache_salt"] = self.salt()
        if self.temperature is None and (self.n or 1) > 1:  # Greedy choices would all be the same.
            given["temperature"] = sampling_temperature
        if self.top_p == 0:  # OpenAI takes it, as the likeliest token alone.
            given |= {"top_p": None, "top_k": 1}
        shared: Any = without_nulls(given)
        seed = self.seed
        return [shared if seed is None else shared | {"seed": (seed + i) % 2**64} for i in range(self.n or 1)]

    @field_validator("logit_bias", "guided_choice", "guided_json", "structured_outputs", mode="before")
    @classmethod
    def _empty_is_unset(cls, value: object) -> object:
        return None if value in ("", []) else value

    def token_limit(self, *limits: int | None) -> int | None:
        """The smallest of `n_predict` and the route's own fields."""
        given = [limit for limit in (self.n_predict, *limits) if limit is not None and limit >= 0]
        return min(given, default=None)

    def synonyms(self) -> dict[str, str]:
        """From the library's arguments to the fields that gave them, where those differ."""
        fields = {constraint.option: constraint.field} if (constraint := self.constraint()) else {}
        return fields | ({"max_tokens": "n_predict"} if self.n_predict == 0 else {})

    def constraint(self) -> Constraint | None:
        every = [
            Constraint("json_schema", "json_schema", self.json_schema),
            Constraint("regex", "regex", self.regex or None),
            Constraint("grammar", "grammar", self.grammar or None),
            Constraint("guided_grammar", "grammar", self.guided_grammar or None),
            Constraint("guided_json", "json_schema", self.guided_json),
            Constraint("guided_regex", "regex", self.guided_regex or None),
            Constraint("guided_choice", "regex", one_of(self.guided_choice)),
            *(self.structured_outputs.constraints() if self.structured_outputs else ()),
            Constraint("response_format", "json_schema", self._response_schema()),
        ]
        given = [each for each in every if each.value is not None]
        for other in given[1:]:
            if other[1:] != given[0][1:]:  # Some clients send one schema under several names.
                raise ApiError(400, f"give {given[0].field} or {other.field}, not both", param=other.field)
        return given[0] if given else None

    def _response_schema(self) -> dict[str, Any] | None:
        form = self.response_format
        if (
            form
            and form.type != "json_schema"
            and (form.json_schema or (form.model_extra or {}).get("schema"))
        ):
            raise ApiError(400, "a schema needs the type json_schema", param="response_format.type")
        if form is None or form.type == "text":
            return None
        if form.type == "json_object":
            return ANY_OBJECT
        if form.json_schema is None:
            message = "the type json_schema needs response_format.json_schema.schema"
            raise ApiError(400, message, param="response_format.json_schema")
        return form.json_schema.definition
