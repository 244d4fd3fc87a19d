"""`omnihal check`."""

import shutil
import sys
from pathlib import Path
from typing import Annotated

import typer

import omnihal
from omnihal.cli.flags import DeviceFlags, JsonFlag
from omnihal.cli.progress import progress

_ONLY_HELP = "Run the checks whose names start with this prefix or glob, such as kernel/sample. Repeatable."
_EXPECTED_HELP = "A file with a check's name or a glob on each line. Those checks may fail."
_JOBS_HELP = "Child processes at once. If left out: one for each core and 2 GiB of the device, up to 16."
_CARD_HELP = "Only compile every Triton kernel for this card, such as sm_75 or gfx942. It needs no GPU."
_MODEL_HELP = "Also compare this checkpoint with the CPU, in every dtype: a folder or a Hugging Face id."
_REPORT_HELP = "Also write a report to send us, in Markdown. Names, folders and tokens are taken out of it."


def check(
    device: DeviceFlags,
    compile_for: Annotated[str | None, typer.Option(metavar="CARD", help=_CARD_HELP)] = None,
    model: Annotated[str | None, typer.Option(help=_MODEL_HELP)] = None,
    only: Annotated[list[str] | None, typer.Option(help=_ONLY_HELP)] = None,
    expected_failures: Annotated[Path | None, typer.Option(help=_EXPECTED_HELP)] = None,
    as_json: JsonFlag = False,
    junit: Annotated[Path | None, typer.Option(help="Also write JUnit XML to this file.")] = None,
    report_file: Annotated[Path | None, typer.Option("--report", help=_REPORT_HELP)] = None,
    timeout: Annotated[int, typer.Option(min=1, max=10**6, help="Seconds until a check is hung.")] = 300,
    jobs: Annotated[int | None, typer.Option(min=1, max=64, help=_JOBS_HELP)] = None,
) -> None:
    """Run the conformance kit. The exit status is 0 only if the platform conforms."""
    from omnihal.conformance import reports
    from omnihal.conformance.patterns import read_expectations
    from omnihal.conformance.results import Target
    from omnihal.conformance.runner import Plan, run_kit
    from omnihal.output_file import check_not_an_input

    if compile_for is not None and (device != DeviceFlags() or model is not None):
        raise omnihal.InvalidRequest(
            "--compile-for opens no device; leave out --device, --simulate and --model"
        )
    target = Target(**device.settings(), compile_for=compile_for, model=model)
    expected = read_expectations(expected_failures) if expected_failures else []
    if model is not None:
        _fetch(model)
    outputs = [path for path in (junit, report_file) if path]
    for path in outputs:
        check_not_an_input(path, [expected_failures, model])
    # A bad path should not wait for the run, nor an earlier report outlast one that is cut short.
    for path in outputs:
        _write(path, "")
    if junit and report_file and junit.samefile(report_file):
        raise omnihal.InvalidRequest("--junit and --report name the same file; give each its own")
    with progress(f"Opening {compile_for or target.device}") as show:
        report = run_kit(Plan(target, only or (), expected, timeout, jobs), show)
    print(
        reports.as_json(report) if as_json else reports.as_table(report, shutil.get_terminal_size().columns)
    )
    if junit:
        _write(junit, reports.as_junit(report))
    if report_file:
        name = model and (Path(model).resolve().name if Path(model).expanduser().is_dir() else model)
        _write(report_file, reports.as_markdown(report, name))
        print(f"Please read {report_file}, and send it to us.", file=sys.stderr)
    raise typer.Exit(0 if report.conforms else 1)


def _fetch(model: str) -> None:
    """Here a wrong name is a mistake and not a failed check, and a download has no time limit."""
    from omnihal.conformance.checkpoint import plan_of
    from omnihal.models.families import built_in_size

    if built_in_size(model) and "/" not in model:
        raise omnihal.InvalidRequest(f"{model} has no weights; give --model a folder or owner/name")
    plan_of(model)


def _write(path: Path, text: str) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8")
    except OSError as error:
        raise omnihal.InvalidRequest(f"cannot write {path}: {error.strerror}") from None
