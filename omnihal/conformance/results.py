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
    compile_for: str | None = None
    """A card to compile the Triton kernels for, in place of the device's checks."""
    model: str | None = None
    """A checkpoint to compare with the CPU too."""


@dataclass(frozen=True)
class Device:
    name: str
    hardware: str
    simulated: bool
    versions: dict[str, str]
    compiled_only: bool = False

    @property
    def title(self) -> str:
        return self.name + " (simulated)" * self.simulated + " (compiled, not run)" * self.compiled_only


@dataclass(frozen=True)
class Entry:
    """A check, as the parent knows it."""

    name: str
    remedy: str
    exclusive: bool = False
    last: bool = False
    first: bool = False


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
    """The child cannot run another check."""


@dataclass(frozen=True)
class Result:
    name: str
    status: Status
    detail: str
    remedy: str
    """Empty unless the check failed, or passed unexpectedly."""
    seconds: float


@dataclass(frozen=True)
class Report:
    device: Device
    results: tuple[Result, ...]
    left_out: int = 0
    """Checks that `--only` did not select."""
    unknown_expectations: tuple[str, ...] = ()
    """Entries of the expected-failures file that name no check."""

    @property
    def conforms(self) -> bool:
        return all(result.status is not Status.FAILED for result in self.results)

    @property
    def counts(self) -> dict[str, int]:
        counts = Counter(result.status for result in self.results)
        return {status.value: counts[status] for status in Status}
