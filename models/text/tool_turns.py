"""Puts a chat's calls and their results in the form that a model's template takes."""

import json
import re
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any

from omnihal.models.text.call_formats import CallFormat
from omnihal.models.text.messages import Message
from omnihal.models.text.tags import TAGS

_DESCRIPTION = """You can call these functions:
{tools}

To call one, reply with only this JSON: {{"name": <its name>, "arguments": <an object of its arguments>}}"""
_AFTER_A_RESULT = "Now answer my question in words, unless you need another function."
"""Otherwise a small model makes the same call again."""
_START_OF_A_TAG = re.compile(f"(?={'|'.join(TAGS)})<")


def fit_turns(messages: list[Message], tools: Sequence[dict[str, Any]], form: CallFormat) -> list[Message]:
    if any(message.tool_calls or message.role == "tool" for message in messages):
        one_a_turn = form.one_a_turn or not form.in_template
        messages = [turn for exchange in _exchanges(messages) for turn in _ordered(exchange, one_a_turn)]
        if not form.in_template:
            messages = [_as_text(message, form) for message in messages]
    return _with_description(messages, tools) if tools and not form.in_template else messages


def _exchanges(messages: list[Message]) -> list[list[Message]]:
    """Each message, with the results that follow it."""
    exchanges: list[list[Message]] = []
    for are_results, group in groupby(messages, lambda message: message.role == "tool"):
        if are_results and exchanges:
            exchanges[-1] += group
        else:
            exchanges += ([message] for message in group)
    return exchanges


def _ordered(exchange: list[Message], one_a_turn: bool) -> Iterator[Message]:
    """No id reaches the model, so only its place tells which call a result is for."""
    asking, *results = exchange
    calls = asking.tool_calls
    places = {call.id: place for place, call in enumerate(calls) if call.id}
    results.sort(key=lambda result: places.get(result.call_id, len(calls)))
    results = [
        result._replace(name=calls[places[result.call_id]].name) if result.call_id in places else result
        for result in results
    ]
    if one_a_turn:
        for place, call in enumerate(calls[:-1]):
            yield asking._replace(tool_calls=[call])
            asking = Message(asking.role, "", tool_calls=calls[place + 1 :])
            if results and (results[0].call_id == call.id or results[0].call_id not in places):
                yield results.pop(0)
    yield asking
    yield from results


def _as_text(message: Message, form: CallFormat) -> Message:
    if message.role == "tool":
        return Message(
            "user", f"{message.name or 'The function'} returned: {message.content}\n\n{_AFTER_A_RESULT}"
        )
    calls = [_without_tags(f"{form.heads(call.name)[0]}{call.arguments}}}") for call in message.tool_calls]
    return message._replace(content="\n".join(filter(None, [message.content, *calls])), tool_calls=())


def _with_description(messages: list[Message], tools: Sequence[dict[str, Any]]) -> list[Message]:
    """It joins the first message, since some templates take no system message."""
    listed = _without_tags("\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools))
    description, first = _DESCRIPTION.format(tools=listed), messages[0]
    parts = (first.content, description) if first.role == "system" else (description, first.content)
    return [first._replace(content="\n\n".join(parts)), *messages[1:]]


def _without_tags(json_text: str) -> str:
    """The same JSON. It goes into a system or assistant message, where a tag would count as one."""
    return _START_OF_A_TAG.sub(r"\\u003c", json_text)
