"""A report's facts and findings, as Markdown."""

import subprocess
from dataclasses import dataclass, field
from enum import Enum
from pathlib import Path

from ci import ROOT
from omnihal.conformance.privacy import scrub
from omnihal.conformance.system import describe_system

_SIMULATED = "**The device is simulated on the CPU: nothing here ran on its hardware.**"


def commit_of(folder: Path) -> str:
    def git(*arguments: str) -> str:
        command = ["git", "--git-dir=.git", *arguments]  # Not the repository of a folder above.
        return subprocess.check_output(command, cwd=folder, text=True, stderr=subprocess.DEVNULL)

    try:
        changed = git("--no-optional-locks", "status", "--porcelain", "--untracked-files=no")
        return git("rev-parse", "--short=12", "HEAD").strip() + ", with changes" * bool(changed)
    except (OSError, subprocess.CalledProcessError):
        return "unknown"


def _facts() -> dict[str, str]:
    return {"Commit": commit_of(ROOT), "System": describe_system()}


class Status(Enum):
    PASSED = "passed"
    DIFFERS = "DIFFERS"
    FAILED = "FAILED"
    NOT_RUN = "not run"
    NOT_JUDGED = "not judged"


@dataclass(frozen=True)
class Finding:
    name: str
    status: Status
    detail: str
    output: str = ""


@dataclass
class Report:
    title: str
    simulated: bool = False
    facts: dict[str, str] = field(default_factory=_facts)
    findings: list[Finding] = field(default_factory=list)

    def add(self, name: str, status: Status, detail: str, output: str = "") -> None:
        self.findings.append(Finding(name, status, detail, output))

    @property
    def agrees(self) -> bool:
        statuses = {finding.status for finding in self.findings}
        return Status.PASSED in statuses and not statuses & {Status.DIFFERS, Status.FAILED}

    def markdown(self) -> str:
        counts = {status: sum(f.status is status for f in self.findings) for status in Status}
        tally = ", ".join(f"{count} {status.value.lower()}" for status, count in counts.items() if count)
        rows = [f"| {_cell(f.name)} | {f.status.value} | {_cell(f.detail)} |" for f in self.findings]
        blocks = [
            f"# {self.title}",
            f"**{'Agreement' if self.agrees else 'NO AGREEMENT'}:** {tally}.",
            *[_SIMULATED] * self.simulated,
            "\n".join(f"- {name}: {value}" for name, value in self.facts.items()),
            "\n".join(["| Step | Result | Detail |", "| --- | --- | --- |", *rows]),
            *(f"## {f.name}\n\n````\n{f.output}\n````" for f in self.findings if f.output),
        ]
        return scrub("\n\n".join(blocks)) + "\n"


def _cell(text: str) -> str:
    return " ".join(text.split()).replace("|", "\\|")
