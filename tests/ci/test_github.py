import json
import re
import subprocess
import sys

from ci import ROOT
from ci.github import WRITTEN_OUT
from ci.matrix import JOBS

HARDWARE = {"cuda", "musa", "rocm", "xpu", "mps", "npu", "generic"}


def plan(folder, event, runners=""):
    """Each job's runner, and the jobs that are reported as not run."""
    summary = folder / "summary.md"
    # The planning job installs nothing, which `-S` imitates.
    command = [sys.executable, "-S", "-m", "ci.github", "--event", event, "--runners", runners]
    output = subprocess.check_output([*command, "--summary", summary], cwd=ROOT, text=True)
    jobs = {job["job"]: job["runner"] for job in json.loads(output.removeprefix("jobs="))}
    not_run = re.findall(r"`(.+)`: not run", summary.read_text())
    assert sorted([*jobs, *not_run, *WRITTEN_OUT]) == sorted(job.name for job in JOBS)
    return jobs, set(not_run)


def test_hardware_with_no_runner_is_not_run(tmp_path):
    assert plan(tmp_path, "push")[1] == {
        *HARDWARE,
        "npu-source",
        "other-systems",
        "musa-simulated-all",
        "interpreter-all",
        "oldest",
        "frameworks",
        "ranks",
        "draft-model",
        "oracles",
        "mojo",
        "injection",
        "limits",
        "soak",
    }


def test_hardware_runs_on_its_own_runner(tmp_path):
    jobs, not_run = plan(tmp_path, "schedule", "cuda")
    assert (jobs["cuda"], jobs["oldest"]) == (["self-hosted", "cuda"], ["ubuntu-latest"])
    assert not_run == HARDWARE - {"cuda"}


def test_macos_and_windows_have_hosted_runners(tmp_path):
    jobs, _ = plan(tmp_path, "pull_request")
    runners = [jobs[name] for name in ("macos-cpu", "macos-mps", "windows-cpu")]
    assert runners == [["macos-latest"], ["macos-latest"], ["windows-latest"]]


def test_a_pull_request_never_reaches_a_self_hosted_runner(tmp_path):
    assert {"cuda", "musa"} <= plan(tmp_path, "pull_request", "cuda, musa")[1]
