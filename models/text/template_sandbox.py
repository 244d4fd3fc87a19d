"""A confined script. It renders a checkpoint's chat template in jinja's sandbox, as transformers would."""

import json
from datetime import datetime
from functools import lru_cache
from typing import Any, NoReturn

from jinja2 import Template, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment


class _Refusal(Exception):
    pass


class _GenerationTag(Extension):
    """It marks the text that training learns from, and stays in the templates of many fine-tuned models."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


def _refuse(message: str) -> NoReturn:
    raise _Refusal(message)


def _to_json(value: object, indent: int | None = None, **options: Any) -> str:
    return json.dumps(value, indent=indent, **{"ensure_ascii": False, **options})  # jinja's own escapes HTML.


@lru_cache(maxsize=1)
def _compiled(source: str) -> Template:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
    )
    environment.filters["tojson"] = _to_json
    functions = {"raise_exception": _refuse, "strftime_now": lambda form: datetime.now().strftime(form)}
    return environment.from_string(source, functions)


def answer(source: str, variables: dict[str, Any] | None, most: int) -> dict[str, str]:
    """Gives `prompt`, cut to `most` characters, or `refusal`. With no variables, it only compiles."""
    template = _compiled(source)
    try:
        return {} if variables is None else {"prompt": template.render(variables)[:most]}
    except _Refusal as refusal:
        return {"refusal": str(refusal)[:300]}
