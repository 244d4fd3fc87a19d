"""Reads a command's text from its argument, a file or standard input, as people save it."""

import codecs
import os
import sys
from pathlib import Path

import omnihal

MAX_BYTES = 64 * 2**20

_MARKS = (  # UTF-32's mark begins with UTF-16's, so it comes first.
    ((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE), "utf-32"),
    ((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE), "utf-16"),
)


def read_text(argument: str | None, file: Path | None) -> str:
    if argument is not None and file is not None:
        raise omnihal.InvalidRequest("give the text or --file, not both")
    if argument is not None and argument != "-":
        return argument
    if file is None or str(file) == "-":
        if sys.stdin is None or sys.stdin.isatty():
            raise omnihal.InvalidRequest("give the text as an argument, with --file, or on standard input")
        return _decode(sys.stdin.buffer.read(MAX_BYTES + 1), "standard input")
    try:
        with open(os.path.expanduser(file), "rb") as stream:
            return _decode(stream.read(MAX_BYTES + 1), str(file))
    except OSError as error:
        raise omnihal.InvalidRequest(f"cannot read {file}: {error.strerror}") from error


def _decode(data: bytes, source: str) -> str:
    if len(data) > MAX_BYTES:
        raise omnihal.InvalidRequest(f"{source} is larger than {MAX_BYTES // 2**20} MiB; split it")
    encoding = next((name for marks, name in _MARKS if data.startswith(marks)), "utf-8-sig")
    remedy = "save it as UTF-8, or as UTF-16 with a byte-order mark"
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        raise omnihal.InvalidRequest(
            f"{source} has an unreadable encoding at byte {error.start}; {remedy}"
        ) from None
    if "\0" in text:
        raise omnihal.InvalidRequest(f"{source} has an unreadable encoding, with NUL characters; {remedy}")
    return text.replace("\r\n", "\n").replace("\r", "\n")
