"""Checks a caller's tools, and which of them the reply may call."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from omnihal.models.protocols.text import MOST_TOOLS, TextOptions
from omnihal.models.text.json_values import json_object
from omnihal.models.text.tool_schema import arguments_schema
from omnihal.runtime import checks
from omnihal.runtime.errors import InvalidRequest

_NAME = re.compile(r"[\w.:/ -]{1,128}")  # Nothing that JSON escapes, or that could be a tag.
_CHOICES = ("none", "auto", "required")


@dataclass(frozen=True)
class ToolUse:
    functions: Mapping[str, Mapping[str, Any]]
    """As the caller gave them, by name."""
    callable: tuple[str, ...]
    """Empty if `tool_choice` is none."""
    required: bool
    parallel: bool

    def definitions(self) -> list[dict[str, Any]]:
        """For the prompt. A model that may call no tool is shown none."""
        shown = [{"type": "function", "function": dict(each)} for each in self.functions.values()]
        return list(json_object("tools", {"tools": shown})["tools"]) if self.callable else []

    def schema(self, name: str) -> dict[str, Any]:
        """Of that tool's arguments."""
        return arguments_schema(self.functions[name].get("parameters"))


def read_tools(options: TextOptions) -> ToolUse | None:
    """None if there are no tools."""
    tools, choice, parallel = (
        options.get("tools"),
        options.get("tool_choice"),
        options.get("parallel_tool_calls"),
    )
    if tools is None and choice is None and parallel is None:
        return None
    functions = _functions(() if tools is None else tools)
    parallel = parallel is None or checks.flag("parallel_tool_calls", parallel)
    choice = "auto" if choice is None else choice
    if not functions:
        if choice not in ("none", "auto"):
            raise InvalidRequest(f"tool_choice is {checks.shown(choice)}, and there are no tools; give some")
        return None
    if choice in _CHOICES:
        return ToolUse(
            functions, () if choice == "none" else tuple(functions), choice == "required", parallel
        )
    name = _function(choice).get("name") if isinstance(choice, Mapping) else choice
    if not isinstance(name, str) or name not in functions:
        choices = ", ".join([*_CHOICES, *functions])
        raise InvalidRequest(f"tool_choice is {checks.shown(name or choice)}; choose from: {choices:.1000}")
    return ToolUse(functions, (name,), required=True, parallel=False)


def _functions(tools: object) -> dict[str, Mapping[str, Any]]:
    if not isinstance(tools, list | tuple) or not all(isinstance(tool, Mapping) for tool in tools):
        raise InvalidRequest("tools must be a list of dicts, each with a name, description and parameters")
    if len(tools) > MOST_TOOLS:
        raise InvalidRequest(f"tools has {len(tools)} entries; give at most {MOST_TOOLS}")
    functions: dict[str, Mapping[str, Any]] = {}
    for tool in tools:
        if (kind := tool.get("type", "function")) != "function":
            raise InvalidRequest(
                f"tools has one of the type {checks.shown(kind)}; only functions can be called"
            )
        function = _function(tool)
        if not isinstance(name := function.get("name"), str) or not _NAME.fullmatch(name):
            rule = "1 to 128 letters, digits, spaces and _ - . : /"
            raise InvalidRequest(f"tools has the name {checks.shown(name)}; a name is {rule}")
        if name in functions:
            raise InvalidRequest(f"tools has {name!r} twice; give each a name of its own")
        if "input_schema" in function or not isinstance(function.get("parameters") or {}, Mapping):
            raise InvalidRequest(f"tools has {name!r}, whose JSON schema must be a dict under 'parameters'")
        functions[name] = function
    return functions


def _function(tool: Mapping[str, Any]) -> Mapping[str, Any]:
    """With or without OpenAI's wrapper."""
    if isinstance(inner := tool.get("function"), Mapping):
        return inner
    return {key: value for key, value in tool.items() if key != "type"}
