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
    """None where the source and the bound values do not settle what the function does, as with a closure."""
    if isinstance(run, functools.partial):
        source, bound = _identity(run.func), repr((run.args, run.keywords))
    elif inspect.isfunction(run) and not run.__closure__ and Path(run.__code__.co_filename).is_file():
        code = run.__code__
        digest = _source_digest(Path(code.co_filename).parent)
        source = (run.__module__, run.__qualname__, code.co_firstlineno, digest)
        bound = repr((run.__defaults__, run.__kwdefaults__))
    else:
        return None
    return None if source is None or " at 0x" in bound else (*source, bound)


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
