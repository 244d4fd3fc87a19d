"""Picks checks by name: those that `--only` selects, and those that are expected to fail."""

import json
from collections.abc import Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path

from omnihal.conformance.results import Entry, Result, Status
from omnihal.runtime.errors import InvalidRequest

MOST_BYTES = 256 * 2**10
"""Of an expected-failures file: several times what naming every check takes."""


def select(entries: Sequence[Entry], only: Sequence[str]) -> list[Entry]:
    """A pattern is a glob, and need match only the start of a name."""
    for pattern in only:
        if not (pattern and any(fnmatchcase(entry.name, f"{pattern}*") for entry in entries)):
            groups = ", ".join(dict.fromkeys(entry.name.split("/")[0] + "/" for entry in entries))
            raise InvalidRequest(f"--only {pattern!r} matches no check; here they start with: {groups}")
    return [e for e in entries if not only or any(fnmatchcase(e.name, f"{pattern}*") for pattern in only)]


def read_expectations(path: Path) -> list[str]:
    """One whole name or glob on a line. `#` starts a comment."""
    try:
        with path.open("rb") as file:
            data = file.read(MOST_BYTES + 1)
    except OSError as error:
        raise InvalidRequest(f"cannot read {path}: {error.strerror}") from None
    if len(data) > MOST_BYTES:
        raise InvalidRequest(
            f"{path} is larger than {MOST_BYTES // 2**10} KiB; a glob names many checks at once"
        )
    text = data.decode(json.detect_encoding(data), errors="replace")  # Only comments go beyond ASCII.
    return [pattern for line in text.splitlines() if (pattern := line.partition("#")[0].strip())]


def apply_expectations(results: Sequence[Result], patterns: Sequence[str]) -> tuple[Result, ...]:
    # A pattern at a time, because few stay compiled. The first that matches a name is written last.
    listed = {r.name: pattern for pattern in patterns[::-1] for r in results if fnmatchcase(r.name, pattern)}

    def judged(result: Result) -> Result:
        pattern = listed.get(result.name)
        if pattern and result.status is Status.FAILED:
            return replace(result, status=Status.EXPECTED_FAILURE)
        if pattern and result.status is Status.PASSED:
            remedy = f"Remove or narrow {pattern} in the expected-failures file."
            return replace(result, status=Status.UNEXPECTED_PASS, remedy=remedy)
        return result

    return tuple(map(judged, results))


def unknown_expectations(entries: Sequence[Entry], patterns: Sequence[str]) -> tuple[str, ...]:
    return tuple(p for p in patterns if not any(fnmatchcase(entry.name, p) for entry in entries))
