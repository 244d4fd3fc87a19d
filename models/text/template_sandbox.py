"""A confined script. It renders a checkpoint's chat template in jinja's sandbox, as transformers would."""

import json
from datetime import datetime
from functools import lru_cache
from typing import Any, NoReturn

from jinja2 import Template
from jinja2.sandbox import ImmutableSandboxedEnvironment


class _Refusal(Exception):
    pass


def _refuse(message: str) -> NoReturn:
    raise _Refusal(message)


def _to_json(value: object, indent: int | None = None, **options: Any) -> str:
    return json.dumps(value, indent=indent, **{"ensure_ascii": False, **options})  # jinja's own escapes HTML.


@lru_cache(maxsize=1)
def _compiled(source: str) -> Template:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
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
