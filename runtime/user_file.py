"""Reads a file that a user names, and never waits on a pipe."""

import os
import stat

from omnihal.runtime.errors import InvalidRequest


def read_user_file(path: str | os.PathLike[str], what: str, kinds: str, most_bytes: int) -> bytes:
    """A longer file gives one byte more than `most_bytes`. `kinds` says what to pass in place of a URL."""
    name = os.fsdecode(path)
    shown = repr(name if len(name) <= 300 else f"{name[:60]}...")
    if name.startswith(("http://", "https://", "data:")):
        raise InvalidRequest(f"{what} {shown} is a URL; pass {kinds}")
    try:
        name = os.path.expanduser(name)
        status = os.stat(name)
        if stat.S_ISREG(status.st_mode):
            with open(name, "rb") as file:
                return file.read(min(status.st_size, most_bytes) + 1)
        cause = "it is a folder" if stat.S_ISDIR(status.st_mode) else "it is a pipe or a device, not a file"
    except FileNotFoundError:
        cause = "there is no such file"
    except OSError as error:
        cause = str(error.strerror)
    except ValueError:
        cause = "it is not a valid path"
    raise InvalidRequest(f"cannot read {what} {shown}: {cause}")
