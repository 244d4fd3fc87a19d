"""Takes a reply apart as it arrives: its thought, its answer and its calls.

It reads a token at a time, so the result does not depend on how the stream is cut. Once a call has begun
the grammar has fixed its layout, and only the end of its arguments must be found.
"""

import re
import secrets
from collections.abc import Iterable

from omnihal.models.detokenizer import Detokenizer
from omnihal.models.protocols.text import Parts, ToolCall
from omnihal.models.text.reply_shape import ReplyShape
from omnihal.models.text.tags import AFTER_THOUGHT, END_OF_THOUGHT, THOUGHT

_HEAD = re.compile(r'"name": "([^"]+)", "\w+": ')
_NO_TOKEN = -1


class ReplyParser:
    """Stands in for its detokenizer, and gives only the answer. The other parts wait for `take`.

    Each state is a method, which takes a token's id and text. What it cannot place yet, it keeps in `_held`.
    """

    def __init__(self, shape: ReplyShape, detokenizer: Detokenizer) -> None:
        self._shape, self._detokenizer, self._tag_ids = shape, detokenizer, shape.tag_ids
        states = {"none": self._before_answer, "optional": self._before_thought, "open": self._in_thought}
        self._state = states[shape.thought]
        self._held = self._answer = self._thought = self._gap = ""
        self._thought_tokens = 0
        self._has_thought = self._ended = self._only_answer_is_left = False
        self._arguments: _Arguments | None = None
        self._finished: list[ToolCall] = []
        self._pieces: list[ToolCall] = []

    def add(self, ids: Iterable[int], last: bool) -> str:
        if self._only_answer_is_left:
            return self._detokenizer.add(ids, last)
        for id in ids:
            self._state(id, self._detokenizer.add((id,), False))
        if last:
            self._ended = True
            self._state(_NO_TOKEN, self._detokenizer.add((), True))
        answer, self._answer = self._answer, ""
        return answer

    def take(self) -> Parts:
        """All that has come since the last call."""
        thought = None if self._shape.thought == "none" else self._thought
        tokens, self._thought, self._thought_tokens = self._thought_tokens, "", 0
        if self._shape.tools is None:
            return thought, tokens, None, None
        if self._arguments:
            self._pieces += self._arguments.take()
        finished, pieces, self._finished, self._pieces = self._finished, self._pieces, [], []
        return thought, tokens, finished, pieces

    def _before_thought(self, id: int, text: str) -> None:
        text, self._held = self._held + text, ""
        is_spelt = THOUGHT not in self._tag_ids
        if id == self._tag_ids.get(THOUGHT) or (is_spelt and text.startswith(THOUGHT)):
            self._state = self._in_thought
            self._state(id, text.removeprefix(THOUGHT))
        elif is_spelt and THOUGHT.startswith(text) and not self._ended:
            self._held = text
        else:
            self._state = self._before_answer
            self._state(id, text)

    def _in_thought(self, id: int, text: str) -> None:
        self._thought_tokens += id != _NO_TOKEN
        before, after = self._up_to(END_OF_THOUGHT, id, text)
        if not self._has_thought:
            before = before.lstrip("\n")
            self._has_thought = bool(before)
        self._thought += before
        if after is not None:
            self._state, self._gap = self._before_answer, AFTER_THOUGHT
            self._state(_NO_TOKEN, after)

    def _before_answer(self, id: int, text: str) -> None:
        while self._gap and text:
            self._gap, text = (self._gap[1:], text[1:]) if text[0] == self._gap[0] else ("", text)
        tools, form = self._shape.tools, self._shape.form
        text, self._held = self._held + text, ""
        if tools and tools.callable and (tools.required or id == self._tag_ids.get(form.tag)):
            self._state = self._before_arguments
        elif not text:
            return
        elif not (tools and tools.callable):
            self._state = self._in_answer
        elif form.end_tag and not self._shape.has_schema:
            self._state = self._in_text_before_calls
        else:
            starts = (form.tag,) if form.end_tag else tuple(h for n in tools.callable for h in form.heads(n))
            if (begun := text.lstrip(" \n")).startswith(starts):
                self._state = self._before_arguments
            elif not self._ended and any(start.startswith(begun) for start in starts):
                self._held = text
                return
            else:
                self._state = self._in_answer
        self._state(id, text)

    def _in_answer(self, id: int, text: str) -> None:
        self._only_answer_is_left = True
        self._answer += text

    def _in_text_before_calls(self, id: int, text: str) -> None:
        before, after = self._up_to(self._shape.form.tag, id, text)
        self._answer += before
        if after is not None:
            self._state = self._before_arguments
            self._state(_NO_TOKEN, after)

    def _before_arguments(self, id: int, text: str) -> None:
        self._held += text
        if head := _HEAD.search(self._held):
            text, self._held = self._held[head.end() :], ""
            self._state, self._arguments = self._in_arguments, _Arguments(head[1])
            self._state(id, text)

    def _in_arguments(self, id: int, text: str) -> None:
        assert self._arguments is not None
        if (after := self._arguments.add(text)) is not None:
            self._pieces += self._arguments.take()
            self._finished.append(self._arguments.whole())
            self._state, self._arguments = self._before_arguments, None
            self._state(id, after)

    def _up_to(self, tag: str, id: int, text: str) -> tuple[str, str | None]:
        """The text before the tag, less the line ends next to it. Once the tag has come, what follows."""
        tag_id = self._tag_ids.get(tag)
        text, self._held = self._held + text, ""
        if id == tag_id:
            return text.removesuffix(tag).rstrip("\n"), ""
        safe = text
        if tag_id is None:
            before, found, after = text.partition(tag)
            if found:
                return before.rstrip("\n"), after
            if (start := text.rfind(tag[0])) >= 0 and tag.startswith(text[start:]):
                safe = text[:start]
        if self._ended:
            return text, None
        safe = safe.rstrip("\n")
        self._held = text[len(safe) :]
        return safe, None


class _Arguments:
    """One call's JSON object, up to the brace that closes it."""

    def __init__(self, name: str) -> None:
        self._id, self._name = f"chatcmpl-tool-{secrets.token_hex(8)}", name
        self._texts: list[str] = []
        self._taken = self._depth = 0
        self._in_string = self._escaped = False

    def add(self, text: str) -> str | None:
        """Once the object has ended, what follows it."""
        for length, character in enumerate(text, 1):
            if self._in_string:
                self._in_string = self._escaped or character != '"'
                self._escaped = not self._escaped and character == "\\"
            elif character == '"':
                self._in_string = True
            elif character in "{}":
                self._depth += 1 if character == "{" else -1
                if not self._depth:
                    self._texts.append(text[:length])
                    return text[length:]
        self._texts.append(text)
        return None

    def take(self) -> list[ToolCall]:
        new, self._taken = self._texts[self._taken :], len(self._texts)
        return [ToolCall(self._id, self._name, "".join(new))] if new else []

    def whole(self) -> ToolCall:
        return ToolCall(self._id, self._name, "".join(self._texts))
