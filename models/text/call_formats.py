"""How a model writes a call to a tool, found by having its chat template write one."""

import re
from dataclasses import dataclass, replace

from omnihal.models.protocols.text import ToolCall
from omnihal.models.text.chat_template import ChatTemplate
from omnihal.models.text.messages import Message
from omnihal.models.text.tags import CALL, END_OF_CALL, PYTHON_TAG
from omnihal.runtime.errors import InvalidRequest

_TOOL = {"name": "probe", "description": "A trial.", "parameters": {"type": "object", "properties": {}}}
_WRITTEN = r'\{\s*"name":\s*"called",\s*"%s":\s*\{'


@dataclass(frozen=True)
class CallFormat:
    """A call is `{"name": NAME, KEY: ARGUMENTS}`."""

    key: str
    tag: str = ""
    """It may open the calls."""
    end_tag: str = ""
    """With one, each call stands between the tags, after any text. With none, calls are the whole reply."""
    separator: str = ""
    """Between two calls. With none, a reply has one."""
    openings: tuple[str, ...] = ('{"name"',)
    """How a call's JSON may begin."""
    in_template: bool = True
    """The template writes tools, calls and results. Otherwise they go into the messages' text."""
    one_a_turn: bool = False
    """The template refuses a message with two calls."""

    def heads(self, name: str) -> list[str]:
        """All that may stand in a call's JSON before its arguments."""
        return [f'{opening}: "{name}", "{self.key}": ' for opening in self.openings]


HERMES = CallFormat("arguments", CALL, END_OF_CALL, "\n")
LLAMA = CallFormat("parameters", PYTHON_TAG, "", "; ", ('{"name"', '{"type": "function", "name"'))
PLAIN = CallFormat("arguments", in_template=False)


def find_format(template: ChatTemplate | None) -> CallFormat:
    if template is None or "probe" not in (written := _trial(template, calls=1)):
        return PLAIN
    for form, before in ((HERMES, rf"{CALL}\s*"), (LLAMA, "")):
        if re.search(before + _WRITTEN % form.key, written):
            return replace(
                form, one_a_turn=len(re.findall(_WRITTEN % form.key, _trial(template, calls=2))) < 2
            )
    return PLAIN


def _trial(template: ChatTemplate, calls: int) -> str:
    made = [ToolCall(f"call0000{number}", "called", '{"a": 1}') for number in range(calls)]
    results = [Message("tool", "Done.", call_id=call.id, name=call.name) for call in made]
    chat = [Message("user", "Go."), Message("assistant", "", tool_calls=made), *results]
    tools = [{"type": "function", "function": _TOOL}]
    try:
        return template.render([message.for_template() for message in chat], 4096, {"tools": tools})
    except InvalidRequest:
        return ""
