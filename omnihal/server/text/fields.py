"""The fields that both text routes take. Ranges are the library's to check."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from omnihal.models.text import TextOptions
from omnihal.runtime.readings import MOST_LIKELIEST
from omnihal.server.errors import ApiError
from omnihal.server.schema import Items
from omnihal.server.unsupported import REQUEST, refuse_unsupported

MAX_CHOICES = 128

Likeliest = Annotated[int, Field(ge=0, le=MOST_LIKELIEST)]
_AS_THEY_ARE = ("temperature", "top_p", "top_k", "repetition_penalty", "ignore_eos", "logprob_token_ids")


class Fields(BaseModel):
    model_config = ConfigDict(strict=True, extra="allow", allow_inf_nan=False)


class NamedSchema(Fields):
    definition: dict[str, Any] = Field(alias="schema")


class ResponseFormat(Fields):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None


class StreamOptions(Fields):
    include_usage: bool | None = None


class TextBody(Fields):
    model: str | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] | None = None
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None
    stop: str | Items[str] | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    repetition_penalty: float | None = None
    ignore_eos: bool | None = None
    logprob_token_ids: Items[int] | None = None
    response_format: ResponseFormat | None = None
    json_schema: dict[str, Any] | None = None
    regex: str | None = None

    def options(self, **more: Any) -> list[TextOptions]:
        """For each of the `n` choices of a prompt. Their seeds count up from the given one."""
        refuse_unsupported(self.model_extra, REQUEST)
        given = {name: getattr(self, name) for name in _AS_THEY_ARE} | more
        given |= {"stop": self.stop or None, "json_schema": self._schema(), "regex": self.regex or None}
        if self.logprob_token_ids and given["logprobs"] is None:
            raise ApiError(400, "logprob_token_ids needs logprobs; set that too", param="logprob_token_ids")
        if self.top_p == 0:  # OpenAI takes it, as the likeliest token alone.
            given |= {"top_p": None, "top_k": 1}
        shared: Any = {name: value for name, value in given.items() if value is not None}
        seed = self.seed
        return [shared if seed is None else shared | {"seed": (seed + i) % 2**64} for i in range(self.n or 1)]

    def synonyms(self) -> dict[str, str]:
        """From the library's arguments to the fields that gave them, where those differ."""
        return {"json_schema": "response_format"} if self.json_schema is None else {}

    def _schema(self) -> dict[str, Any] | None:
        form = self.response_format
        if (
            form
            and form.type != "json_schema"
            and (form.json_schema or (form.model_extra or {}).get("schema"))
        ):
            raise ApiError(400, "a schema needs the type json_schema", param="response_format.type")
        if form is None or form.type == "text":
            return self.json_schema
        if self.json_schema is not None or self.regex:
            message = "give one of response_format, json_schema and regex"
            raise ApiError(400, message, param="response_format")
        if form.type == "json_object":
            return {"type": "object"}
        if form.json_schema is None:
            message = "the type json_schema needs response_format.json_schema.schema"
            raise ApiError(400, message, param="response_format.json_schema")
        return form.json_schema.definition
