"""Remembers on disk which kernels have passed, by device, versions and source."""

import functools
import hashlib
import inspect
from contextlib import suppress
from pathlib import Path
from typing import Any

from omnihal.platforms.cache_folder import cache_folder
from omnihal.platforms.interface import PlatformInfo
from omnihal.platforms.kernel import Kernel


@functools.cache
def _source_digest(folder: Path) -> str:
    """Covers the whole folder, because a kernel calls helpers in the files beside it."""
    return hashlib.sha256(b"".join(path.read_bytes() for path in sorted(folder.glob("*.py")))).hexdigest()


def _identity(run: Any) -> tuple[object, ...] | None:
    """None where the source does not settle what the function does, as with a closure."""
    if isinstance(run, functools.partial):
        inner, bound = _identity(run.func), repr((run.args, run.keywords))
        return None if inner is None or " at 0x" in bound else (*inner, bound)
    if not inspect.isfunction(run) or run.__closure__ or not Path(run.__code__.co_filename).is_file():
        return None
    code = run.__code__
    return (
        run.__module__,
        run.__qualname__,
        code.co_firstlineno,
        _source_digest(Path(code.co_filename).parent),
    )


class VerdictCache:
    """A failure is never kept: its cause may be a moment's lack of memory, and a report needs it afresh."""

    def __init__(self, info: PlatformInfo) -> None:
        self._info = info

    def _marker(self, op: str, kernel: Kernel, spec: Any, capture: bool) -> Path | None:
        identity = _identity(kernel.run)
        if identity is None or self._info.simulated:
            return None
        key = (self._info, _source_digest(Path(__file__).parent), op, spec, capture, kernel.version, identity)
        return cache_folder() / "verdicts" / hashlib.sha256(repr(key).encode()).hexdigest()

    def has_passed(self, op: str, kernel: Kernel, spec: Any, capture: bool) -> bool:
        with suppress(OSError):
            marker = self._marker(op, kernel, spec, capture)
            return marker is not None and marker.exists()
        return False

    def add(self, op: str, kernel: Kernel, spec: Any, capture: bool) -> None:
        with suppress(OSError):  # A read-only home only costs the comparison next time.
            if marker := self._marker(op, kernel, spec, capture):
                marker.parent.mkdir(parents=True, exist_ok=True)
                marker.touch()
