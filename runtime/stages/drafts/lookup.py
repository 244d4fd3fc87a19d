"""N-gram drafts: where the text ends as an earlier passage does, it may go on as that passage did."""

from collections.abc import Iterator, Mapping
from weakref import WeakKeyDictionary

from omnihal.runtime.distributed.lockstep import Lockstep
from omnihal.runtime.execution.step import WarmUp
from omnihal.runtime.stages.autoregressive.sequence import SequenceState
from omnihal.runtime.stages.drafts.drafter import ids_from

_AT_FIRST = (0.0, 0.12, 0.25, 0.4, 0.55, 0.65, 0.75, 0.8, 0.9)
"""How often a match of each length goes on for another token. The last is for any longer one too."""
_LONGEST = len(_AT_FIRST) - 1
_LEARNING = 0.08
_MOST_SCORED = 32
"""Of the tokens that have come since a sequence was last looked at."""


class _Passages:
    """One sequence's tokens, as a string with a character for each id. Python searches that quickly."""

    def __init__(self) -> None:
        self.text = ""
        self.source = self.matched = 0
        """The `matched` tokens before `source` are also the last ones of the text."""
        self.chances = list(_AT_FIRST)

    def extend(self, ids: list[int]) -> None:
        """Each token shows whether a draft would have been right, even if none was checked."""
        if not self.text or len(ids) > _MOST_SCORED:
            self.text += "".join(map(chr, ids))
            self._search()
            return
        for token in map(chr, ids):
            goes_on = bool(self.matched) and self.text[self.source] == token
            self.chances[self.matched] += _LEARNING * (goes_on - self.chances[self.matched])
            self.text += token
            if goes_on and self.matched == _LONGEST:
                self.source += 1
            else:
                self._search()

    def _search(self) -> None:
        """Finds the latest of the longest matches."""
        text, self.matched, self.source = self.text, 0, len(self.text) - 1
        for length in range(1, min(_LONGEST, len(text) - 1) + 1):
            if (start := text.rfind(text[-length:], 0, self.source)) < 0:
                break
            self.matched, self.source = length, start + length


class Lookup:
    cost = 0.0

    def __init__(self, most: int) -> None:
        self._most = most
        self._passages: WeakKeyDictionary[SequenceState, _Passages] = WeakKeyDictionary()

    def chances(self, sequence: SequenceState, most: int) -> list[float]:
        passages = self._passages.get(sequence) or self._passages.setdefault(sequence, _Passages())
        passages.extend(ids_from(sequence, len(passages.text)))
        lengths = range(passages.matched, passages.matched + most) if passages.matched else ()
        return [passages.chances[min(length, _LONGEST)] for length in lengths]

    def prepare(self, counts: Mapping[SequenceState, int], lockstep: Lockstep) -> None:
        return None

    def guess(self, sequence: SequenceState) -> list[int]:
        """A passage that runs into the end of the text repeats."""
        passages = self._passages[sequence]
        passage = passages.text[passages.source : passages.source + self._most] if passages.matched else ""
        return list(map(ord, (passage * self._most)[: self._most]))

    def warm_ups(self) -> Iterator[WarmUp]:
        return iter(())
