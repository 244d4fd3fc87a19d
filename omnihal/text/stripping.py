"""Strips the whitespace around a reply, however the reply is cut into pieces."""

from omnihal.models.text.stop_strings import StopStrings


class StrippingStopStrings(StopStrings):
    """Whitespace that leads the reply matches no stop string, and none is left before one."""

    def __init__(self, stops: tuple[str, ...]) -> None:
        super().__init__(stops)
        self._begun, self._spaces = False, ""

    def add(self, piece: str, last: bool) -> str:
        if not self._begun:
            piece = piece.lstrip()
            self._begun = bool(piece)
        text = super().add(piece, last)
        if not (words := text.rstrip()):
            self._spaces += text
            return ""
        before, self._spaces = self._spaces, text[len(words) :]
        return before + words
