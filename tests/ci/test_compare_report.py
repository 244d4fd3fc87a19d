"""What the reports of `make compare` and `make report` say, and what they keep to themselves."""

import subprocess
import sys
from dataclasses import replace

import pytest

from ci import ROOT
from ci.compare import device
from ci.compare.__main__ import main
from ci.compare.cases import Case
from ci.compare.checkpoint import judge_sides, run_side
from ci.compare.environments import fetch_source
from ci.compare.probe import Device
from ci.compare.report import Report, Status
from ci.compare.side import OFFICIAL, OURS, Side
from ci.compare.steps import StepFailed, Steps
from omnihal.conformance.privacy import scrub


@pytest.fixture
def steps(tmp_path):
    return Steps(tmp_path, "a run", 60)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('File "/home/ada/env/lib/site-packages/torch/nn/x.py", line 3', 'File ".../torch/nn/x.py", line 3'),
        ("cannot write /home/ada", "cannot write ~"),
        ("/Users/grace and /home/ada/my clips/x.wav", "~ and ~/my clips/x.wav"),
        ("in /mnt/acme/grace/model: no", "in .../model: no"),
        ("PYTHONPATH=/mnt/acme/a:/mnt/grace/b", "PYTHONPATH=.../a:.../b"),
        (f"{ROOT}/ci/x.py:3 and pytest-of-ada on lab-7", "ci/x.py:3 and pytest-of-[name] on [name]"),
        (
            "adapter aten/sort/float32, 3 GB/s, aten/*/float16",
            "adapter aten/sort/float32, 3 GB/s, aten/*/float16",
        ),
        (f"hf_{'a' * 30} Bearer abc open-sesame", "[secret] [secret] [secret]"),
        ("https://ada:pw@pypi.acme.example/simple", "[url]"),
        ("https://huggingface.co/a/b?sig=1", "https://huggingface.co/a/b"),
    ],
)
def test_a_report_names_nobody(monkeypatch, text, expected):
    for name, value in {"HOME": "/home/ada", "LOGNAME": "ada", "ACME_TOKEN": "open-sesame"}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr("socket.gethostname", lambda: "lab-7.acme.example")
    assert scrub(text) == expected
    assert expected in Report(text, facts={}).markdown()


@pytest.mark.parametrize(
    ("statuses", "agrees"),
    [
        ([Status.PASSED, Status.NOT_RUN, Status.NOT_JUDGED], True),
        ([Status.PASSED, Status.DIFFERS], False),
        ([Status.PASSED, Status.FAILED], False),
        ([Status.NOT_JUDGED], False),
    ],
)
def test_agreement_needs_a_pass_and_no_fault(statuses, agrees):
    report = Report("", facts={})
    for status in statuses:
        report.add("step", status, "")
    assert report.agrees == agrees == ("NO AGREEMENT" not in report.markdown())


CRASHING_SIDE = """
import contextlib, os, sys
from ci.compare.side import Side

def run(case):
    if case.name == "dies":
        os.kill(os.getpid(), 9)
    return {"prompt_ids": [1 // (case.name != "raises")], "fallbacks": ""}

Side.load(sys.argv[1]).run_cases(lambda side: contextlib.nullcontext(run))
"""


def test_the_cases_after_a_crash_still_run(steps):
    requests = [Case(name, "generate", "", {}) for name in ("dies", "raises", "works")]
    mine, report = Side(OURS, "text", "", "cpu", False, "float32", str(steps.work), requests), Report("")
    for side in (mine, theirs := replace(mine, name=OFFICIAL)):
        run_side(side, [sys.executable, "-c", CRASHING_SIDE], {}, steps, report)
    judge_sides(mine, theirs, steps.folder, report)
    found = {finding.name: finding for finding in report.findings}
    assert "signal 9" in found["omnihal, from dies on"].detail
    assert found["dies: official"].status is Status.FAILED
    assert "ZeroDivisionError" in found["raises: omnihal"].detail
    assert found["works: prompt"].status is Status.PASSED


def test_a_step_that_hangs_is_stopped(tmp_path):
    with pytest.raises(StepFailed, match=r"stopped after 0\.1 s"):
        Steps(tmp_path, "a run", 0.1).run("hang", [sys.executable, "-c", "import signal; signal.pause()"])


def junit(path, *outcomes):
    cases = "".join(f'<testcase name="test_{n}">{outcome}</testcase>' for n, outcome in enumerate(outcomes))
    path.write_text(f"<testsuites><testsuite>{cases}</testsuite></testsuites>")


def test_a_device_report_outlives_its_steps_and_says_what_was_simulated(tmp_path, monkeypatch, capsys):
    skip, commands = '<skipped message="it needs two devices"/>', []

    def run(self, step, command, variables):
        commands.append(command)
        if step == "omnihal check":
            raise StepFailed(step, "killed by signal 11", "the last words")
        if step in device.TESTS:
            outcomes = {
                "speech goldens": ["", "<failure>codes differ</failure>"],
                "image goldens": ["", skip],
            }
            junit(self.work / f"{step}.xml", *outcomes.get(step, [skip]))
        return "output"

    monkeypatch.setattr(Device, "find", lambda *_: Device("musa", "a card", True, True, 0, "bfloat16"))
    monkeypatch.setattr(Steps, "run", run)
    assert main(["device", "--device", "musa", "--simulate", "--reports", str(tmp_path)]) == 1
    text = (tmp_path / "device-musa-simulated" / "report.md").read_text()
    assert text.strip() == capsys.readouterr().out.strip()
    for line in (
        "nothing here ran on its hardware",
        "| omnihal check | FAILED | killed by signal 11 |",
        "the last words",
        "| speech goldens | FAILED | 1 failed, 1 passed |",
        "test_1\ncodes differ",
        "| image goldens | passed | 1 passed, 1 skipped",
        "| text decoders against transformers | FAILED | 0 passed",
        "| two ranks | not run | 0 passed, 1 skipped (it needs two devices) |",
        "| omnihal bench | passed |",
    ):
        assert line in text
    assert all(command[-3:] == ["--device", "musa", "--simulate"] for command in commands)


def test_the_device_report_names_tests_that_exist():
    assert [file for files in device.TESTS.values() for file in files if not (ROOT / file).is_file()] == []


def test_only_the_package_is_fetched_and_at_the_pinned_commit(tmp_path, steps):
    origin, copy = tmp_path / "origin", tmp_path / "copy"
    (module := origin / "src" / "sensenova_u1" / "__init__.py").parent.mkdir(parents=True)
    (origin / "docs").mkdir()
    (origin / "docs" / "large.png").touch()

    def git(*arguments):
        settings = ["-c", "user.name=a", "-c", "user.email=a@example.com", "-c", "commit.gpgsign=false"]
        return subprocess.check_output(["git", *settings, *arguments], cwd=origin, text=True).strip()

    git("init", "-q")
    for text in ("pinned", "later"):
        module.write_text(text)
        git("add", ".")
        git("commit", "-qm", text)
    pinned = git("rev-parse", "HEAD~")
    fetch_source(str(origin), pinned, copy, steps)
    fetch_source(str(tmp_path / "unreachable"), pinned, copy, steps)
    assert (copy / module.relative_to(origin)).read_text() == "pinned"
    assert not (copy / "docs").exists()
