"""Fails each allocation, capture, copy and collective of a short run on the simulator, one at a time."""

import argparse
import os
import sys
import tempfile
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from tests.stress.injection.points import KINDS, Point, first_and_last
from tests.stress.injection.runs import LONG, RUNS, Run, write_models
from tests.stress.injection.sweep import OUTCOMES, WRONG, Sweep

THINNED = """
Where fewer points are tried than there are, they are every collective, and the first and the last of each
other kind at each distinct call stack within runtime/. --all tries them all."""


def _row(run: str, kind: str, *figures: object) -> str:
    return f"{run:14} {kind:18}" + "".join(f"{figure:>13}" for figure in figures)


def _chosen(points: Sequence[Point], run: Run, options: argparse.Namespace) -> Sequence[Point]:
    if options.point:
        return [point for point in points if point.number in options.point]
    if options.middle:
        by_kind = ([point for point in points if point.kind == kind] for kind in KINDS)
        return [each[len(each) // 2] for each in by_kind if each]
    return first_and_last(points) if options.quick or (run.name in LONG and not options.all) else points


def _sweep(run: Run, models: Path, options: argparse.Namespace) -> Counter[str]:
    """Prints the run's rows, and gives their sum."""
    sweep = Sweep(run, models)
    points = [point for point in sweep.points if options.kind in point.kind]
    counts = {kind: Counter(points=sum(point.kind == kind for point in points)) for kind in KINDS}
    for point, verdict in sweep.verdicts(_chosen(points, run, options), options.jobs):
        counts[point.kind].update(["tried", verdict.outcome])
        for problem in verdict.problems:
            print(f"{run.name} --point {point.number} ({point.kind}): {problem}", file=sys.stderr)
    for kind, count in counts.items():
        if count["points"]:
            print(_row(run.name, kind, *(count[name] for name in ("points", "tried", *OUTCOMES))), flush=True)
    return sum(counts.values(), Counter())


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m ci.injection", description=__doc__)
    parser.add_argument("runs", nargs="*", metavar="RUN", help=f"default: all of {', '.join(RUNS)}")
    parser.add_argument("--kind", default="", help="only the kinds whose names hold this text")
    parser.add_argument("--jobs", type=int, default=os.cpu_count() or 1, help="points at once")
    how = parser.add_mutually_exclusive_group()
    how.add_argument("--all", action="store_true", help=f"every point, even of {', '.join(LONG)}")
    how.add_argument("--quick", action="store_true", help="thin out every run, as those are by default")
    how.add_argument("--middle", action="store_true", help="only the middle point of each kind")
    how.add_argument("--point", type=int, nargs="+", help="only the points of these numbers")
    options = parser.parse_args(arguments)
    if unknown := [name for name in options.runs if name not in RUNS]:
        parser.error(f"unknown run {unknown[0]!r}; choose from: {', '.join(RUNS)}")
    if options.jobs < 1:
        parser.error("--jobs must be at least 1")

    columns = ("points", "tried", *OUTCOMES)
    print(_row("run", "kind", *columns), flush=True)
    with tempfile.TemporaryDirectory() as folder:
        write_models(Path(folder))
        total = sum((_sweep(RUNS[name], Path(folder), options) for name in options.runs or RUNS), Counter())
    print(_row("total", "", *(total[name] for name in columns)))
    if total["tried"] < total["points"] and not (options.point or options.middle):
        print(THINNED)
    return 1 if total[WRONG] or not total["tried"] else 0


if __name__ == "__main__":
    sys.exit(main())
