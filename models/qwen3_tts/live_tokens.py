"""Tokenises text that arrives in pieces, to the ids that the whole text has."""

import unicodedata
from collections.abc import Callable


class LiveTokens:
    """Encodes word by word, so the ids cannot depend on where the pieces were cut."""

    def __init__(self, encode: Callable[[str], list[int]]) -> None:
        self._encode, self._held = encode, ""
        self.ids: list[int] = []

    def add(self, text: str, last: bool) -> None:
        held, start = self._held + text, 0
        if last:
            self.ids, self._held = self.ids + self._encode(held), ""
            return
        for at in range(max(len(self._held), 1), len(held)):
            if _ends_word(held[at - 1], held[at]):
                self.ids += self._encode(held[start:at])
                start = at
        self._held = held[start:]


def _ends_word(before: str, after: str) -> bool:
    """Qwen2's tokenizer never joins a letter or a digit to the space, punctuation or symbol after it."""
    composed = unicodedata.normalize("NFC", before)[-1]
    return unicodedata.category(composed)[0] in "LN" and (
        after.isspace() or unicodedata.category(after)[0] in "PS"
    )
