"""A confined script. It converts GBNF, since nothing else bounds what llguidance's converter may spend."""

from llguidance.gbnf_to_lark import any_to_lark


def answer(grammar: str) -> str:
    return any_to_lark(grammar)
