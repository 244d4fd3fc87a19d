"""Turns text as editors, mail and typesetters leave it into the text that was meant.

The result never depends on how the text was cut into pieces.
"""

import re
import unicodedata

from omnihal.speech.line_breaks import NEXT_WORD, REMEMBERED, mended

_SOFT_HYPHEN = "\u00ad"
_INVISIBLE = f"{_SOFT_HYPHEN}\ufeff\u200b\u200e\u200f\u2060\x1a"
"""With the byte-order mark, zero-width blanks, marks of direction, and the end-of-file mark of DOS."""
_PLAIN = (
    dict.fromkeys(_INVISIBLE, "")
    | dict.fromkeys("\u2010\u2011", "-")
    | {ligature: unicodedata.normalize("NFKC", ligature) for ligature in "ﬀﬁﬂﬃﬄﬅﬆ"}
)
_LINE_ENDS = dict.fromkeys("\n\r\v\x85\u2028", 1) | {"\u2029": 2}
_VISIBLE = re.compile(rf"[^\s{_INVISIBLE}]")
_LINE_BREAK = re.compile(r"-?(?<!\n)\n(?!\n)|-\Z")
_DIVIDED = re.compile(rf"[-\u2010\u2011][\s{_INVISIBLE}]*?[{''.join(_LINE_ENDS)}]")


def may_divide_words(text: str) -> bool:
    """Cleaning it may then load the word lists, which takes too long for an event loop."""
    return bool(_DIVIDED.search(text))


def is_blank(text: str) -> bool:
    return not _VISIBLE.search(text)


class Cleaner:
    """Each call gives text, and where in the input each character of it ends. No text ends in a blank."""

    def __init__(self) -> None:
        self.count = 0
        """Of the input's characters."""
        self._previous = ""
        self._blanks, self._line_ends, self._hyphenated = False, 0, False
        """What has come since the last visible character."""
        self._held, self._recent = "", ""
        self._held_ends: list[int] = []

    def add(self, block: str) -> tuple[str, list[int]]:
        characters, ends = [], []
        for count, character in enumerate(block, self.count + 1):
            if plain := self._plain(character):
                characters.append(plain)
                ends += [count] * len(plain)
        self.count += len(block)
        return self._unwrapped(self._held + "".join(characters), self._held_ends + ends, last=False)

    def finish(self) -> tuple[str, list[int]]:
        return self._unwrapped(self._held, self._held_ends, last=True)

    def _plain(self, character: str) -> str:
        """Blanks wait for the next character, and then become one space, one line end or one empty line."""
        if not (plain := _PLAIN.get(character, character)):
            self._hyphenated |= character == _SOFT_HYPHEN and not self._blanks
            return ""
        if character.isspace():
            if self._previous:
                self._line_ends += _LINE_ENDS.get(character, 0) * (self._previous + character != "\r\n")
                self._blanks, self._previous = True, character
            return ""
        if self._blanks and not (self._hyphenated and self._line_ends == 1):
            plain = ("\n" * min(self._line_ends, 2) or " ") + plain
        self._previous, self._blanks, self._line_ends, self._hyphenated = character, False, 0, False
        return plain

    def _unwrapped(self, text: str, ends: list[int], last: bool) -> tuple[str, list[int]]:
        """Holds a line break, with any hyphen before it, until the word after it is whole."""
        ready, ready_ends, start, stop = "", [], 0, None
        for found in _LINE_BREAK.finditer(text):
            word = NEXT_WORD.match(text, found.end())
            if not last and (word is None or word.end() == len(text)):
                stop = found.start() - (text[found.start() - 1 : found.start()] == " ")
                break
            if word:
                ready += text[start : found.start()]
                joint = mended(self._recent + ready, found[0], word[0], text[word.end() : word.end() + 1])
                ready += joint
                ready_ends += ends[start : found.start() + len(joint)]
                start = found.end()
        ready += text[start:stop]
        self._held, self._held_ends = ("", []) if stop is None else (text[stop:], ends[stop:])
        self._recent = (self._recent + ready)[-REMEMBERED:]
        return ready, ready_ends + ends[start:stop]
