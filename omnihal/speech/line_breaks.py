"""Tells a line break that only wraps a paragraph from one that its writer meant."""

import re
from functools import cache

from spellchecker import SpellChecker

REMEMBERED = 4000
"""Characters before a break that are searched for the writer's own spelling of a compound."""

_UNSPACED = "\u2e80-\u312f\u3190-\u9fff\uf900-\ufaff\ufe30-\ufe4f\uff01-\uff9f\U00020000-\U0003ffff"
"""Chinese and Japanese, with their punctuation. Korean puts spaces between its words."""
_LETTER = rf"[^\W\d_{_UNSPACED}]"
NEXT_WORD = re.compile(rf"{_LETTER}{{1,32}}|\d{{1,2}}[.)]?|\S")
"""As much of a line as the break before it depends on, but for one more character."""

_NARROWEST_WRAP, _LONGEST_HEADING, _LAST_WORDS = 24, 48, 80
_WIDE = re.compile(f"[{_UNSPACED}]")
_SPACED_LATIN = re.compile(f"[{_UNSPACED}] [0-9A-Za-z]|[0-9A-Za-z] [{_UNSPACED}]")
_WORD = re.compile(rf"{_LETTER}+")
_LIST_ITEM = re.compile(r"(?:[-*+•]|\d{1,2}[.)]) ")
_STOP = re.compile(r"[.!?:…。！？：][\"'”’)」』]*\Z")
_MID_PHRASE = re.compile(r"(?:[,;]|\b[a-z]{1,3})\Z")
_WIDE_HEADING = re.compile(r"第.{1,6}[章节節回卷部話].{0,12}|\w{1,4}")

_CONJUNCTIONS = frozenset(["and", "or", "und", "oder", "bzw", "sowie"])
_ENDINGS = frozenset(["able", "ed", "er", "est", "ing", "less", "ment", "ness"])
"""The dictionary has these as words too."""
_HYPHENATING_LANGUAGES = ("en", "fr")


def mended(before: str, line_break: str, word: str, following: str) -> str:
    """What stands for `line_break`, which is a line end with or without a hyphen before it.

    `word` is the `NEXT_WORD`, and `following` the character after that.
    """
    line, hyphen = before.rpartition("\n")[2], line_break[:-1]
    if hyphen and line[-1:].isalnum():
        return _in_a_word(before, line[-_LAST_WORDS:], word)
    line += hyphen
    if _is_meant(line, word + following):
        return line_break
    return hyphen + _between_words(line[-_LAST_WORDS:], word)


def _is_meant(line: str, after: str) -> bool:
    """After a heading, a short sentence on a line of its own, or an item of a list."""
    stops = bool(_STOP.search(line[-_LAST_WORDS:]))
    if _LIST_ITEM.match(after) and (stops or _LIST_ITEM.match(line)):
        return True
    if len(line) > _LONGEST_HEADING or after[0].islower() or _MID_PHRASE.search(line):
        return False
    if wide := len(_WIDE.findall(line)):
        return len(line) + wide < _NARROWEST_WRAP if stops else bool(_WIDE_HEADING.fullmatch(line))
    titled = line[0].isupper() and all(word[0].isupper() for word in _WORD.findall(line) if len(word) > 3)
    shouted = (line + after).isupper() and after[:2].isalpha()
    return len(line) < _NARROWEST_WRAP or (titled and not stops and not shouted)


def _between_words(line: str, word: str) -> str:
    if re.search(r"\w(—|–|--)\Z", line):  # A dash that is set close on one side is so on the other.
        return ""
    wide = sum(bool(_WIDE.match(each)) for each in (line[-1], word))
    if wide == 2:
        return ""
    in_wide_text = wide or (_WIDE.search(line[-8:]) and not (line[-1] + word).isalpha())
    return "" if in_wide_text and not _SPACED_LATIN.search(line) else " "


def _in_a_word(before: str, line: str, tail: str) -> str:
    """Nothing where the hyphen only divides a word, as in exam-ple, and the hyphen in well-known."""
    *others, head = _WORD.findall(line) or [""]
    if not (head and line.endswith(head) and _WORD.match(tail)):
        return "-"
    if tail[0].isupper() != (len(head) > 1 and head.isupper()):  # Anglo-Saxon, NATO-led
        return "-"
    head, tail = head.lower(), tail.lower()
    if f"{head}-{tail}" in before.lower():
        return "-"
    dictionary = _dictionary_for(others)
    if dictionary is not None and head + tail in dictionary:
        return ""
    if tail in _CONJUNCTIONS:  # pre- and post-war
        return "- "
    if dictionary is None:
        return "-" if len(head) == 1 else ""
    return "-" if head in dictionary and tail in dictionary and tail not in _ENDINGS else ""


def _dictionary_for(words: list[str]) -> SpellChecker | None:
    """Of the language that most of them are in."""
    dictionaries = map(_dictionary, _HYPHENATING_LANGUAGES)
    return next((each for each in dictionaries if 3 * sum(w in each for w in words) >= 2 * len(words)), None)


@cache
def _dictionary(language: str) -> SpellChecker:
    return SpellChecker(language)
