"""Turns a reply's tokens into its text as they arrive, and ends that text before a stop string."""

import re
from collections.abc import Sequence

from omnihal.models.detokenizer import Detokenizer
from omnihal.models.text.reply_parser import ReplyParser
from omnihal.models.text.reply_shape import ReplyShape
from omnihal.models.text.stop_strings import StopStrings, StrippingStopStrings
from omnihal.models.tokenizer import Tokenizer

# Lone surrogates, which no decoded text holds. One stands for each special token that a stop string names.
_MARKERS = [chr(code) for code in range(0xD800, 0xE000)]
_ANY_MARKER = re.compile("[\ud800-\udfff]")


class ReplyText:
    def __init__(
        self,
        tokenizer: Tokenizer | None,
        stop_ids: frozenset[int],
        stops: tuple[str, ...],
        min_tokens: int,
        verbatim: bool,
        strips: bool,
        skips_special: bool,
        shape: ReplyShape | None,
    ) -> None:
        """No stop string ends within the first `min_tokens`. `strips` drops whitespace at the text's ends.

        With a `shape`, the text is only the answer, and so no stop string cuts a thought or a call.
        """
        self.has_stop_strings = bool(stops)
        detokenizer = Detokenizer(tokenizer, verbatim, None if skips_special else frozenset())
        self.parser = ReplyParser(shape, detokenizer) if shape else None
        self._detokenizer = self.parser or detokenizer
        self._stop_ids, self._min_tokens, self._tokens = stop_ids, min_tokens, 0
        self._markers: dict[int, str] = {}
        if tokenizer and stops and skips_special:
            stops += self._with_markers(tokenizer, stops)
        self._stops = StrippingStopStrings(stops) if strips else StopStrings(stops)

    @property
    def stopped(self) -> bool:
        """Whether a stop string has ended the text."""
        return self._stops.matched

    def add(self, ids: Sequence[int], last: bool) -> str:
        """The text that is now known to be part of the reply."""
        self._tokens += len(ids)
        shown = ids[:-1] if ids[-1] in self._stop_ids else ids
        if not self._markers:
            text = self._detokenizer.add(shown, last)
            return self._stops.add(text, last, self._tokens > self._min_tokens)
        text = "".join(self._detokenizer.add([id], False) + self._markers.get(id, "") for id in shown)
        text += self._detokenizer.add([], last)
        return _ANY_MARKER.sub("", self._stops.add(text, last, may_match=self._tokens > self._min_tokens))

    def _with_markers(self, tokenizer: Tokenizer, stops: tuple[str, ...]) -> tuple[str, ...]:
        """Special tokens add no text, so a stop string that names one is also matched with its marker."""
        named = {name for stop in stops for name in tokenizer.special.findall(stop)}
        ids = {
            name: id for id in tokenizer.special_ids if (name := tokenizer.token_bytes(id).decode()) in named
        }
        markers = dict(zip(ids, _MARKERS, strict=False))
        self._markers = {ids[name]: marker for name, marker in markers.items()}
        marked = (tokenizer.special.sub(lambda name: markers.get(name[0], name[0]), stop) for stop in stops)
        return tuple(stop for stop in marked if stop not in stops)
