"""Ends a text before the first stop string, however the text is cut into pieces."""

from omnihal.runtime import checks
from omnihal.runtime.errors import InvalidRequest

MOST_STOPS = 64
LONGEST_STOP = 1024
MOST_STOP_IDS = 1024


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


def read_stop_ids(value: object, vocabulary: int) -> frozenset[int]:
    if value is None:
        return frozenset()
    if not isinstance(value, list | tuple | set | frozenset):
        raise InvalidRequest(f"stop_token_ids must be a list of ids, not {type(value).__name__}")
    if len(value) > MOST_STOP_IDS:
        raise InvalidRequest(f"stop_token_ids has {len(value)} ids; give at most {MOST_STOP_IDS}")
    return frozenset(checks.integer("each of stop_token_ids", id, 0, vocabulary - 1) for id in value)


class StopStrings:
    def __init__(self, stops: tuple[str, ...]) -> None:
        self._stops, self._held = stops, ""
        self.matched = False

    def add(self, piece: str, last: bool, may_match: bool = True) -> str:
        """The text that is now known to come before any match. Unless `may_match`, none ends in `piece`."""
        if not self._stops:
            return piece
        text, searched = self._held + piece, len(self._held)
        starts = [text.find(stop, max(searched - len(stop) + 1, 0)) for stop in self._stops]
        if may_match and max(starts) >= 0:
            self.matched = True
            return text[: min(start for start in starts if start >= 0)]
        safe = len(text) if last else next(at for at in range(len(text) + 1) if self._opens(text[at:]))
        self._held = text[safe:]
        return text[:safe]

    def _opens(self, tail: str) -> bool:
        return any(stop.startswith(tail) for stop in self._stops)


class StrippingStopStrings(StopStrings):
    """Whitespace that leads the reply matches no stop string, and none is left at the reply's end."""

    def __init__(self, stops: tuple[str, ...]) -> None:
        super().__init__(stops)
        self._begun, self._spaces = False, ""

    def add(self, piece: str, last: bool, may_match: bool = True) -> str:
        if not self._begun:
            piece = piece.lstrip()
            self._begun = bool(piece)
        text = super().add(piece, last, may_match)
        if not (words := text.rstrip()):
            self._spaces += text
            return ""
        before, self._spaces = self._spaces, text[len(words) :]
        return before + words
