"""Refuses JSON that would be slow or too deep to parse, before it is parsed."""

from itertools import accumulate

from omnihal.server.errors import ApiError

MAX_DEPTH = 64
MAX_VALUES = 500_000
MAX_OBJECTS = 30_000  # Each is checked on the event loop, at many times the cost of a number.
MAX_DIGITS = 500  # The time to read an integer grows with the square of its length.

_SLICE = 2**18
_DIGITS = b"0123456789"
_AS_ZEROS = bytes.maketrans(_DIGITS, b"0" * len(_DIGITS))
_NOT_BRACKETS = bytes(set(range(256)) - set(b"[]{}"))


class JsonShape:
    """It takes the text in any pieces."""

    def __init__(self) -> None:
        self.values = 0
        self._in_string, self._backslash, self._digits = False, b"", b""
        self._depth = self._objects = 0

    def add(self, piece: bytes) -> None:
        if b"\0" in piece:
            raise ApiError(400, "the JSON must be in UTF-8")
        for start in range(0, len(piece), _SLICE):
            outside = self._outside_strings(piece[start : start + _SLICE])
            self._check_structure(outside)
            self._check_numbers(outside)

    def _outside_strings(self, piece: bytes) -> bytes:
        piece = (self._backslash + piece).replace(b"\\\\", b"").replace(b'\\"', b"")
        self._backslash = b"\\" if piece.endswith(b"\\") else b""
        parts = piece.split(b'"')
        outside = b"".join(parts[self._in_string :: 2])
        self._in_string ^= len(parts) % 2 == 0
        return outside

    def _check_structure(self, outside: bytes) -> None:
        brackets = outside.translate(None, _NOT_BRACKETS)
        self.values += outside.count(b",") + len(brackets) // 2
        self._objects += brackets.count(b"{")
        if self.values > MAX_VALUES or self._objects > MAX_OBJECTS:
            message = f"the JSON has more than {MAX_VALUES} values or {MAX_OBJECTS} objects; send fewer"
            raise ApiError(413, message, code="too_large")
        depths = list(accumulate((1 if each in b"[{" else -1 for each in brackets), initial=self._depth))
        self._depth = depths[-1]
        if max(depths) > MAX_DEPTH:
            raise ApiError(400, f"the JSON is nested more than {MAX_DEPTH} deep; flatten it")

    def _check_numbers(self, outside: bytes) -> None:
        zeros = self._digits + outside.translate(_AS_ZEROS)
        if b"0" * (MAX_DIGITS + 1) in zeros:
            raise ApiError(400, f"the JSON has a number of more than {MAX_DIGITS} digits; shorten it")
        self._digits = zeros[len(zeros.rstrip(b"0")) :]
