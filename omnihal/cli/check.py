"""`omnihal check`."""

import shutil
from pathlib import Path
from typing import Annotated

import typer

import omnihal
from omnihal.cli.flags import DeviceFlags, JsonFlag
from omnihal.cli.progress import progress

_ONLY_HELP = "Run the rows whose names start with this prefix or glob, such as kernel/sample. Repeatable."
_EXPECTED_HELP = "A file with a row's name or a glob on each line. Those rows may fail."
_JOBS_HELP = "Child processes at once. If left out: one for each core and 2 GiB of the device, up to 16."


def check(
    device: DeviceFlags,
    only: Annotated[list[str] | None, typer.Option(help=_ONLY_HELP)] = None,
    expected_failures: Annotated[Path | None, typer.Option(help=_EXPECTED_HELP)] = None,
    as_json: JsonFlag = False,
    junit: Annotated[Path | None, typer.Option(help="Also write JUnit XML to this file.")] = None,
    timeout: Annotated[int, typer.Option(min=1, max=10**6, help="Seconds until a row is hung.")] = 300,
    jobs: Annotated[int | None, typer.Option(min=1, max=64, help=_JOBS_HELP)] = None,
) -> None:
    """Run the conformance kit. The exit status is 0 only if the platform conforms."""
    from omnihal.conformance import reports
    from omnihal.conformance.patterns import read_expectations
    from omnihal.conformance.results import Target
    from omnihal.conformance.runner import Plan, run_kit

    target = Target(**device.settings())
    expected = read_expectations(expected_failures) if expected_failures else []
    if junit:  # A bad path should not wait for the run, nor an earlier report outlast one that is cut short.
        _write(junit, "")
    with progress(f"Opening {target.device}") as show:
        report = run_kit(Plan(target, only or (), expected, timeout, jobs), show)
    print(
        reports.as_json(report) if as_json else reports.as_table(report, shutil.get_terminal_size().columns)
    )
    if junit:
        _write(junit, reports.as_junit(report))
    raise typer.Exit(0 if report.conforms else 1)


def _write(path: Path, text: str) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8")
    except OSError as error:
        raise omnihal.InvalidRequest(f"cannot write {path}: {error.strerror}") from None
