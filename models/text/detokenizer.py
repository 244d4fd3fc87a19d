"""Turns tokens into text as they arrive, without splitting a character."""

from collections.abc import Iterable

from omnihal.models.tokenizer import Tokenizer


class Detokenizer:
    def __init__(self, tokenizer: Tokenizer | None) -> None:
        self._tokenizer = tokenizer
        self._shown: list[
            int
        ] = []  # The last piece's tokens: how a token reads can depend on the one before.
        self._held: list[int] = []

    def add(self, ids: Iterable[int], last: bool) -> str:
        """Goes token by token, so that the text does not depend on how the ids are grouped."""
        pieces = []
        for id in ids:
            self._held.append(id)
            pieces.append(self._release(unfinished=False))
        return "".join(pieces) + (self._release(unfinished=True) if last else "")

    def _release(self, unfinished: bool) -> str:
        if self._tokenizer is None:
            return ""
        text = self._tokenizer.decode(self._shown + self._held)[len(self._tokenizer.decode(self._shown)) :]
        if not unfinished and (not text or text.endswith("\ufffd")):
            return ""
        self._shown, self._held = self._held, []
        return text
