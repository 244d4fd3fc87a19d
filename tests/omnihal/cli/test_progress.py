"""The line of progress on a terminal."""

import io
import logging
import sys

from omnihal.cli.progress import progress


class Terminal(io.StringIO):
    def isatty(self):
        return True


def test_it_follows_its_message_and_a_warning_gets_a_line_of_its_own(monkeypatch):
    terminal, log = Terminal(), logging.getLogger("omnihal")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys, "stderr", terminal)
    monkeypatch.setattr(log, "handlers", [logging.StreamHandler()])
    with progress("Loading") as show:
        show("Spoken 1 s")
        print("This draws the line at once.", file=sys.stderr)
        log.warning("cut off")
    assert "Spoken 1 s" in terminal.getvalue()
    assert "\x1b[2Kcut off\n" in terminal.getvalue()  # The line is erased first.
    assert log.handlers[0].stream is terminal
