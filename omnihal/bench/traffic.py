"""When the requests of a load arrive, and what they say."""

import itertools
import random
import secrets
from collections.abc import Iterator

_NAMES = ("Maria", "Daniel", "Priya", "Thomas", "Amara", "Kenji", "Sofia", "Oliver")
_GOODS = ("books", "lamps", "garden tools", "coffee cups", "winter coats", "bicycle parts")
_PLACES = ("harbour", "warehouse", "airport", "post office", "station", "workshop")
_DAYS = ("Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday")
_NUMBERS, _STRIDE = 900_000, 556_231  # Coprime, so no number comes twice.


def arrivals(rate: float, seed: int, count: int | None, seconds: float | None) -> list[float]:
    """A Poisson process, in seconds from the start. It ends at `count` or `seconds`, whichever is first."""
    draw = random.Random(seed)
    times = itertools.accumulate(draw.expovariate(rate) for _ in itertools.count())
    within = itertools.takewhile(lambda time: seconds is None or time < seconds, times)
    return list(itertools.islice(within, count))


def texts(seed: int) -> Iterator[str]:
    """Sentences of about twenty words.

    The number that opens each is not seeded: a second run must not find the first in the server's cache.
    """
    draw = random.Random(seed)
    for number in itertools.count(secrets.randbelow(_NUMBERS), _STRIDE):
        name, goods, place, day = (draw.choice(words) for words in (_NAMES, _GOODS, _PLACES, _DAYS))
        yield (
            f"Order {100_000 + number % _NUMBERS}, a box of {goods} for {name}, "
            f"has left the {place} and should arrive on {day} before noon."
        )
