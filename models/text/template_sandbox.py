"""Renders a checkpoint's chat template in jinja's sandbox, as transformers would."""

import io
import itertools
import json
from collections.abc import Iterator, Mapping
from contextvars import ContextVar
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import Template, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from omnihal.runtime.errors import InvalidRequest

MOST_LOOKUPS = 1_000_000
"""Of fields and items, in one rendering. A template that goes through the whole chat for each message would
otherwise let a long chat take minutes."""

_lookups: ContextVar[Iterator[int] | None] = ContextVar("lookups", default=None)


class _Sandbox(ImmutableSandboxedEnvironment):
    def getattr(self, obj: Any, attribute: str) -> Any:
        _count_lookup()
        return super().getattr(obj, attribute)

    def getitem(self, obj: Any, argument: Any) -> Any:
        _count_lookup()
        return super().getitem(obj, argument)


def _count_lookup() -> None:
    if (lookups := _lookups.get()) and next(lookups) > MOST_LOOKUPS:
        raise InvalidRequest("the model's chat template takes too long over these messages; send fewer")


class _GenerationTag(Extension):
    """It marks the text that training learns from, and stays in the templates of many fine-tuned models."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


def _refuse(message: str) -> NoReturn:
    raise InvalidRequest(f"the model's chat template refuses these messages: {message!s:.300}")


def _to_json(value: object, indent: int | None = None, **options: Any) -> str:
    return json.dumps(value, indent=indent, **{"ensure_ascii": False, **options})  # jinja's own escapes HTML.


def compile_template(source: str) -> Template:
    sandbox = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag])
    sandbox.filters["tojson"] = _to_json
    functions = {"raise_exception": _refuse, "strftime_now": lambda form: datetime.now().strftime(form)}
    return sandbox.from_string(source, functions)


def render(template: Template, variables: Mapping[str, object], most: int) -> str:
    """Stops once it has written more than `most` characters."""
    text, token = io.StringIO(), _lookups.set(itertools.count())
    try:
        for piece in template.generate(variables):
            text.write(piece)
            if text.tell() > most:
                break
    finally:
        _lookups.reset(token)
    return text.getvalue()
