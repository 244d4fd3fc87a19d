"""Cuts text, whole or arriving in pieces, into parts that are spoken separately.

A part ends at the first sentence end at or past `SHORTEST` characters. If none comes by `LONGEST`, it ends
at the last of the best gaps between the two. The parts never depend on how the text was cut into pieces.
"""

import re
import unicodedata
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from enum import IntEnum

from omnihal.speech.cleaning import Cleaner

SHORTEST = 300
LONGEST = 600

_BLOCK = 512
"""How much of a long piece is taken at a time."""
_LOOKAHEAD = 8
"""How far past a gap the next letter is looked for, over quotes and dashes."""
_LOOKBACK = 32
"""How much of the text before a cut is read, which bounds a word and a grapheme."""

_STOPS = ".!?…。！？．｡"
_PAUSES = ",;:—–，、；：､"
_CLOSERS = "\"')]}”’」』｣）］】》〉〕"
_TWO_WAY_QUOTES = "“‘«»‹›"  # German closes with the marks that open in Chinese, English and French.
_MARKS = _STOPS + _PAUSES + _CLOSERS

# Chinese and Japanese put no space after a mark, so a gap may be empty.
_GAP = re.compile(rf"(?<=\S)\s+|(?<=[{re.escape(_MARKS)}])(?<!\.)(?=[^\s{re.escape(_MARKS)}])")
_LETTER = re.compile(r"[^\W_]")
_CLOSING = re.compile(rf"(?:[{re.escape(_CLOSERS + _TWO_WAY_QUOTES)}*_]|\s+[»›])*\Z")
_CLINGING = re.compile(r"[!?;:,)\]”]|[.»›]\s")
_DOTTED_WORD = re.compile(r"([\w'’]+)\.\Z")
_ORDINAL = re.compile(r"\d{1,3}|[IVX]+")
_QUOTATIVES = "とっ라하"  # They begin the particles that carry a sentence on after a quotation.
_ABBREVIATIONS = {
    "English": "mr mrs ms dr prof st mt jr sr rev gen col capt lt sgt gov sen hon messrs vs etc cf approx "
    "inc ltd co corp dept ave blvd",
    "German": "hr hrn fr frl nr str bzw ca vgl usw ggf evtl inkl zzgl sog bspw geb abs mio mrd dipl ing",
    "French": "mme mmes mlle mm mgr pr ste av bd env ex",
    "Russian": "гг ул пр просп пер им тов проф акад доц св см ср стр рис руб коп тыс млн млрд др напр обл",
    "Spanish and Portuguese": "sra sras sres srs srta dra dña ud uds vd vds lic avda pág núm ej aprox ee uu "
    "sto sta profa eng exmo exma",
    "Italian": "sig sigg dott avv arch geom rag egr gent spett ecc pag",
}
_ABBREVIATED = frozenset(" ".join(_ABBREVIATIONS.values()).split())


@dataclass(frozen=True)
class Span:
    """The next stretch of a part. One that only ends its part may be empty."""

    text: str
    ends_part: bool
    ends_text: bool
    characters: int
    """How many of the input's characters are consumed up to the end of this span."""


class _Gap(IntEnum):
    """How good a place to cut is."""

    NONE = 0
    AWKWARD = 1
    WORD = 2
    CLAUSE = 3
    DOUBTFUL_SENTENCE = 4
    SENTENCE = 5


class Splitter:
    """Gives text as soon as it is known to belong to the current part. Blank input gives nothing.

    Take all the spans of one call before the next.
    """

    def __init__(self) -> None:
        self._cleaner, self._search = Cleaner(), _Search()
        self._text, self._given = "", 0
        self._ends: list[int] = []

    def add(self, piece: str) -> Iterator[Span]:
        for start in range(0, len(piece), _BLOCK):
            more, ends = self._cleaner.add(piece[start : start + _BLOCK])
            if more:
                yield from self._spans(more, ends, complete=False)

    def finish(self) -> Iterator[Span]:
        yield from self._spans(*self._cleaner.finish(), complete=True)

    def _spans(self, more: str, ends: list[int], complete: bool) -> Iterator[Span]:
        self._text += more
        self._ends += ends
        while text := self._text:
            end, final = self._search.advance(text, complete)
            if complete and end == len(text):
                yield Span(text[self._given :], True, True, self._cleaner.count)
                return
            if final or end > self._given:
                yield Span(text[self._given : end], final, False, self._ends[end - 1])
                self._given = end
            if not final:
                return
            self._text = text[end:].lstrip()
            self._ends, self._search, self._given = self._ends[-len(self._text) :], _Search(), 0


def spans(pieces: Iterable[str]) -> Iterator[Span]:
    splitter = Splitter()
    for piece in pieces:
        yield from splitter.add(piece)
    yield from splitter.finish()


def whole_parts(text: str) -> Iterator[Span]:
    """One span for each part."""
    pieces = []
    for span in spans([text]):
        pieces.append(span.text)
        if span.ends_part:
            yield replace(span, text="".join(pieces))
            pieces = []


class _Search:
    """Looks for the end of one part, in text that grows between calls."""

    def __init__(self) -> None:
        self._from, self._best = SHORTEST, (_Gap.NONE, 0)

    def advance(self, text: str, complete: bool) -> tuple[int, bool]:
        """How much of `text` surely belongs to the part, and whether the part ends there."""
        for gap in _GAP.finditer(text, self._from):
            at, after = gap.start(), text[gap.end() : gap.end() + _LOOKAHEAD]
            if at > LONGEST:
                break
            if letter := _LETTER.search(after):
                after = after[: letter.end()]
            elif len(after) < _LOOKAHEAD:
                if complete:  # A few last marks are not worth a part.
                    break
                return self._best[1] or len(text[: min(at, LONGEST - _LOOKBACK)].rstrip()), False
            kind = _judge(text[at - _LOOKBACK : at], gap[0], after)
            if not letter:  # A ruled line stays with the words before it, since none may follow.
                kind = min(kind, _Gap.DOUBTFUL_SENTENCE)
            if kind is _Gap.SENTENCE:
                return at, True
            if kind is not _Gap.NONE:
                self._best = max(self._best, (kind, at))
            self._from = at + 1
        if len(text) > LONGEST:
            return self._best[1] or len(text[: _between_graphemes(text)].rstrip()), True
        if complete:
            return len(text), True
        return self._best[1] or len(text[: LONGEST - _LOOKBACK].rstrip()), False


def _judge(before: str, blanks: str, after: str) -> _Gap:
    """`after` runs up to the next letter or digit."""
    if blanks == "\n\n":
        return _Gap.SENTENCE
    bare = _CLOSING.sub("", before)
    mark, letter = bare[-1:] or " ", after[-1]
    if not blanks:
        wide = any(unicodedata.east_asian_width(each) in "WFH" for each in (mark, letter))
        in_number = before[-2].isdigit() and after.isdigit() and mark in ",:，．："
        if not wide or in_number or mark not in _STOPS + _PAUSES:
            return _Gap.NONE
    if _CLINGING.match(after) or _abbreviates(before, letter):
        return _Gap.AWKWARD
    if mark in _STOPS:
        goes_on = letter.islower() or (bare != before and letter in _QUOTATIVES)
        return _Gap.DOUBTFUL_SENTENCE if goes_on else _Gap.SENTENCE
    if mark in _PAUSES:
        return _Gap.CLAUSE
    return _Gap.AWKWARD if before[-1] in "«‹" else _Gap.WORD


def _abbreviates(before: str, letter: str) -> bool:
    """Whether a dot belongs to its word. In doubt it does, since a missed cut only makes a part longer."""
    if not (match := _DOTTED_WORD.search(before)):
        return False
    word = match[1]
    initial = len(word) == 1 and word.lower() != word.upper()
    numbered = len(word) <= 4 and word.isascii() and letter.isdigit()  # No. 5, Sept. 12
    return initial or numbered or word.lower() in _ABBREVIATED or bool(_ORDINAL.fullmatch(word))


def _between_graphemes(text: str) -> int:
    for at in range(LONGEST, LONGEST - _LOOKBACK, -1):
        flag_halves = re.search("[\U0001f1e6-\U0001f1ff]*\\Z", text[: at + 1])
        joined = (
            unicodedata.category(text[at]) in ("Mn", "Mc", "Me", "Cf")
            or text[at - 1] == "\u200d"
            # Hangul's vowels and finals, kana's half-width voicing, and skin tones.
            or re.match("[\u1160-\u11ff\uff9e\uff9f\U0001f3fb-\U0001f3ff]", text[at])
            or (flag_halves and flag_halves[0] and len(flag_halves[0]) % 2 == 0)
        )
        if not joined:
            return at
    return LONGEST
