"""vLLM's `structured_outputs`, and the `guided_*` fields that came before it, as the library's options."""

import re
from typing import Annotated, Any, NamedTuple

from pydantic import AfterValidator, BaseModel, ConfigDict, Field

from omnihal.server.schema import Items
from omnihal.server.unsupported import refuse_unsupported

Alternatives = Annotated[Items[str], Field(min_length=1)]
JsonSchema = dict[str, Any] | str

ANY_OBJECT = {"type": "object"}
_PUNCTUATION = re.compile(r"[^\w\x80-\U0010ffff]", re.ASCII)
_NO_SPACE_OR_ONE = re.compile(
    r"( |\\s|\[(\\[nrt]|[\n\r\t])*( |\\s)(\\[nrt]|[\n\r\t])*\])([?*]|\{0,[1-9]\d*\})"
)


def _allows_our_layout(pattern: str) -> str:
    """JSON always has one layout. A pattern is recognised by its form, since running it has no bound."""
    if pattern and not _NO_SPACE_OR_ONE.fullmatch(pattern):
        raise ValueError("JSON has one space after ':' and ','; allow that, as ' ?' does, or leave this out")
    return pattern


Whitespace = Annotated[str, Field(max_length=100), AfterValidator(_allows_our_layout)]


class Constraint(NamedTuple):
    field: str
    """Where in the request it came."""
    option: str
    value: object


class StructuredOutputs(BaseModel):
    model_config = ConfigDict(strict=True, extra="allow")

    definition: JsonSchema | None = Field(None, alias="json")
    regex: str | None = None
    choice: Alternatives | None = None
    grammar: str | None = None
    whitespace_pattern: Whitespace | None = None
    json_object: bool | None = None
    disable_any_whitespace: bool | None = None
    """Either value holds: JSON always has one layout, which is among those that False allows."""

    def constraints(self) -> list[Constraint]:
        """Those that are not set have the value None."""
        extra, where = self.model_extra or {}, "structured_outputs."
        refuse_unsupported(extra, dict.fromkeys(extra, (False,)), where)
        return [
            Constraint(f"{where}json", "json_schema", self.definition),
            Constraint(f"{where}json_object", "json_schema", ANY_OBJECT if self.json_object else None),
            Constraint(f"{where}regex", "regex", self.regex or None),
            Constraint(f"{where}choice", "regex", one_of(self.choice)),
            Constraint(f"{where}grammar", "grammar", self.grammar or None),
        ]


def one_of(texts: list[str] | None) -> str | None:
    """A regex that matches just these."""
    if texts is None:
        return None
    return "|".join(_PUNCTUATION.sub(lambda match: f"\\x{ord(match[0]):02x}", text) for text in texts)
