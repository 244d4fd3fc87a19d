"""Turns chat messages into token ids, through the checkpoint's template."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from omnihal.models.context import CHARACTERS_PER_TOKEN
from omnihal.models.tokenizer import Tokenizer
from omnihal.runtime.checkpoint import Checkpoint
from omnihal.runtime.confined import Confined, Raised, TooCostly
from omnihal.runtime.errors import CheckpointError, InvalidRequest

LONGEST_TEMPLATE = 2**20
"""Characters."""

# A lone surrogate, which no checked text holds. Put inside a special token that a user typed, it keeps
# that token apart from the template's own until both have been rendered.
_BREAK = "\ud800"
_FIXED_VARIABLES = {"add_generation_prompt": True, "tools": None, "documents": None}
_REMEDY = "mend it, or put another in chat_template.jinja"


class ChatTemplate:
    """A template is a program, so it runs in a confined process. That lasts until `close`."""

    def __init__(self, source: str, tokens: Mapping[str, str], tokenizer: Tokenizer) -> None:
        if not source.strip():
            raise CheckpointError(f"the model's chat template is empty; {_REMEDY}")
        if len(source) > LONGEST_TEMPLATE:
            raise CheckpointError(
                f"the model's chat template is over {LONGEST_TEMPLATE} characters; {_REMEDY}"
            )
        self._source, self._tokens, self._tokenizer = source, tokens, tokenizer
        self._special_start = re.compile(f"(?={tokenizer.special.pattern}).", re.DOTALL)
        self._sandbox = Confined(Path(__file__).with_name("template_sandbox.py"))
        self._run(None, 0, "does not parse")

    @staticmethod
    def load(checkpoint: Checkpoint, tokenizer: Tokenizer) -> "ChatTemplate | None":
        config = checkpoint.json("tokenizer_config.json", optional=True)
        source = config.get("chat_template") or None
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

    def close(self) -> None:
        self._sandbox.close()

    def encode(self, messages: Sequence[Mapping[str, str]], max_context: int) -> list[int]:
        prompt, tokenizer = self._render(messages, max_context), self._tokenizer
        if _BREAK not in prompt:
            return tokenizer.encode_markup(prompt)
        ids: list[int] = []
        for index, piece in enumerate(tokenizer.special.split(prompt)):
            ids += (
                tokenizer.encode_markup(piece) if index % 2 else tokenizer.encode(piece.replace(_BREAK, ""))
            )
        return ids

    def _render(self, messages: Sequence[Mapping[str, str]], max_context: int) -> str:
        guarded = [{key: self._guard(value) for key, value in message.items()} for message in messages]
        variables = {**self._tokens, **_FIXED_VARIABLES, "messages": guarded}
        most = CHARACTERS_PER_TOKEN * max_context
        result = self._run(variables, most + 1, "fails")
        if "refusal" in result:
            raise InvalidRequest(f"the model's chat template refuses these messages: {result['refusal']}")
        if len(prompt := result["prompt"]) > most:
            raise InvalidRequest(
                f"in the model's chat template the prompt has over {most} characters, too many for a context "
                f"of {max_context} tokens; shorten it"
            )
        if re.search("[\ud801-\udfff]", prompt):
            raise CheckpointError(f"the model's chat template writes what is not valid Unicode; {_REMEDY}")
        return prompt

    def _run(self, variables: Mapping[str, object] | None, most: int, failure: str) -> Mapping[str, str]:
        try:
            return self._sandbox(self._source, variables, most)
        except TooCostly as error:
            raise CheckpointError(f"the model's chat template {error}; {_REMEDY}") from None
        except Raised as error:
            raise CheckpointError(f"the model's chat template {failure} ({error}); {_REMEDY}") from None

    def _guard(self, text: str) -> str:
        return self._special_start.sub(lambda match: match[0] + _BREAK, text)
