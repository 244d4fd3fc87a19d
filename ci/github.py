"""Tells the GitHub workflow which jobs of the matrix to run, and lists the others in its summary."""

import argparse
import json
import re
from collections.abc import Collection
from pathlib import Path

from ci.matrix import JOBS, Job, Tier

WRITTEN_OUT = ("workflow",)
"""The workflow file defines these itself."""


def obstacle(job: Job, event: str, runners: Collection[str]) -> str | None:
    if job.hardware and job.name not in runners:
        return f"needs a self-hosted runner labelled {job.name}, and that name in HARDWARE_RUNNERS"
    if job.hardware and event == "pull_request":
        return "pull requests do not use self-hosted runners"
    if job.tier is Tier.OPT_IN and event not in ("schedule", "workflow_dispatch"):
        return "opt-in: runs weekly, or when the workflow is started by hand"
    return None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--event", required=True, help="what started the workflow")
    parser.add_argument("--runners", default="", help="the hardware jobs that have a runner")
    parser.add_argument("--summary", type=Path, required=True, help="a Markdown file to append to")
    options = parser.parse_args()
    planned = []
    with options.summary.open("a") as summary:
        for job in JOBS:
            if reason := obstacle(job, options.event, re.split(r"[\s,]+", options.runners)):
                print(f"- `{job.name}`: not run ({reason})", file=summary)
            elif job.name not in WRITTEN_OUT:
                runner = ["self-hosted", job.name] if job.hardware else [job.runner]
                planned.append(
                    {"job": job.name, "runner": runner, "hardware": job.hardware, "never_run": job.never_run}
                )
    print(f"jobs={json.dumps(planned)}")


if __name__ == "__main__":
    main()
