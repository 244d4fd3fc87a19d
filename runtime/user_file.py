"""Reads a file that a user names, and never waits on a pipe."""

import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from typing import BinaryIO

from omnihal.runtime.errors import InvalidRequest


def read_user_file(path: str | os.PathLike[str], what: str, kinds: str, most_bytes: int) -> bytes:
    """A longer file gives one byte more than `most_bytes`."""
    with open_user_file(path, what, kinds) as file:
        return file.read(min(os.fstat(file.fileno()).st_size, most_bytes) + 1)


@contextmanager
def open_user_file(path: str | os.PathLike[str], what: str, kinds: str) -> Iterator[BinaryIO]:
    """`kinds` says what to pass in place of a URL. An `OSError` in the block is reported as the file's."""
    name = os.fsdecode(path)
    shown = repr(name if len(name) <= 300 else f"{name[:60]}...")
    if name.startswith(("http://", "https://", "data:")):
        raise InvalidRequest(f"{what} {shown} is a URL; pass {kinds}")
    if "\0" in name:
        raise InvalidRequest(f"cannot read {what} {shown}: it is not a valid path")
    try:
        name = os.path.expanduser(name)
        status = os.stat(name)
        if stat.S_ISREG(status.st_mode):
            with open(name, "rb") as file:
                yield file
            return
        cause = "it is a folder" if stat.S_ISDIR(status.st_mode) else "it is a pipe or a device, not a file"
    except FileNotFoundError:
        cause = "there is no such file"
    except OSError as error:
        cause = str(error.strerror)
    except UnicodeError:
        cause = "it is not a valid path"
    raise InvalidRequest(f"cannot read {what} {shown}: {cause}")
