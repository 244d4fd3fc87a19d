"""What is fed, and the cases that it is fed."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

from ci import ROOT

SPEECH = ROOT / "tests/data/qwen3-tts/checkpoints"
IMAGE = ROOT / "tests/data/sensenova-u1/tiny-u1.5"
MIB = 2**20

Attempt = Callable[[], str | None]
"""Gives the refusal, or None if the input was accepted. Any exception is a fault."""


class Case(NamedTuple):
    input: str
    says: str
    """A regular expression that the refusal must hold."""
    arguments: Callable[[], dict[str, Any]]
    """For the subject's `prepare`. They may be large, so they are made only when their turn comes."""


class Subject:
    """It lives in a process of its own, which a fault may end."""

    title: ClassVar[str]
    cases: ClassVar[Sequence[Case]]

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.pid = os.getpid()
        """Of the process that is capped and measured, with its children."""

    def prepare(self, **arguments: Any) -> Attempt:
        """Does the sender's share of the work, which is not measured."""
        raise NotImplementedError

    def sample(self) -> object:
        """The result of an ordinary request, which must stay the same."""
        raise NotImplementedError
