"""Writes a result to the path that a user names. A file that is there is replaced only by a complete one."""

import os
import secrets
import shutil
import sys
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from omnihal.runtime.errors import InvalidRequest

_STEM_CHARACTERS = 50
"""Leaves room for an ending, in a name of 255 bytes."""
_READ_FROM_A_FOLDER = (".json", ".jinja", ".model", ".safetensors", ".txt", ".voice")
"""What a command reads in the folder of a checkpoint, an adapter or the saved voices."""

STANDARD_INPUT = 0
Input = str | os.PathLike[str] | int | None
"""A file, a folder, `STANDARD_INPUT`, or None for an option that was left out."""


def check_not_an_input(output: str | os.PathLike[str], inputs: Iterable[Input]) -> None:
    """Compares the files themselves, so that no link or other spelling of a path hides one."""
    if not os.path.exists(target := os.path.expanduser(output)):
        return
    for source in _files(inputs):
        if os.path.exists(source) and os.path.samestat(os.stat(target), os.stat(source)):
            name = "standard input" if source == STANDARD_INPUT else f"the input {source}"
            raise InvalidRequest(f"writing {output} would replace {name}; choose another name for the output")


def _files(inputs: Iterable[Input]) -> Iterator[str | int]:
    for source in inputs:
        if isinstance(source, int):
            yield source
        elif source is not None and os.path.exists(path := os.path.expanduser(source)):
            yield path
            for folder, _, names in os.walk(path):
                yield from (os.path.join(folder, n) for n in names if n.endswith(_READ_FROM_A_FOLDER))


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

    def __init__(self, target: Path, tag: str | None = None) -> None:
        """What an earlier file with the same `tag` has left unfinished is removed."""
        self._target, self._destination = target, Path(os.path.realpath(target))
        stem = f"{self._destination.stem[:_STEM_CHARACTERS]}.unfinished-{tag or secrets.token_hex(4)}"
        # Not hidden, so that it is found after a power cut.
        self.path = self._destination.with_name(f"{stem}{target.suffix}.part")
        self.worth_keeping = False
        """If set, a failure leaves what was written at `path`."""
        with reported(target):
            if tag:
                self.path.unlink(missing_ok=True)
                self.path.with_suffix("").unlink(missing_ok=True)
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
def locked(path: Path, target: Path, mode: int = 0o666) -> Iterator[BinaryIO]:
    """Opens the file that keeps the progress towards `target`, to read and append, in one run at a time."""
    with reported(target):
        file = open(path, "a+b", opener=lambda name, flags: os.open(name, flags, mode))  # noqa: SIM115
    try:
        try:
            _lock(file)
        except (BlockingIOError, PermissionError):
            raise InvalidRequest(f"another run is writing {target}; wait for it, or stop it") from None
        except OSError:
            pass  # Some network file systems have no locks.
        yield file
    finally:
        with suppress(OSError):  # The write that it would repeat has been reported.
            file.close()


def _lock(file: BinaryIO) -> None:
    if sys.platform == "win32":
        import msvcrt

        file.seek(2**40)  # Its locks keep readers out too, so this one is on a byte that nobody reads.
        msvcrt.locking(file.fileno(), msvcrt.LK_NBLCK, 1)
    else:
        import fcntl

        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)


@contextmanager
def reported(target: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InvalidRequest(f"cannot write {target}: {error.strerror}") from error
