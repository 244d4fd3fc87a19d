"""The record of fast paths that failed and gave way to slower ones."""

import functools
import logging
from dataclasses import dataclass

from omnihal.platforms.errors import FallbackRefused

log = logging.getLogger("omnihal")


@functools.cache
def warn_once(message: str) -> None:
    """For a slower path that comes from the machine's set-up. It is no failure, so `strict` allows it."""
    log.warning("%s", message)


@dataclass(frozen=True)
class Fallback:
    subject: str
    cause: str

    def __str__(self) -> str:
        return f"{self.subject}: {self.cause}"


class Fallbacks:
    """Logs each subject's failure once and keeps it for the statistics, or raises when strict."""

    def __init__(self, strict: bool = False) -> None:
        self._strict = strict
        self._by_subject: dict[str, Fallback] = {}

    def report(self, subject: str, cause: str) -> None:
        fallback = Fallback(subject, cause)
        if self._strict:
            raise FallbackRefused(f"{fallback} (strict is set, so there is no fallback)")
        if subject not in self._by_subject:
            self._by_subject[subject] = fallback
            log.warning("falling back from %s", fallback)

    def all(self) -> tuple[Fallback, ...]:
        return tuple(self._by_subject.values())
