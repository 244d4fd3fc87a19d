"""Turns tokens into text as they arrive, without splitting a character."""

import codecs
from collections.abc import Iterable

from omnihal.models.tokenizer import Tokenizer


class Detokenizer:
    """Holds at most the bytes of one character, so its cost is the same for every token."""

    def __init__(
        self, tokenizer: Tokenizer | None, verbatim: bool = False, silent: frozenset[int] | None = None
    ) -> None:
        """Some tokenizers drop the space that a text starts with. `verbatim` keeps it.

        `silent` are the ids that add no text. By default they are the special tokens.
        """
        self._silent = tokenizer.special_ids if tokenizer and silent is None else silent or frozenset()
        self._tokenizer, self._first = tokenizer, not verbatim
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def add(self, ids: Iterable[int], last: bool) -> str:
        return self._decoder.decode(b"".join(map(self._bytes, ids)), last)

    def _bytes(self, id: int) -> bytes:
        tokenizer = self._tokenizer
        if tokenizer is None or id in self._silent:
            return b""
        data = tokenizer.token_bytes(id)
        if self._first and data:
            self._first = False
            if "\ufffd" not in (opening := tokenizer.decode([id])):
                return opening.encode()
        return data
