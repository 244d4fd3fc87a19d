"""Ends a text before the first stop string, however the text is cut into pieces."""

from omnihal.runtime import checks
from omnihal.runtime.errors import InvalidRequest

MOST_STOPS = 64
LONGEST_STOP = 1024


def read_stops(value: object) -> tuple[str, ...]:
    stops = () if value is None else (value,) if isinstance(value, str) else value
    if not isinstance(stops, list | tuple):
        raise InvalidRequest(f"stop must be a string or a list of strings, not {type(value).__name__}")
    if len(stops) > MOST_STOPS:
        raise InvalidRequest(f"stop has {len(stops)} strings; give at most {MOST_STOPS}")
    for stop in stops:
        if not 0 < len(checks.text("each stop", stop)) <= LONGEST_STOP:
            raise InvalidRequest(f"each stop must have 1 to {LONGEST_STOP} characters, not {len(stop)}")
    return tuple(stops)


class StopStrings:
    def __init__(self, stops: tuple[str, ...]) -> None:
        self._stops, self._held = stops, ""
        self.matched = False

    def add(self, piece: str, last: bool) -> str:
        """The text that is now known to come before any match."""
        if not self._stops:
            return piece
        text = self._held + piece
        if starts := [start for stop in self._stops if (start := text.find(stop)) >= 0]:
            self.matched = True
            return text[: min(starts)]
        safe = len(text) if last else next(at for at in range(len(text) + 1) if self._opens(text[at:]))
        self._held = text[safe:]
        return text[:safe]

    def _opens(self, tail: str) -> bool:
        return any(stop.startswith(tail) for stop in self._stops)
