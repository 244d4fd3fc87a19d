"""Turns the matrix into the jobs of the GitHub workflow, and lists the rows that get none."""

import argparse
import json
import re
from collections.abc import Collection
from pathlib import Path

from ci.matrix import ROWS, Row

HOSTED_RUNNER = "ubuntu-latest"


def obstacle(row: Row, event: str, runners: Collection[str]) -> str | None:
    if row.hardware and row.name not in runners:
        return f"needs a self-hosted runner labelled {row.name}, and that name in HARDWARE_RUNNERS"
    if row.hardware and event == "pull_request":
        return "pull requests do not use self-hosted runners"
    if row.opt_in and event not in ("schedule", "workflow_dispatch"):
        return "opt-in: runs weekly, or when the workflow is started by hand"
    return None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--event", required=True, help="what started the workflow")
    parser.add_argument("--runners", default="", help="the hardware rows that have a runner")
    parser.add_argument("--summary", type=Path, required=True, help="a Markdown file to append to")
    options = parser.parse_args()
    jobs = []
    with options.summary.open("a") as summary:
        for row in ROWS:
            if reason := obstacle(row, options.event, re.split(r"[\s,]+", options.runners)):
                print(f"- `{row.name}`: not run ({reason})", file=summary)
            else:
                runner = ["self-hosted", row.name] if row.hardware else [HOSTED_RUNNER]
                jobs.append({"row": row.name, "runner": runner, "hardware": row.hardware})
    print(f"jobs={json.dumps(jobs)}")


if __name__ == "__main__":
    main()
