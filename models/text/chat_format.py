"""What a chat template says of thinking and of tools, and the prompts and replies that follow from it."""

from collections.abc import Mapping, Sequence
from typing import Any

from omnihal.models.protocols.text import Prompt, TextOptions
from omnihal.models.text.call_formats import find_format
from omnihal.models.text.chat_template import ChatTemplate
from omnihal.models.text.json_values import json_object
from omnihal.models.text.messages import Message
from omnihal.models.text.reply_shape import ReplyShape, Thought
from omnihal.models.text.tags import AFTER_THOUGHT, END_OF_THOUGHT, THOUGHT, tag_ids
from omnihal.models.text.tool_turns import fit_turns
from omnihal.models.text.tools import read_tools
from omnihal.models.tokenizer import Tokenizer
from omnihal.runtime import checks
from omnihal.runtime.errors import InvalidRequest
from omnihal.runtime.tokens import Tokens

CHAT_OPTIONS = ("tools", "think", "template_options", "continue_final_message")
_SWITCH, _EFFORT = "enable_thinking", "reasoning_effort"
_OWN_OPTIONS = ("messages", "tools", "continue_final_message", "chat_template")
_TAIL = 16
"""Tokens that hold a tag and the line ends after it, even at a byte for each."""


class ChatFormat:
    def __init__(self, template: ChatTemplate | None, tokenizer: Tokenizer) -> None:
        self.template, self._tokenizer, self._tag_ids = template, tokenizer, tag_ids(tokenizer)
        source = template.source if template else ""
        self._thinks = THOUGHT in source or END_OF_THOUGHT in source
        self._can_be_asked_to_think = self._thinks or _SWITCH in source
        self._calls = find_format(template)

    def turns(self, messages: list[Message], options: TextOptions) -> tuple[list[Message], dict[str, Any]]:
        """The messages and the variables for the template. A model that has none gets only the messages."""
        tools = read_tools(options)
        definitions = tools.definitions() if tools else []
        variables = self._variables(options)
        if definitions and self._calls.in_template:
            variables["tools"] = definitions
        if continues(options):
            if self.template is None:
                raise InvalidRequest("continue_final_message cannot be followed without a chat template")
            if messages[-1].role != "assistant" or messages[-1].tool_calls:
                raise InvalidRequest(
                    "continue_final_message must come with an assistant's text as the last message"
                )
        return fit_turns(messages, definitions, self._calls), variables

    def encode(
        self, messages: Sequence[Message], variables: Mapping[str, Any], continued: bool, max_context: int
    ) -> list[int]:
        assert self.template is not None
        turns = [message.for_template() for message in messages]
        prompt = self.template.render(turns, max_context, variables, continued)
        begins_reply = not continued and variables.get("add_generation_prompt", True)
        if (
            self._thinks and begins_reply and variables.get(_SWITCH) is False
        ):  # Some templates have no switch.
            opened = f"\n{END_OF_THOUGHT}{AFTER_THOUGHT}"
            prompt += {"none": "", "open": opened, "optional": f"{THOUGHT}\n{opened}"}[_thought_after(prompt)]
        return self.template.tokenize(prompt)

    def shape(self, prompt: Prompt, options: TextOptions, tokens: Tokens) -> ReplyShape | None:
        """Of the reply to a chat that has passed its checks. None if that can only be an answer."""
        tools, thought = (
            read_tools(options),
            self._thought(prompt, options, tokens) if self._thinks else "none",
        )
        if tools is None and thought == "none":
            return None
        return ReplyShape(thought, tools, self._calls, self._tag_ids, options.get("json_schema") is not None)

    def _thought(self, prompt: Any, options: TextOptions, tokens: Tokens) -> Thought:
        if continues(options):
            begun = prompt[-1].get("content") or ""
            return "open" if begun.rfind(THOUGHT) > begun.rfind(END_OF_THOUGHT) else "none"
        tail = b"".join(map(self._tokenizer.token_bytes, tokens.inputs[-_TAIL:, 0].tolist()))
        return _thought_after(tail.decode(errors="replace"))

    def _variables(self, options: TextOptions) -> dict[str, Any]:
        given, think = options.get("template_options"), options.get("think")
        if given is not None and not isinstance(given, Mapping):
            raise InvalidRequest(f"template_options must be a dict, not {type(given).__name__}")
        variables = json_object("template_options", given) if given else {}
        if own := [name for name in _OWN_OPTIONS if name in variables]:
            raise InvalidRequest(f"template_options cannot set {own[0]}; give it as an option of its own")
        if variables.get(_SWITCH) is not None:  # To a template, the string "false" is true.
            checks.flag(_SWITCH, variables[_SWITCH])
        if think is not None:
            if checks.flag("think", think) and not self._can_be_asked_to_think:
                raise InvalidRequest("think is true, and this model's chats have no thought; leave think out")
            if variables.get(_SWITCH) not in (None, think):
                raise InvalidRequest(f"think is {think}, and {_SWITCH} says otherwise; give one of them")
            variables[_SWITCH] = think
        asks_nothing = variables.keys() <= {_SWITCH, _EFFORT} and variables.get(_SWITCH) is False
        if self.template is None and variables and not asks_nothing:
            raise InvalidRequest("template_options cannot be followed without a chat template")
        return variables


def continues(options: TextOptions) -> bool:
    given = options.get("continue_final_message")
    return given is not None and checks.flag("continue_final_message", given)


def _thought_after(prompt: str) -> Thought:
    end = prompt.rstrip()
    return "open" if end.endswith(THOUGHT) else "none" if end.endswith(END_OF_THOUGHT) else "optional"
