"""Runs the CI matrix on this machine."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from ci import ROOT
from ci.matrix import JOBS, Job, Tier
from ci.runner import Runner, Status, cores, summary


def main(arguments: Sequence[str] | None = None, matrix: Sequence[Job] = JOBS) -> int:
    by_name = {job.name: job for job in matrix}
    parser = argparse.ArgumentParser(prog="python -m ci", description=__doc__)
    parser.add_argument("names", nargs="*", help="jobs that must run and pass (default: all but the opt-in)")
    parser.set_defaults(tiers=(Tier.QUICK, Tier.REST))
    for flag, tier, which in (("--quick", Tier.QUICK, "only"), ("--rest", Tier.REST, "leave out")):
        help = f"unless jobs are named, {which} those of `make test`"
        parser.add_argument(flag, dest="tiers", action="store_const", const=(tier,), help=help)
    parser.add_argument("--list", action="store_true", help="show the jobs and their commands")
    parser.add_argument("--jobs", "-j", type=int, default=min(cores(), 4), help="jobs at a time")
    parser.add_argument("--reports", type=Path, default=ROOT / "reports", help="the folder for the logs")
    options = parser.parse_args(arguments)
    if unknown := [name for name in options.names if name not in by_name]:
        parser.error(f"unknown job {unknown[0]!r}; choose from: {', '.join(by_name)}")
    if options.jobs < 1:
        parser.error("--jobs must be at least 1")
    if options.list:
        for job in matrix:
            print(f"{job.name} ({job.tier.value})", *job.commands, sep="\n    ")
        return 0
    jobs = [
        job for job in matrix if (job.name in options.names if options.names else job.tier in options.tiers)
    ]
    names = ", ".join(job.name for job in jobs)
    print(f"Running {names}; logs are in {options.reports}", flush=True)
    results = Runner(options.jobs, options.reports).run(jobs)
    print(f"\n{summary(results)}")
    # GitHub runs each job by name, and there a green mark must mean that it ran.
    accepted = (Status.PASSED,) if options.names else (Status.PASSED, Status.NOT_RUN)
    return 0 if all(result.status in accepted for result in results) else 1


if __name__ == "__main__":
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit(130)
