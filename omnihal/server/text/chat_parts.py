"""A thought and calls to tools, as a chat's message and its deltas hold them."""

from omnihal.server.text.reply import Json
from omnihal.text.results import TextChunk, ToolCall


class ChatParts:
    """Of one choice."""

    def __init__(self, shows_reasoning: bool, tool_was_named: bool) -> None:
        self._shows_reasoning, self._tool_was_named = shows_reasoning, tool_was_named
        self._begun: list[str] = []
        self._has_called = False

    def message(self, reply: TextChunk) -> Json:
        """What a whole reply has beside its text. A call that was cut short is left out."""
        message: Json = {}
        if self._shows_reasoning and reply.reasoning is not None:
            message["reasoning"] = reply.reasoning or None
        if reply.tool_calls:
            self._has_called = True
            calls = [_call(call, call.arguments) for call in reply.tool_calls]
            message |= {"content": reply.text or None, "tool_calls": calls}
        return message

    def deltas(self, chunk: TextChunk) -> list[Json]:
        """Each part has its own, in the order of the reply."""
        deltas: list[Json] = (
            [{"reasoning": chunk.reasoning}] if chunk.reasoning and self._shows_reasoning else []
        )
        if chunk.text:
            deltas.append({"content": chunk.text})
        for piece in chunk.partial_calls or ():
            if piece.id not in self._begun[-1:]:
                deltas.append({"tool_calls": [{"index": len(self._begun)} | _call(piece, "")]})
                self._begun.append(piece.id)
            if piece.arguments:
                more = {"index": len(self._begun) - 1, "function": {"arguments": piece.arguments}}
                deltas.append({"tool_calls": [more]})
        self._has_called |= bool(chunk.tool_calls)
        return deltas

    def finish_reason(self, reason: str | None) -> str | None:
        """As from OpenAI, the call to a named tool ends with `stop`."""
        return "tool_calls" if reason == "stop" and self._has_called and not self._tool_was_named else reason


def _call(call: ToolCall, arguments: str) -> Json:
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": arguments}}
