"""Runs the CI matrix on this machine."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from ci import ROOT
from ci.matrix import ROWS, Row
from ci.runner import Runner, Status, cores, summary


def main(arguments: Sequence[str] | None = None, matrix: Sequence[Row] = ROWS) -> int:
    by_name = {row.name: row for row in matrix}
    parser = argparse.ArgumentParser(prog="python -m ci", description=__doc__)
    parser.add_argument("rows", nargs="*", help="rows that must run and pass (default: all but the opt-in)")
    parser.add_argument("--list", action="store_true", help="show the rows and their commands")
    parser.add_argument("--jobs", "-j", type=int, default=min(cores(), 4), help="rows at a time")
    parser.add_argument("--reports", type=Path, default=ROOT / "reports", help="the folder for the logs")
    options = parser.parse_args(arguments)
    if unknown := [name for name in options.rows if name not in by_name]:
        parser.error(f"unknown row {unknown[0]!r}; choose from: {', '.join(by_name)}")
    if options.jobs < 1:
        parser.error("--jobs must be at least 1")
    if options.list:
        for row in matrix:
            print(row.name + " (opt-in)" * row.opt_in, *row.commands, sep="\n    ")
        return 0
    rows = [row for row in matrix if (row.name in options.rows if options.rows else not row.opt_in)]
    names = ", ".join(row.name for row in rows)
    print(f"Running {names}; logs are in {options.reports}", flush=True)
    results = Runner(options.jobs, options.reports).run(rows)
    print(f"\n{summary(results)}")
    # One row is one job on GitHub, where a green mark must mean that it ran.
    accepted = (Status.PASSED,) if options.rows else (Status.PASSED, Status.NOT_RUN)
    return 0 if all(result.status in accepted for result in results) else 1


if __name__ == "__main__":
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit(130)
