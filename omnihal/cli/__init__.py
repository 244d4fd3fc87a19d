"""The command line. Commands import the rest of omnihal when they run, so that `--help` needs no torch."""

import io
import logging
import os
import signal
import sys
from typing import Annotated

import typer

import omnihal
from omnihal.cli.batch import batch
from omnihal.cli.bench import bench
from omnihal.cli.check import check
from omnihal.cli.flags import expand_groups
from omnihal.cli.generate import generate
from omnihal.cli.image import image
from omnihal.cli.platforms import platforms
from omnihal.cli.port import port
from omnihal.cli.serve import serve
from omnihal.cli.speak import speak
from omnihal.cli.transcribe import transcribe
from omnihal.cli.vllm_line import ServeCommand
from omnihal.cli.voices import voices

MISTAKE, FAILURE, INTERRUPTED = 2, 1, 130

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
for command in (generate, speak, transcribe, image, batch, serve, platforms, check, port, bench):
    app.command(cls=ServeCommand if command is serve else None)(expand_groups(command))
app.add_typer(voices)


@app.callback(invoke_without_command=True)
def _program(
    context: typer.Context,
    version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False,
) -> None:
    """Speech, text and image inference on any accelerator."""
    if version:
        print(f"omnihal {omnihal.__version__}")
        raise typer.Exit
    if context.invoked_subcommand is None:
        print(context.get_help())


def run(arguments: list[str] | None = None) -> int:
    """Returns the exit status. A mistake or a known failure prints one line, with no traceback."""
    try:
        return int(app(arguments, prog_name="omnihal", standalone_mode=False) or 0)
    except (KeyboardInterrupt, typer.Abort):
        return INTERRUPTED
    except Exception as error:
        if hasattr(error, "format_message"):  # A usage error. Its class moves between versions of typer.
            message, status = f"{error.format_message().rstrip('.')} (see --help)", MISTAKE
        elif isinstance(error, omnihal.Error):
            mistake = isinstance(error, omnihal.InvalidRequest | omnihal.DeviceUnavailable)
            message, status = str(error), MISTAKE if mistake else FAILURE
        elif "torch._C" in sys.modules and "torch" not in sys.modules:  # A vendor's backend is broken.
            cause = f" ({error.__cause__})" if error.__cause__ else ""
            message, status = f"torch does not import: {error}{cause}", FAILURE
        elif isinstance(error, OSError):  # Standard output on a full disk, say.
            message, status = str(error), FAILURE
        else:
            raise
        print(f"omnihal: {message}", file=sys.stderr)
        return status


def _unwind(number: int, frame: object) -> None:
    """Ends a command as Ctrl-C does, so that it removes its unfinished file and gives the cursor back."""
    if not isinstance(sys.exc_info()[1], SystemExit):  # `timeout` and a closing terminal signal twice.
        raise SystemExit(128 + number)


def main() -> None:
    signal.signal(signal.SIGTERM, _unwind)
    # Windows has no SIGHUP, and nohup has it ignored.
    if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) is signal.SIG_DFL:
        # A command that has its own way to stop, as the server does, then takes that way for both.
        signal.signal(signal.SIGHUP, lambda *_: signal.raise_signal(signal.SIGTERM))
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors == "strict":
        sys.stdout.reconfigure(errors="replace")  # Not every locale can spell a voice's name.
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("omnihal: %(message)s"))
    logging.getLogger("omnihal").addHandler(handler)
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    sys.exit(run())
