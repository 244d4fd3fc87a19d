"""One side of a comparison: its job, the loop that runs its cases, and the files that they leave."""

import json
import sys
import traceback
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ci.compare.cases import Case
from omnihal.conformance.system import versions

OURS, OFFICIAL = "omnihal", "official"
PHOTO_TOKEN = -1
"""In `prompt_ids`, a position that holds part of a photo."""

Arrays = dict[str, NDArray[Any]]
Run = Callable[[Case], dict[str, Any]]


@dataclass(frozen=True)
class Side:
    name: str
    family: str
    checkpoint: str
    device: str
    simulate: bool
    dtype: str
    work: str
    cases: list[Case]

    def save(self) -> Path:
        path = Path(self.work) / f"{self.name}.json"
        path.write_text(json.dumps(asdict(self)))
        return path

    @staticmethod
    def load(path: str) -> "Side":
        fields = json.loads(Path(path).read_text())
        return Side(**fields | {"cases": [Case(**case) for case in fields["cases"]]})

    def file(self, case: Case, suffix: str, side: str | None = None) -> Path:
        return Path(self.work) / f"{case.name}-{side or self.name}.{suffix}"

    def result(self, case: Case, side: str | None = None) -> Arrays | None:
        if not (path := self.file(case, "npz", side)).exists() or self.file(case, "error", side).exists():
            return None
        with np.load(path) as arrays:
            return dict(arrays)

    @property
    def versions_file(self) -> Path:
        return Path(self.work) / f"{self.name}.versions"

    @property
    def untried(self) -> list[Case]:
        return [c for c in self.cases if not any(self.file(c, end).exists() for end in ("npz", "error"))]

    def run_cases(self, open_model: Callable[["Side"], AbstractContextManager[Run]]) -> None:
        """A case that kills the process leaves an empty error, and the next process starts after it."""
        self.versions_file.write_text(versions())
        with open_model(self) as run:
            for case in self.untried:
                print(case.name, file=sys.stderr)
                (error := self.file(case, "error")).touch()
                try:
                    np.savez(self.file(case, "npz"), **run(case))
                except Exception:
                    error.write_text(traceback.format_exc(), encoding="utf-8")
                else:
                    error.unlink()
