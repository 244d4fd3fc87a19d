"""Reads a command's text from its argument, a file or standard input, as people save it."""

import json
import os
import sys
from pathlib import Path

import omnihal
from omnihal.output_file import STANDARD_INPUT

MAX_BYTES = 64 * 2**20
SAVE_AS_UNICODE = "save it as UTF-8, or as UTF-16 with a byte-order mark"


def text_source(argument: str | None, file: Path | None) -> Path | int | None:
    """The file that holds the text, or `STANDARD_INPUT`. None if the argument is the text itself."""
    if argument is not None and file is not None:
        raise omnihal.InvalidRequest("give the text or --file, not both")
    if argument not in (None, "-"):
        return None
    return STANDARD_INPUT if file is None or str(file) == "-" else file


def read_text(argument: str | None, file: Path | None, most_bytes: int = MAX_BYTES) -> str:
    source = text_source(argument, file)
    if source is None:
        return argument or ""
    name, data = read_bytes(source, most_bytes)
    return decode(data, name, most_bytes=most_bytes)


def read_bytes(source: Path | int, most_bytes: int = MAX_BYTES) -> tuple[str, bytes]:
    """Its name, and its bytes. A longer source gives one more than `most_bytes`."""
    if isinstance(source, int):
        if sys.stdin is None or sys.stdin.isatty():
            raise omnihal.InvalidRequest("give the text as an argument, with --file, or on standard input")
        return "standard input", sys.stdin.buffer.read(most_bytes + 1)
    try:
        with open(os.path.expanduser(source), "rb") as stream:
            return str(source), stream.read(most_bytes + 1)
    except OSError as error:
        raise omnihal.InvalidRequest(f"cannot read {source}: {error.strerror}") from error


def decode(
    data: bytes,
    source: str,
    encoding: str | None = None,
    most_bytes: int = MAX_BYTES,
    remedy: str = SAVE_AS_UNICODE,
) -> str:
    """A byte-order mark counts for more than `encoding`."""
    if len(data) > most_bytes:
        raise omnihal.InvalidRequest(f"{source} is larger than {most_bytes // 2**20} MiB; split it")
    detected = json.detect_encoding(data)
    named = None if detected in ("utf-8-sig", "utf-16", "utf-32") else encoding
    try:
        text = data.decode(named or detected)
    except UnicodeDecodeError as error:
        fault = f"is not {named}" if named else "has an unreadable encoding"
        raise omnihal.InvalidRequest(f"{source} {fault} at byte {error.start}; {remedy}") from None
    except (LookupError, ValueError):
        raise omnihal.InvalidRequest(
            f"unknown encoding {named!r}; give one such as cp1252, gb18030 or shift_jis"
        ) from None
    # Without a mark the byte order is a guess, which is wrong for a text that begins with "一".
    if "\0" in text or (not named and detected.endswith(("-le", "-be"))):
        raise omnihal.InvalidRequest(f"{source} has an unreadable encoding, with NUL bytes; {remedy}")
    return text.replace("\r\n", "\n").replace("\r", "\n")
