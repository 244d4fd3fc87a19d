"""A confined script. It compiles a new grammar first, since nothing else bounds what llguidance may spend."""

from llguidance import LLMatcher, LLTokenizer


def answer(grammar: str) -> None:
    LLMatcher(LLTokenizer("byte"), grammar, log_level=0).compute_bitmask()
