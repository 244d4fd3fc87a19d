"""A copy of the checkout, in which a fix can be taken out."""

import os
import shlex
import shutil
import signal
import subprocess
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from enum import Enum
from pathlib import Path

from ci.reversions.fix import Fix

_SECONDS = 900
_LEFT_BEHIND = shutil.ignore_patterns(".*", "*.egg-info", "build", "dist", "reports")


class Verdict(Enum):
    PASSED = "passed"
    FAILED = "failed"
    BROKEN = "did not run"
    HUNG = "hung"


class Checkout:
    def __init__(self, source: Path, root: Path) -> None:
        self.root = shutil.copytree(source, root, symlinks=True, ignore=_LEFT_BEHIND)
        self.output = ""
        """Of the last test run."""

    @contextmanager
    def without(self, fix: Fix) -> Iterator[None]:
        file = self.root / fix.path
        source = file.read_text(encoding="utf-8")
        file.write_text(fix.reverted(source), encoding="utf-8")
        try:
            yield
        finally:
            file.write_text(source, encoding="utf-8")

    def test(self, tests: Iterable[str], flags: str) -> Verdict:
        command = [sys.executable, "-m", "pytest", "-qx", "-p", "no:cacheprovider", *shlex.split(flags)]
        # Bytecode is keyed by a file's size and second, which a reversion need not change.
        environment = {**os.environ, "PYTHONPATH": str(self.root), "PYTHONDONTWRITEBYTECODE": "1"}
        log = self.root / "pytest.log"
        with log.open("wb") as output:
            child = subprocess.Popen(
                [*command, *tests],
                cwd=self.root,
                env=environment,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        try:
            status = child.wait(_SECONDS)
        except subprocess.TimeoutExpired:
            return Verdict.HUNG
        finally:
            # Without its fix, a worker may outlive the test.
            with suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)
            child.wait()
            self.output = log.read_text(encoding="utf-8", errors="replace")
        counts = self.output.rstrip().rpartition("\n")[2]
        if status == 0 and " passed" in counts:
            return Verdict.PASSED
        return Verdict.FAILED if status == 1 and " failed" in counts else Verdict.BROKEN
