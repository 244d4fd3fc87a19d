import json
import re
import subprocess
import sys

from ci import ROOT
from ci.matrix import ROWS


def plan(folder, event, runners=""):
    """Each job's runner, and the rows that are reported as not run."""
    summary = folder / "summary.md"
    # The planning job installs nothing, which `-S` imitates.
    command = [sys.executable, "-S", "-m", "ci.github", "--event", event, "--runners", runners]
    output = subprocess.check_output([*command, "--summary", summary], cwd=ROOT, text=True)
    jobs = {job["row"]: job["runner"] for job in json.loads(output.removeprefix("jobs="))}
    not_run = re.findall(r"`(.+)`: not run", summary.read_text())
    assert sorted([*jobs, *not_run]) == sorted(row.name for row in ROWS)
    return jobs, set(not_run)


def test_hardware_with_no_runner_gets_no_job(tmp_path):
    assert plan(tmp_path, "push")[1] == {
        "cuda",
        "musa",
        "musa-simulated-all",
        "interpreter-all",
        "oldest",
        "mojo",
        "reversions",
        "injection",
        "limits",
        "soak",
    }


def test_hardware_runs_on_its_own_runner(tmp_path):
    jobs, not_run = plan(tmp_path, "schedule", "cuda")
    assert (jobs["cuda"], jobs["oldest"], not_run) == (["self-hosted", "cuda"], ["ubuntu-latest"], {"musa"})


def test_a_pull_request_never_reaches_a_self_hosted_runner(tmp_path):
    assert {"cuda", "musa"} <= plan(tmp_path, "pull_request", "cuda, musa")[1]
