"""Turns chat messages into token ids, through the checkpoint's template in jinja's sandbox."""

import json
import re
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment

from omnihal.models.tokenizer import Tokenizer
from omnihal.platforms.errors import describe
from omnihal.runtime.checkpoint import Checkpoint
from omnihal.runtime.errors import CheckpointError, InvalidRequest

# A lone surrogate, which no checked text holds. Put inside a special token that a user typed, it keeps
# that token apart from the template's own until both have been rendered.
_BREAK = "\ud800"


def _refuse(message: str) -> NoReturn:
    raise InvalidRequest(f"the model's chat template refuses these messages: {message}")


def _to_json(value: object, indent: int | None = None, **options: Any) -> str:
    return json.dumps(value, indent=indent, **{"ensure_ascii": False, **options})  # jinja's own escapes HTML.


class ChatTemplate:
    def __init__(self, source: str, tokens: Mapping[str, str], tokenizer: Tokenizer) -> None:
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.filters["tojson"] = _to_json
        functions = {"raise_exception": _refuse, "strftime_now": lambda form: datetime.now().strftime(form)}
        try:
            self._template = environment.from_string(source, {**tokens, **functions})
        except jinja2.TemplateError as error:
            raise CheckpointError(f"the model's chat template does not parse: {error}") from error
        self._tokenizer = tokenizer
        self._special_start = re.compile(f"(?={tokenizer.special.pattern}).", re.DOTALL)

    @staticmethod
    def load(checkpoint: Checkpoint, tokenizer: Tokenizer) -> "ChatTemplate | None":
        config = checkpoint.json("tokenizer_config.json", optional=True)
        source = config.get("chat_template")
        if checkpoint.has("chat_template.jinja"):
            source = checkpoint.text("chat_template.jinja")
        elif isinstance(source, list):
            named = (entry for entry in source if isinstance(entry, dict) and entry.get("name") == "default")
            source = next(named, {}).get("template")
        if not isinstance(source, str):
            return None
        tokens = {
            name: value.get("content", "") if isinstance(value, dict) else value
            for name, value in {**checkpoint.json("special_tokens_map.json", optional=True), **config}.items()
            if name.endswith("_token") and isinstance(value, str | dict)
        }
        return ChatTemplate(source, tokens, tokenizer)

    def encode(self, messages: Sequence[Mapping[str, str]]) -> list[int]:
        guarded = [{key: self._guard(value) for key, value in message.items()} for message in messages]
        try:
            prompt = self._template.render(messages=guarded, add_generation_prompt=True, tools=None)
        except InvalidRequest:
            raise
        except Exception as error:  # A template is a program, and can fail as any can.
            raise CheckpointError(f"the model's chat template fails: {describe(error)}") from error
        tokenizer = self._tokenizer
        if _BREAK not in prompt:
            return tokenizer.encode_markup(prompt)
        ids: list[int] = []
        for index, piece in enumerate(tokenizer.special.split(prompt)):
            ids += (
                tokenizer.encode_markup(piece) if index % 2 else tokenizer.encode(piece.replace(_BREAK, ""))
            )
        return ids

    def _guard(self, text: str) -> str:
        return self._special_start.sub(lambda match: match[0] + _BREAK, text)
