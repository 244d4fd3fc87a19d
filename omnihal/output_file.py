"""Writes a result to the path that a user names. A file that is there is replaced only by a complete one."""

import os
import secrets
import shutil
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from omnihal.runtime.errors import InvalidRequest

_STEM_CHARACTERS = 50
"""Leaves room for an ending, in a name of 255 bytes."""


def check_output_path(path: str | os.PathLike[str], suffixes: Collection[str]) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise InvalidRequest(f"the path must be a string or a Path, not {type(path).__name__}")
    target = Path(os.path.expanduser(path))
    if "\0" in str(target):
        raise InvalidRequest(f"cannot write {str(target)!r}: a path cannot hold a NUL")
    if target.suffix.lower() not in suffixes:
        raise InvalidRequest(f"cannot write the format of {target}; the formats are: {', '.join(suffixes)}")
    if not os.path.isdir(target.parent):
        raise InvalidRequest(f"cannot write {target}: there is no folder {target.parent}")
    with reported(target), suppress(FileNotFoundError):
        target.stat()
        if not target.is_file():
            kind = "a folder" if target.is_dir() else "not a regular file"
            raise InvalidRequest(f"cannot write {target}: it is {kind}")
    return target


class OutputFile:
    """An open file beside the target. It takes the target's place when the block ends without an error."""

    def __init__(self, target: Path) -> None:
        self._target, self._destination = target, Path(os.path.realpath(target))
        stem = f"{self._destination.stem[:_STEM_CHARACTERS]}.unfinished-{secrets.token_hex(4)}"
        # Not hidden, so that it is found after a power cut.
        self.path = self._destination.with_name(f"{stem}{target.suffix}.part")
        self.worth_keeping = False
        """If set, a failure leaves what was written at `path`."""
        with reported(target):
            self.file = self.path.open("x+b")
        with suppress(OSError):  # A private file stays private.
            shutil.copymode(self._destination, self.path)

    def __enter__(self) -> "OutputFile":
        return self

    def __exit__(self, failure: type[BaseException] | None, *details: object) -> None:
        if failure:
            self._abandon()
            return
        try:
            with reported(self._target):
                self.file.flush()
                os.fsync(self.file.fileno())
                self.file.close()
                self.path.replace(self._destination)
        except BaseException:
            self._abandon()
            raise

    def _abandon(self) -> None:
        with suppress(OSError):
            self.file.close()
        if self.worth_keeping:
            with suppress(OSError):
                self.path = self.path.replace(self.path.with_suffix(""))
        else:
            self.path.unlink(missing_ok=True)


@contextmanager
def reported(target: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InvalidRequest(f"cannot write {target}: {error.strerror}") from error
