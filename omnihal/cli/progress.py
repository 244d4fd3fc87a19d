"""A line of progress on standard error, shown only on a terminal."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.text import Text


@contextmanager
def progress(message: str) -> Iterator[Callable[[str], None]]:
    """Gives a function that changes the message."""
    if not sys.stderr.isatty():
        yield lambda message: None
        return
    with Console(stderr=True).status(Text(message)) as status:
        yield lambda message: status.update(Text(message))
