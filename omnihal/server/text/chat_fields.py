"""The fields that shape a chat's prompt: tools, thinking and the template's variables."""

from typing import Annotated, Any

from pydantic import Field

from omnihal.models.protocols.text import MOST_TOOLS
from omnihal.server.errors import ApiError
from omnihal.server.schema import Items
from omnihal.server.text.fields import Fields

CHAT_SYNONYMS = {"template_options": "chat_template_kwargs"}


class ChatFields(Fields):
    tools: Annotated[Items[dict[str, Any]], Field(max_length=MOST_TOOLS)] | None = None
    tool_choice: str | dict[str, Any] | None = None
    parallel_tool_calls: bool | None = None
    think: bool | None = None
    enable_thinking: bool | None = None
    reasoning_effort: str | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None

    def chat_options(self) -> dict[str, Any]:
        """The library's, with None for what was left out."""
        return {
            "tools": self.tools or None,
            "tool_choice": self.tool_choice or None,
            "parallel_tool_calls": self.parallel_tool_calls,
            "think": self.think,
            "template_options": self._variables() or None,
            "continue_final_message": self.continue_final_message,
        }

    def _variables(self) -> dict[str, Any]:
        variables = dict(self.chat_template_kwargs or {})
        for name in ("enable_thinking", "reasoning_effort"):
            if (value := getattr(self, name)) in (None, ""):
                continue
            if variables.setdefault(name, value) != value:
                raise ApiError(400, f"{name} and chat_template_kwargs disagree; send one of them", param=name)
        if (effort := variables.get("reasoning_effort")) and self.think is None:
            variables.setdefault("enable_thinking", effort != "none")
        if self.add_generation_prompt is False and not self.continue_final_message:
            variables["add_generation_prompt"] = False
        return variables
