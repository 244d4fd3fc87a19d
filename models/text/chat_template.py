"""Turns chat messages into token ids, through the checkpoint's template."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from jinja2 import TemplateSyntaxError

from omnihal.models.context import CHARACTERS_PER_TOKEN
from omnihal.models.text.tags import TAGS
from omnihal.models.text.template_sandbox import compile_template, render
from omnihal.models.tokenizer import Tokenizer
from omnihal.platforms.errors import describe
from omnihal.runtime.errors import CheckpointError, InvalidRequest
from omnihal.runtime.loading.checkpoint import Checkpoint

# A lone surrogate, which no checked text holds. Put inside a special token that a user typed, it keeps
# that token apart from the template's own until both have been rendered.
_BREAK = "\ud800"
_CUT = "\ud801 "
"""Marks the end of a message that is to be continued. Its space shows whether the template trims it."""
_DEFAULT_VARIABLES = {"add_generation_prompt": True, "tools": None, "documents": None}
_REMEDY = "mend it, or put another in chat_template.jinja"


class ChatTemplate:
    def __init__(self, source: str, tokens: Mapping[str, str], tokenizer: Tokenizer) -> None:
        if not source.strip():
            raise CheckpointError(f"the model's chat template is empty; {_REMEDY}")
        try:
            self._template = compile_template(source)
        except TemplateSyntaxError as error:
            raise CheckpointError(f"the model's chat template does not parse ({error}); {_REMEDY}") from None
        self.source, self._tokens, self._tokenizer = source, tokens, tokenizer
        tags = "|".join(TAGS)
        self._special_or_tag = re.compile(f"(?={tokenizer.special.pattern}|{tags}).", re.DOTALL)
        self._special = re.compile(f"(?={tokenizer.special.pattern})(?!{tags}).", re.DOTALL)

    @staticmethod
    def load(checkpoint: Checkpoint, tokenizer: Tokenizer) -> "ChatTemplate | None":
        config = checkpoint.json("tokenizer_config.json", optional=True)
        source = config.get("chat_template") or None
        if checkpoint.has("chat_template.jinja"):
            source = checkpoint.text("chat_template.jinja")
        elif isinstance(source, list):
            named = (entry for entry in source if isinstance(entry, dict) and entry.get("name") == "default")
            if (source := next(named, {}).get("template")) is None:
                raise CheckpointError(
                    "tokenizer_config.json has several chat templates, and none is named default; put the "
                    "one to use in chat_template.jinja"
                )
        if not isinstance(source, str):
            return None
        return ChatTemplate(source, tokenizer.named_tokens, tokenizer)

    def encode(self, messages: Sequence[Mapping[str, Any]], max_context: int) -> list[int]:
        return self.tokenize(self.render(messages, max_context, {}))

    def tokenize(self, rendered: str) -> list[int]:
        tokenizer = self._tokenizer
        if _BREAK not in rendered:
            return tokenizer.encode_markup(rendered)
        return tokenizer.encode_pieces(
            [each.replace(_BREAK, "") for each in tokenizer.special.split(rendered)]
        )

    def render(
        self,
        messages: Sequence[Mapping[str, Any]],
        max_context: int,
        variables: Mapping[str, Any],
        continued: bool = False,
    ) -> str:
        """For `tokenize`. If `continued`, it ends with the last message's text."""
        guarded = [self._guarded_message(message) for message in messages]
        variables = {**self._tokens, **_DEFAULT_VARIABLES, **self._guarded(variables), "messages": guarded}
        if not continued:
            return self._render(variables, max_context)
        guarded[-1]["content"] += _CUT
        prompt, cut, rest = self._render(
            {**variables, "add_generation_prompt": False}, max_context
        ).rpartition(_CUT[0])
        if not cut or cut in prompt:
            raise InvalidRequest(
                "the model's chat template rewrites the last message, which cannot be continued"
            )
        return prompt if rest.startswith(" ") else prompt.rstrip()

    def _render(self, variables: Mapping[str, Any], max_context: int) -> str:
        most = CHARACTERS_PER_TOKEN * max_context
        try:
            prompt = render(self._template, variables, most)
        except InvalidRequest:
            raise
        except Exception as error:  # A template can raise whatever Python's operators do.
            raise CheckpointError(
                f"the model's chat template fails ({describe(error):.300}); {_REMEDY}"
            ) from None
        if len(prompt) > most:
            raise InvalidRequest(
                f"in the model's chat template the prompt has over {most} characters, too many for a context "
                f"of {max_context} tokens; shorten it"
            )
        return prompt

    def _guarded_message(self, message: Mapping[str, Any]) -> dict[str, Any]:
        """Tags count in the program's own messages and in the model's, where templates look for a thought."""
        own = message.get("role") in ("system", "assistant")
        return {
            key: self._special.sub(_broken, value) if own and key == "content" else self._guarded(value)
            for key, value in message.items()
        }

    def _guarded(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._special_or_tag.sub(_broken, value)
        if isinstance(value, list):
            return [self._guarded(each) for each in value]
        if isinstance(value, dict):
            return {self._guarded(key): self._guarded(each) for key, each in value.items()}
        return value


def _broken(start: re.Match[str]) -> str:
    return start[0] + _BREAK
