"""Checks a caller's chat messages, and gives each its images."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from omnihal.models.context import check_characters
from omnihal.models.protocols.text import MOST_MESSAGES, ToolCall
from omnihal.models.text.json_values import json_object
from omnihal.runtime import checks
from omnihal.runtime.errors import InvalidRequest

_LONGEST_CALL = 2**22
_KEYS = ("role", "content", "images", "reasoning", "reasoning_content", "tool_calls", "tool_call_id", "name")


class Message(NamedTuple):
    role: str
    content: str
    images: Sequence[object] = ()
    reasoning: str = ""
    tool_calls: Sequence[ToolCall] = ()
    call_id: str = ""
    name: str = ""

    def for_template(self) -> dict[str, Any]:
        """Templates ask whether a key is there, so an empty one is left out."""
        message: dict[str, Any] = {"role": self.role, "content": self.content}
        if self.reasoning:
            message["reasoning_content"] = message["reasoning"] = self.reasoning
        if self.tool_calls:
            message["tool_calls"] = [
                {
                    "id": c.id,
                    "type": "function",
                    "function": {"name": c.name, "arguments": json.loads(c.arguments)},
                }
                for c in self.tool_calls
            ]
        if self.call_id:
            message["tool_call_id"] = self.call_id
        if self.name:
            message["name"] = self.name
        return message


def read_messages(prompt: str | Sequence[object], images: object, max_context: int) -> list[Message]:
    """A string is one turn of the user's."""
    turns = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    if len(turns) > MOST_MESSAGES:
        raise InvalidRequest(f"the prompt has {len(turns)} messages; the most is {MOST_MESSAGES}")
    messages, characters = [], 0
    for turn in turns:
        messages.append(message := _message(turn))
        characters += len(message.role) + len(message.content) + len(message.reasoning)
        characters += sum(len(call.name) + len(call.arguments) for call in message.tool_calls)
        check_characters("the prompt", characters, max_context)
    return _with_images(messages, listed(images))


def listed(images: object) -> Sequence[object]:
    """One image may stand for a list of one."""
    return () if images is None else images if isinstance(images, list | tuple) else [images]


def _message(turn: object) -> Message:
    keys = set(turn) if isinstance(turn, Mapping) else set()
    if not isinstance(turn, Mapping) or not {"role"} < keys <= set(_KEYS):
        raise InvalidRequest(
            f"each chat message must be a dict with 'role' and 'content', and any of: {', '.join(_KEYS[2:])}"
        )
    role, content, calls = (
        checks.text("a message's role", turn["role"]),
        turn.get("content"),
        turn.get("tool_calls"),
    )
    content = checks.text("a message's content", "" if content is None and calls else content)
    if len(turn) == 2 and not calls:
        return Message(role, content)
    if calls and (role != "assistant" or not isinstance(calls, list | tuple)):
        raise InvalidRequest("a message's tool_calls must be a list, and the message an assistant's")
    reasoning, older, call_id, name = (
        checks.text(f"a message's {key}", turn.get(key) or "")
        for key in ("reasoning", "reasoning_content", "tool_call_id", "name")
    )
    made = [_call(call) for call in calls or ()]
    return Message(role, content, listed(turn.get("images")), reasoning or older, made, call_id, name)


def _call(given: object) -> ToolCall:
    """A result's own `ToolCall`, or a dict with or without OpenAI's wrapper."""
    call = vars(given) if isinstance(given, ToolCall) else given
    function = call.get("function", call) if isinstance(call, Mapping) else None
    if not isinstance(call, Mapping) or not isinstance(function, Mapping):
        raise InvalidRequest("a message's tool_calls must each be a ToolCall, or a dict with its fields")
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):
        try:
            arguments = json.loads(arguments)
        except (ValueError, RecursionError):  # A call that was cut short must not end the chat.
            arguments = {}
    arguments = json_object(
        "a message's arguments", arguments if isinstance(arguments, Mapping) else {}, _LONGEST_CALL
    )
    return ToolCall(
        checks.text("a message's call id", call.get("id") or ""),
        checks.text("a message's function name", function.get("name")),
        json.dumps(arguments, ensure_ascii=False),
    )


def _with_images(messages: list[Message], images: Sequence[object]) -> list[Message]:
    """They join the user's last turn."""
    if images:
        last = max((index for index, m in enumerate(messages) if m.role.lower() == "user"), default=None)
        if last is None:
            raise InvalidRequest("images belong to the user's last message, and there is none")
        messages[last] = messages[last]._replace(images=[*messages[last].images, *images])
    return messages
