"""A picture's size as people write it."""

import re


def parse_size(text: str) -> tuple[int, int] | None:
    """(width, height), or None unless `text` is WIDTHxHEIGHT."""
    sides = re.fullmatch(r"([0-9]{1,9})[xX×]([0-9]{1,9})", text)
    return (int(sides[1]), int(sides[2])) if sides else None
