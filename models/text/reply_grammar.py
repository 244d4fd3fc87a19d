"""The grammar of a reply that may think, and then answers or calls tools."""

import json
from collections.abc import Sequence
from typing import Any

from omnihal.models.text.constraints import read_schema
from omnihal.models.text.reply_shape import ReplyShape
from omnihal.models.text.tags import AFTER_THOUGHT, END_OF_THOUGHT, THOUGHT
from omnihal.models.text.tools import ToolUse
from omnihal.runtime.errors import InvalidRequest
from omnihal.runtime.stages.autoregressive.grammars import (
    composed_grammar,
    json_grammar,
    json_rule,
    nested_rule,
)


def reply_grammar(shape: ReplyShape, answer: str | None, schema: object, cache_salt: bytes) -> str | None:
    """`answer` is the grammar of the caller's constraint, and `schema` that constraint, if it is JSON."""
    if not shape.may_call and (answer is None or shape.thought == "none"):
        return answer
    if shape.may_call and answer and not shape.has_schema:
        raise InvalidRequest("tools cannot stand beside a constraint other than json_schema; give only one")
    rules, tools = _Rules(shape), shape.tools
    if not (tools and tools.callable):
        return rules.checked(nested_rule(answer or ""), cache_salt)
    try:
        return rules.checked(rules.calls_or_answer(tools, schema), cache_salt)
    except InvalidRequest:
        _blame_a_tool(tools, cache_salt)
        raise


def _blame_a_tool(tools: ToolUse, cache_salt: bytes) -> None:
    for name in tools.callable:
        try:
            json_grammar(tools.schema(name), cache_salt)
        except InvalidRequest as error:
            raise InvalidRequest(f"tools has {name!r}, whose {error}") from None


class _Rules:
    """In llguidance's Lark. Its lexer takes the longest match and never backs up, which shapes them."""

    def __init__(self, shape: ReplyShape) -> None:
        self._shape, self._form = shape, shape.form
        self._rules = {"TEXT": "/(?s:.*)/"}
        self._tokens: dict[str, int] = {}

    def checked(self, answer: str, cache_salt: bytes) -> str:
        start, thought = "answer", self._shape.thought
        if thought != "none":
            rest = f"{self._text_until(END_OF_THOUGHT, 'TEXT')} {json.dumps(AFTER_THOUGHT)}"
            start = f"{rest} answer" if thought == "open" else f"({self._tag(THOUGHT)} {rest})? answer"
        name = "tools" if self._shape.may_call else "the constraint"
        return composed_grammar(name, start, self._rules | {"answer": answer}, self._tokens, cache_salt)

    def calls_or_answer(self, tools: ToolUse, schema: object) -> str:
        form, rules = self._form, self._rules
        for number, name in enumerate(tools.callable):
            rules[f"arguments_{number}"] = json_rule(tools.schema(name))
        # Beside a schema, a call must fall into the same lexemes as any JSON.
        each = (
            f'{_quoted(name)} ", " {_quoted(form.key)} ": " arguments_{number}'
            for number, name in enumerate(tools.callable)
        )
        rules["named"] = f'": " ({" | ".join(each)}) "}}"'
        rules["object"] = f'"{{" {_quoted("name")} named'
        if form.end_tag:
            rules["tagged"] = rf'"\n" object "\n" {self._tag(form.end_tag)}'
            first = later = f"{self._tag(form.tag)} tagged"
        else:
            later = "object"
            first = f"{self._tag(form.tag)}? object" if form.tag in self._shape.tag_ids else later
        more = f" ({json.dumps(form.separator)} {later})*" if tools.parallel and form.separator else ""
        if tools.required:
            return first + more
        if schema is not None:
            rules["structured"] = json_rule(self._apart_from_calls(read_schema(schema)))
            return f"structured | {first}{more}"
        return f"FREE | {self._first_after_free_text()}{more}"

    def _first_after_free_text(self) -> str:
        """Free text cannot begin as anything else does, or the lexer would take all of that for text."""
        form, ids = self._form, self._shape.tag_ids
        others = [] if form.end_tag else [*form.openings]
        others += [THOUGHT] if self._shape.thought == "optional" and THOUGHT not in ids else []
        self._rules["FREE"] = rf"TEXT & ~(/[ \n]*/ {_any_of(others)} TEXT)" if others else "TEXT"
        if form.end_tag:
            return f"{self._text_until(form.tag, 'FREE')} tagged"
        self._rules["OPENING"] = rf"/[ \n]{{0,2}}/ {_any_of(form.openings)}"
        return f"{self._tag(form.tag)}? OPENING named" if form.tag in ids else "OPENING named"

    def _apart_from_calls(self, schema: dict[str, Any]) -> dict[str, Any]:
        """Where no tag marks a call, an answer that looked like one would be taken for one."""
        key, named = self._form.key, schema.get("properties", {})
        if self._form.end_tag or not isinstance(named, dict):
            return schema
        if key in named and "name" in named:
            raise InvalidRequest(f"json_schema has 'name' and {key!r}, as this model's calls do; rename one")
        return schema | {"properties": named if key in named else named | {key: False}}

    def _tag(self, tag: str) -> str:
        if (id := self._shape.tag_ids.get(tag)) is None:
            return json.dumps(tag)
        self._tokens[f"token_{id}"] = id
        return f"token_{id}"

    def _text_until(self, tag: str, text: str) -> str:
        if tag in self._shape.tag_ids:
            return f"{text} {self._tag(tag)}"
        name = f"{text.lower()}_and_tag"
        self._rules[f"{name}[lazy]"] = f"{text} {self._tag(tag)}"
        return name


def _quoted(name: str) -> str:
    return json.dumps(f'"{name}"')


def _any_of(texts: Sequence[str]) -> str:
    return f"({' | '.join(map(json.dumps, texts))})"
