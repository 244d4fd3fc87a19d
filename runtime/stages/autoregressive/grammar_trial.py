"""A confined script. It compiles a new grammar first, since nothing else bounds what llguidance may spend."""

from typing import Any

from llguidance import LLMatcher, LLParserLimits, LLTokenizer


def answer(grammar: str, limits: dict[str, Any]) -> None:
    LLMatcher(LLTokenizer("byte"), grammar, log_level=0, limits=LLParserLimits(**limits)).compute_bitmask()
