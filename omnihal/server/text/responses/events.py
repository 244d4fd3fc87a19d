"""Builds a response from a reply's chunks, and says each change to it as an event."""

import time
import uuid
from collections.abc import Iterator
from dataclasses import dataclass, field

from omnihal.server.text.reply import Json
from omnihal.text.results import TextChunk

_STREAMS = {
    "reasoning": "response.reasoning_text",
    "message": "response.output_text",
    "function_call": "response.function_call_arguments",
}
_PREFIXES = {"reasoning": "rs", "message": "msg", "function_call": "fc"}


@dataclass
class _Item:
    type: str
    index: int
    call_id: str
    name: str
    status: str = "in_progress"
    texts: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.id = f"{_PREFIXES[self.type]}_{uuid.uuid4().hex}"
        self.is_call = self.type == "function_call"
        self.place: Json = {"item_id": self.id, "output_index": self.index}
        if not self.is_call:
            self.place["content_index"] = 0
        self.no_logprobs: Json = {"logprobs": []} if self.type == "message" else {}

    def part(self) -> Json:
        text = "".join(self.texts)
        if self.type == "reasoning":
            return {"type": "reasoning_text", "text": text}
        return {"type": "output_text", "text": text, "annotations": [], "logprobs": []}

    def json(self) -> Json:
        item = {"id": self.id, "type": self.type, "status": self.status}
        if self.is_call:
            return item | {"call_id": self.call_id, "name": self.name, "arguments": "".join(self.texts)}
        own: Json = {"summary": []} if self.type == "reasoning" else {"role": "assistant"}
        return item | own | {"content": [] if self.status == "in_progress" else [self.part()]}


class ResponseBuilder:
    def __init__(self, model: str, echoed: Json) -> None:
        head = {"id": f"resp_{uuid.uuid4().hex}", "object": "response", "created_at": int(time.time())}
        self._head = head | {"model": model} | echoed
        self._status = "in_progress"
        self._items: list[_Item] = []
        self._open: _Item | None = None
        self._finished_calls: set[str] = set()
        self._last: TextChunk | None = None
        self._tokens = self._reasoning_tokens = 0

    def opening(self) -> Iterator[Json]:
        for name in ("response.created", "response.in_progress"):
            yield {"type": name, "response": self.response()}

    def add(self, chunk: TextChunk) -> Iterator[Json]:
        self._last = chunk
        self._tokens += len(chunk.token_ids)
        self._reasoning_tokens += chunk.reasoning_tokens
        self._finished_calls.update(call.id for call in chunk.tool_calls or ())
        if chunk.reasoning:
            yield from self._write("reasoning", chunk.reasoning)
        if chunk.text:
            yield from self._write("message", chunk.text)
        for piece in chunk.partial_calls or ():
            yield from self._write("function_call", piece.arguments, piece.id, piece.name)
        if chunk.finish_reason:
            self._status = "completed" if chunk.finish_reason == "stop" else "incomplete"
            # Agents ask again after a response that has neither a message nor a call.
            if self._status == "completed" and all(item.type == "reasoning" for item in self._items):
                yield from self._write("message", "")
            yield from self._close(self._status)
            yield {"type": f"response.{self._status}", "response": self.response()}

    def failed(self, message: str) -> Json:
        error = {"code": "server_error", "message": message}
        return {"type": "response.failed", "response": self.response() | {"status": "failed", "error": error}}

    def response(self) -> Json:
        """A call that was cut short is left out, since a client would run it."""
        output = [item.json() for item in self._items if not item.is_call or item.status == "completed"]
        cut = {"reason": "max_output_tokens"} if self._status == "incomplete" else None
        state = {"status": self._status, "error": None, "incomplete_details": cut}
        return self._head | state | {"output": output, "usage": self._usage()}

    def _usage(self) -> Json | None:
        if (last := self._last) is None:
            return None
        return {
            "input_tokens": last.prompt_tokens,
            "input_tokens_details": {"cached_tokens": last.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": self._tokens,
            "output_tokens_details": {"reasoning_tokens": self._reasoning_tokens},
            "total_tokens": last.prompt_tokens + self._tokens,
        }

    def _write(self, type: str, text: str, call_id: str = "", name: str = "") -> Iterator[Json]:
        item = self._open
        if item is None or item.type != type or item.call_id != call_id:
            yield from self._close("completed")
            item = self._open = _Item(type, len(self._items), call_id, name)
            self._items.append(item)
            yield {"type": "response.output_item.added", "output_index": item.index, "item": item.json()}
            if not item.is_call:
                yield {"type": "response.content_part.added", **item.place, "part": item.part()}
        if text:
            item.texts.append(text)
            yield {"type": f"{_STREAMS[type]}.delta", **item.place, "delta": text, **item.no_logprobs}

    def _close(self, status: str) -> Iterator[Json]:
        if (item := self._open) is None:
            return
        self._open, done = None, {"type": f"{_STREAMS[item.type]}.done", **item.place}
        if item.is_call:
            item.status = "completed" if item.call_id in self._finished_calls else "incomplete"
            if item.status == "incomplete":
                return
            yield done | {"name": item.name, "arguments": "".join(item.texts)}
        else:
            item.status = status
            yield done | {"text": "".join(item.texts), **item.no_logprobs}
            yield {"type": "response.content_part.done", **item.place, "part": item.part()}
        yield {"type": "response.output_item.done", "output_index": item.index, "item": item.json()}
