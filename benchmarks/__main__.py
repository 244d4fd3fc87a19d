"""`python -m benchmarks`."""

import importlib.util
import json
import signal
import sys
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Annotated

import typer
from typer import BadParameter, Option

from benchmarks.parts import PARTS
from benchmarks.runner import Budget, Runner
from benchmarks.tables import load_rows, markdown
from benchmarks.turn import Options

_NAMES = ", ".join(part.name for part in PARTS)


def main(
    out: Annotated[Path, Option(file_okay=False, help="For results.json and log.txt, or load.svg.")] = Path(
        "reports/benchmarks"
    ),
    only: Annotated[list[str] | None, Option(help=f"Repeatable, and * matches anything: {_NAMES}.")] = None,
    deadline: Annotated[float, Option(min=1, help="Seconds for the whole run.")] = 1800,
    patience: Annotated[float, Option(min=1, help="Seconds for which warm parts wait for the rest.")] = 240,
    memory: Annotated[float, Option(min=1, help="GiB of the device that parts may take together.")] = 75,
    device: Annotated[str, Option(help="cuda, or cpu with --tiny.")] = "cuda",
    tiny: Annotated[bool, Option("--tiny", help="Rehearse with tiny models.")] = False,
    source: Annotated[
        Path | None, Option("--from", exists=True, dir_okay=False, help="Only print and plot these results.")
    ] = None,
) -> None:
    """Measure omnihal and its peers, and print the tables of docs/performance.md."""
    if source:
        _report(source, out)
        return
    for pattern in only or ():
        if not any(fnmatchcase(part.name, pattern) for part in PARTS):
            raise BadParameter(f"no part is {pattern!r}; choose from: {_NAMES}", param_hint="--only")
    patterns = [*(only or ["*"]), "hardware"]  # The floors need it.
    parts = [part for part in PARTS if any(fnmatchcase(part.name, pattern) for pattern in patterns)]
    if (saved := out / "results.json").exists():
        raise BadParameter(f"{saved} holds an earlier run; choose another folder", param_hint="--out")
    out.mkdir(parents=True, exist_ok=True)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        Runner(Options(device, tiny), Budget(memory, deadline, patience), out).run(parts)
    finally:
        results = json.loads(saved.read_text())
        print(markdown(results), end="")
    sys.exit(any(part["error"] for part in results["parts"].values()))


def _report(source: Path, out: Path) -> None:
    try:
        results = json.loads(source.read_text())
        print(markdown(results), end="")
    except (ValueError, LookupError, TypeError):
        raise BadParameter("it is not the results.json of a run", param_hint="--from") from None
    if rows := load_rows(results["parts"]):
        if importlib.util.find_spec("matplotlib") is None:
            sys.exit("the plot needs matplotlib; run: pip install matplotlib")
        from benchmarks.plot import plot_load

        out.mkdir(parents=True, exist_ok=True)
        plot_load(rows, out / "load.svg")


if __name__ == "__main__":
    typer.run(main)
