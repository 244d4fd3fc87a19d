"""A session's items, and the chat that a writer reads of them."""

import asyncio
import re
import reprlib
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Literal

from omnihal.server.errors import ApiError

MAX_ITEMS = 1000
MAX_CHARACTERS = 1_000_000
USUAL_PACE = 14
"""Bytes of UTF-8 that are spoken in a second. By bytes, English and Chinese are about as fast."""
_INSIDE_A_WORD = re.compile(
    r"[^\s\u2e80-\uffff]{2}"
)  # From U+2E80 on, each character is a word or a syllable.

Part = Literal[
    "input_text", "input_audio", "output_text", "output_audio", "function_call", "function_call_output"
]
Hearing = asyncio.Task[str | ApiError]
"""A transcript, or why there is none."""


@dataclass
class Voiced:
    """A text's audio, as far as it has been sent. No model says when it speaks which word."""

    text: str = ""
    seconds: float = 0
    marks: list[tuple[float, int]] = field(default_factory=lambda: [(0, 0)])
    """The second and the character at which each part of the speech has ended."""

    def note(self, seconds: float, characters: int) -> None:
        self.seconds += seconds
        if characters > self.marks[-1][1]:
            self.marks.append((self.seconds, characters))

    def heard_in(self, seconds: float) -> str:
        """Up to a whole word. Within a part, the pace is taken to be even."""
        seconds = min(seconds, self.seconds)
        since, start = max(mark for mark in self.marks if mark[0] <= seconds)
        later = [mark for mark in self.marks if mark[0] > seconds]
        part = self.text[start : later[0][1] if later else None].encode()
        pace = len(part) / (later[0][0] - since) if later else USUAL_PACE
        at = start + len(part[: int((seconds - since) * pace)].decode(errors="ignore"))
        while at and _INSIDE_A_WORD.fullmatch(self.text[at - 1 : at + 1]):
            at -= 1
        return self.text[:at].rstrip()


@dataclass(eq=False)
class Entry:
    id: str
    role: str
    part: Part
    text: str = ""
    """The words, a call's arguments, or a tool's output."""
    status: str = "completed"
    call_id: str | None = None
    name: str | None = None
    hearing: Hearing | None = None
    """Until the client has been told the transcript."""
    voiced: Voiced | None = None

    async def heard(self) -> ApiError | None:
        """Waits for `text`, if it is being transcribed. Returns why that failed, if it did."""
        if self.hearing is None:
            return None
        result = await asyncio.shield(self.hearing)
        if isinstance(result, ApiError):
            return result
        self.text = result
        return None

    def resource(self) -> dict[str, Any]:
        head = {"id": self.id, "object": "realtime.item", "status": self.status}
        if self.part == "function_call":
            return head | {
                "type": self.part,
                "call_id": self.call_id,
                "name": self.name,
                "arguments": self.text,
            }
        if self.part == "function_call_output":
            return head | {"type": self.part, "call_id": self.call_id, "output": self.text}
        part = {"type": self.part, "transcript" if "audio" in self.part else "text": self.text}
        content = (
            [] if self.status == "in_progress" else [part | {"transcript": None} if self.hearing else part]
        )
        return head | {"type": "message", "role": self.role, "content": content}


class History:
    """The oldest items go once there are too many, and a system message only when no other is left."""

    def __init__(self) -> None:
        self.entries: list[Entry] = []
        self.size = 0
        """The characters that it held at the last `trim`."""

    @property
    def last_id(self) -> str | None:
        return self.entries[-1].id if self.entries else None

    def add(self, entry: Entry) -> None:
        self.entries.append(entry)
        self.trim()

    def find(self, id: str) -> Entry:
        if entry := next((entry for entry in self.entries if entry.id == id), None):
            return entry
        message = f"the conversation has no item {reprlib.repr(id)}"
        raise ApiError(400, message, param="item_id", code="item_not_found")

    def remove(self, entries: Iterable[Entry]) -> None:
        gone = set(entries)
        self.entries = [entry for entry in self.entries if entry not in gone]
        self.trim()

    def trim(self) -> None:
        self.size = sum(map(_size, self.entries))
        while self.entries[1:] and (len(self.entries) > MAX_ITEMS or self.size > MAX_CHARACTERS):
            oldest = min(self.entries[:-1], key=lambda entry: entry.role == "system")
            self.entries.remove(oldest)
            self.size -= _size(oldest)


def _size(entry: Entry) -> int:
    return len(entry.voiced.text if entry.voiced else entry.text)


def as_messages(instructions: str, entries: Iterable[Entry]) -> list[dict[str, Any]]:
    """Neighbours of one role are joined, since many chat templates need the roles to alternate."""
    messages: list[dict[str, Any]] = [{"role": "system", "content": instructions}] if instructions else []
    for entry in entries:
        if entry.part == "function_call_output":
            messages.append({"role": "tool", "content": entry.text, "tool_call_id": entry.call_id})
        elif entry.text or entry.part == "function_call":
            if not messages or messages[-1]["role"] != entry.role:
                messages.append({"role": entry.role, "content": ""})
            if entry.part == "function_call":
                call = {"id": entry.call_id, "name": entry.name, "arguments": entry.text}
                messages[-1].setdefault("tool_calls", []).append(call)
            else:
                messages[-1]["content"] = "\n".join(filter(None, [messages[-1]["content"], entry.text]))
    return messages
