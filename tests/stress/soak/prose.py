"""Seeded words and sizes."""

from random import Random

_WORDS = (
    "the ferry leaves at nine and returns before dusk with 40 crates of pears while gulls circle over "
    "a quiet harbour where café owners mend blue nets 港口 很 安静 🌊"
)


def size(rng: Random, least: int, most: int) -> int:
    """Mostly small, and now and then near the most."""
    return round(least + (most - least) * rng.random() ** 2)


def prose(rng: Random, least: int, most: int) -> str:
    """Sentences of about that many bytes."""
    text, length = "", size(rng, least, most)
    while len(text.encode()) < length:
        text += " ".join(rng.choices(_WORDS.split(), k=rng.randint(3, 6))).capitalize() + ". "
    return text.strip()


def seed(rng: Random) -> int:
    """There are few, so that answers which differ do not merely differ by their noise."""
    return rng.randrange(3)
