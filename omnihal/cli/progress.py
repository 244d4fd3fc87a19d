"""What a command says on standard error. Its line of progress is shown only on a terminal."""

import logging
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from rich.console import Console
from rich.text import Text

if TYPE_CHECKING:
    from omnihal.model import Model

FIRST_STEP = "Starting (kernels compile at their first use)"


def where(model: "Model") -> str:
    return f"simulated {model.device}" if model.simulated else model.device


@contextmanager
def progress(message: str | None = None) -> Iterator[Callable[[str], None]]:
    """Gives a function that changes the message. Until there is one, a download may draw its own bars."""
    status = Console(stderr=True).status("")
    # Under the line, sys.stderr is rich's proxy, which prints above it and may deny being a terminal.
    terminal = sys.stderr.isatty()
    handlers = [
        handler
        for handler in logging.getLogger("omnihal").handlers
        if isinstance(handler, logging.StreamHandler) and handler.stream is sys.stderr
    ]

    def redirect_warnings() -> None:
        for handler in handlers:
            handler.setStream(sys.stderr)

    def show(message: str) -> None:
        if terminal:
            status.update(Text(message))
            status.start()
            redirect_warnings()

    try:
        if message:
            show(message)
        yield show
    finally:
        status.stop()
        redirect_warnings()
