"""What the kit's children tell their parent, and the report that it makes of that."""

from collections import Counter
from dataclasses import dataclass
from enum import Enum


class Status(str, Enum):
    PASSED = "passed"
    FAILED = "failed"
    UNSUPPORTED = "unsupported"
    EXPECTED_FAILURE = "expected failure"
    UNEXPECTED_PASS = "unexpected pass"


@dataclass(frozen=True)
class Target:
    device: str
    simulate: bool | str


@dataclass(frozen=True)
class Device:
    name: str
    hardware: str
    simulated: bool
    versions: dict[str, str]

    @property
    def title(self) -> str:
        return self.name + " (simulated)" * self.simulated


@dataclass(frozen=True)
class Entry:
    """A row, as the parent knows it."""

    name: str
    remedy: str
    exclusive: bool = False
    last: bool = False


@dataclass(frozen=True)
class Opened:
    """A child's first message, if all goes well."""

    device: Device
    entries: tuple[Entry, ...]
    warm_ups: tuple[Entry, ...]
    free_bytes: int


@dataclass(frozen=True)
class Refused:
    """A child's only message, when the device is unknown or absent."""

    reason: str


@dataclass(frozen=True)
class Outcome:
    status: Status
    detail: str = ""
    fatal: bool = False
    """The child cannot run another row."""


@dataclass(frozen=True)
class Result:
    name: str
    status: Status
    detail: str
    remedy: str
    """Empty unless the row failed, or passed unexpectedly."""
    seconds: float


@dataclass(frozen=True)
class Report:
    device: Device
    results: tuple[Result, ...]
    left_out: int = 0
    """Rows that `--only` did not select."""
    unknown_expectations: tuple[str, ...] = ()
    """Entries of the expected-failures file that name no row."""

    @property
    def conforms(self) -> bool:
        return all(result.status is not Status.FAILED for result in self.results)

    @property
    def counts(self) -> dict[str, int]:
        counts = Counter(result.status for result in self.results)
        return {status.value: counts[status] for status in Status}
