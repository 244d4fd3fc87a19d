"""A line of progress on standard error, shown only on a terminal."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.text import Text

FIRST_STEP = "Starting (kernels compile at their first use)"


@contextmanager
def progress(message: str | None = None) -> Iterator[Callable[[str], None]]:
    """Gives a function that changes the message. Until there is one, a download may draw its own bars."""
    status = Console(stderr=True).status("")

    def show(message: str) -> None:
        if sys.stderr.isatty():
            status.update(Text(message))
            status.start()

    try:
        if message:
            show(message)
        yield show
    finally:
        status.stop()
