"""The items of a request's `input`, as the turns of a chat."""

import reprlib
from dataclasses import replace
from typing import Literal

from omnihal.server.errors import ApiError
from omnihal.server.schema import Items
from omnihal.server.text.fields import Fields
from omnihal.server.text.messages import Message, Part, Turn
from omnihal.server.unsupported import UNSUPPORTED

_AS_IN_A_CHAT = {"input_text": "text", "output_text": "text", "input_image": "image_url"}
_TYPES = ("message", "reasoning", "function_call", "function_call_output")


class Item(Fields):
    """It has the fields of all its types."""

    type: str = "message"
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: str | Items[Part] | None = None
    summary: Items[Part] | None = None
    call_id: str | None = None
    name: str | None = None
    arguments: str | None = None
    output: str | Items[Part] | None = None

    def turn(self, where: str, sees: bool) -> Turn:
        if self.type == "message":
            self._need(where, "role")
            return Message.model_construct(role=self.role, content=_parts(self.content)).turn(where, sees)
        if self.type == "reasoning":
            parts = self.content or self.summary or ""
            thought = parts if isinstance(parts, str) else "\n".join(part.text or "" for part in parts)
            return Turn("assistant", "", {}, reasoning=thought)
        if self.type == "function_call":
            self._need(where, "name")
            return Turn(
                "assistant",
                "",
                {},
                calls=({"id": self.call_id, "name": self.name, "arguments": self.arguments},),
            )
        if self.type == "function_call_output":
            self._need(where, "output")
            result = Message.model_construct(
                role="tool", content=_parts(self.output), tool_call_id=self.call_id
            )
            return result.turn(where, sees)
        message = f"{where} is of type {reprlib.repr(self.type)}; send whole items, of: {', '.join(_TYPES)}"
        raise ApiError(400, message, param=f"{where}.type", code=UNSUPPORTED)

    def _need(self, where: str, field: str) -> None:
        if getattr(self, field) is None:
            raise ApiError(400, f"{where} has no {field}", param=f"{where}.{field}")


def read_items(items: list[Item], sees: bool) -> list[Turn]:
    """The thought, text and calls of one reply are several items, and one turn."""
    groups: list[list[Turn]] = []
    replying = has_text = has_calls = False  # Of the last group.
    for index, item in enumerate(items):
        turn = item.turn(f"input[{index}]", sees)
        if not (replying and turn.role == "assistant" and (turn.calls or has_calls or not has_text)):
            groups.append([])
            replying, has_text, has_calls = turn.role == "assistant", False, False
        groups[-1].append(turn)
        has_text, has_calls = has_text or bool(turn.content), has_calls or bool(turn.calls)
    return [_joined(group) for group in groups]


def _joined(turns: list[Turn]) -> Turn:
    return replace(
        turns[0],
        content="".join(turn.content for turn in turns),
        reasoning="\n".join(turn.reasoning for turn in turns if turn.reasoning),
        calls=tuple(call for turn in turns for call in turn.calls),
    )


def _parts(content: str | list[Part] | None) -> str | list[Part] | None:
    if not isinstance(content, list):
        return content
    return [part.model_copy(update={"type": _AS_IN_A_CHAT.get(part.type, part.type)}) for part in content]
