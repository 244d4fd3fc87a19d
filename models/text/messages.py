"""Checks a caller's chat messages, and gives each its images."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from omnihal.models.context import check_characters
from omnihal.runtime import checks
from omnihal.runtime.errors import InvalidRequest

Prompt = str | Sequence[Mapping[str, Any]] | Sequence[int]

MOST_MESSAGES = 10_000


class Message(NamedTuple):
    role: str
    content: str
    images: Sequence[object]


def read_messages(prompt: str | Sequence[object], images: object, max_context: int) -> list[Message]:
    """A string is one turn of the user's."""
    turns = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    if len(turns) > MOST_MESSAGES:
        raise InvalidRequest(f"the prompt has {len(turns)} messages; the most is {MOST_MESSAGES}")
    messages, characters = [], 0
    for turn in turns:
        messages.append(message := _message(turn))
        characters += len(message.role) + len(message.content)
        check_characters("the prompt", characters, max_context)
    return _with_images(messages, listed(images))


def listed(images: object) -> Sequence[object]:
    """One image may stand for a list of one."""
    return () if images is None else images if isinstance(images, list | tuple) else [images]


def _message(turn: object) -> Message:
    if not isinstance(turn, Mapping) or set(turn) - {"images"} != {"role", "content"}:
        raise InvalidRequest(
            "each chat message must be a dict with just 'role' and 'content', or 'images' too"
        )
    role, content = (checks.text(f"a message's {key}", turn[key]) for key in ("role", "content"))
    return Message(role, content, listed(turn.get("images")))


def _with_images(messages: list[Message], images: Sequence[object]) -> list[Message]:
    """They join the user's last turn."""
    if images:
        last = max((index for index, m in enumerate(messages) if m.role.lower() == "user"), default=None)
        if last is None:
            raise InvalidRequest("images belong to the user's last message, and there is none")
        messages[last] = messages[last]._replace(images=[*messages[last].images, *images])
    return messages
