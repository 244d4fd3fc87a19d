"""The file of a saved voice.

Format 1, which every later omnihal reads:

- A voice's file is `KEY.voice`. KEY is the SHA-256, in hex, of the UTF-8 of its name after NFKC, case
  folding, NFKC again, and stripping white space. Other files in the folder are ignored.
- The first line is `omnihal voice 1`. A file with a higher number is never read, replaced or removed.
- The second line is a JSON object: `name`; `ref_text`, `description` and `consent` (each a string or null);
  `created_at` (whole Unix seconds); and the clip's `seconds`, `media_type`, `size` (bytes) and `crc32`.
  Other keys are ignored.
- The rest is the clip, byte for byte.
- A name has at most 100 characters, a text 10,000, and the clip 120 s and 100 MiB. A file past these counts
  as damaged, so higher limits need a new format.

A file gets its name only when it is complete, and never changes afterwards. So readers need no lock, and
neither do several machines that share the folder. Until then it is `.KEY.RANDOM.part`, and that is what a
killed save leaves. Only the owner may read either.
"""

import hashlib
import json
import os
import re
import secrets
import unicodedata
import zlib
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, TypedDict

from omnihal.audio.clip import MAX_BYTES, MAX_SECONDS
from omnihal.runtime import checks
from omnihal.runtime.errors import InvalidRequest

VERSION = 1
MAX_NAME_CHARACTERS, MAX_TEXT_CHARACTERS = 100, 10_000
NAME_PATTERN = re.compile(r"[0-9a-f]{64}\.voice")
_MAX_LINE_BYTES = 1 << 20
_PRIVATE = 0o600
_CONTROLS = re.compile("[\0-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")
"""With the line separators, and the marks that reverse the text after them."""


class StoreFault(InvalidRequest):
    """The folder or a file in it is at fault, and not the arguments. The message names the path."""


class _Damaged(StoreFault):
    """Unlike a file of a newer format, it may be replaced or removed."""


class Header(TypedDict):
    name: str
    ref_text: str | None
    description: str | None
    consent: str | None
    created_at: int
    seconds: float
    media_type: str
    size: int
    crc32: int


def check_name(value: object) -> str:
    name = checks.text("a voice's name", value).strip(" ")
    if not name.strip() or len(unicodedata.normalize("NFC", name[:1000])) > MAX_NAME_CHARACTERS:
        raise InvalidRequest(
            f"a voice's name must have 1 to {MAX_NAME_CHARACTERS} characters, and not be blank"
        )
    if _CONTROLS.search(name):
        raise InvalidRequest(f"a voice's name cannot hold control characters, as {name!r} does")
    return name


def check_text(name: str, value: object) -> str | None:
    text = "" if value is None else checks.text(name, value, MAX_TEXT_CHARACTERS)
    return text if text.strip() else None


def folded(name: str) -> str:
    return unicodedata.normalize("NFKC", unicodedata.normalize("NFKC", name).casefold()).strip()


def file_name(name: str) -> str:
    return f"{hashlib.sha256(folded(name).encode()).hexdigest()}.voice"


def read(path: Path, with_clip: bool) -> tuple[Header, bytes | None]:
    """All from one open file, so that the clip and its text belong together."""
    damaged = f"the saved voice in {path} is damaged; remove it, or add it again with replace"
    if path.exists() and not path.is_file():
        raise _Damaged(damaged)
    with path.open("rb") as file:
        if not (first := re.fullmatch(rb"omnihal voice ([1-9]\d*)\n", file.readline(32))):
            raise _Damaged(damaged)
        if (version := int(first[1])) > VERSION:
            raise StoreFault(
                f"the saved voice in {path} has format {version}, from a newer omnihal; upgrade to use it"
            )
        try:
            header = _checked(json.loads(file.readline(_MAX_LINE_BYTES)))
        except (ValueError, KeyError, TypeError, RecursionError):
            raise _Damaged(damaged) from None
        size = os.fstat(file.fileno()).st_size - file.tell()
        if (file_name(header["name"]), header["size"]) != (path.name, size):
            raise _Damaged(damaged)
        clip = file.read(size) if with_clip else None
    if clip is not None and zlib.crc32(clip) != header["crc32"]:
        raise _Damaged(damaged)
    return header, clip


def _checked(record: Mapping[str, Any]) -> Header:
    """A value that could not have been saved would break every listing of the folder."""
    return Header(
        name=check_name(record["name"]),
        ref_text=check_text("ref_text", record["ref_text"]),
        description=check_text("description", record["description"]),
        consent=check_text("consent", record["consent"]),
        created_at=checks.integer("created_at", record["created_at"], -(2**63), 2**63),
        seconds=checks.number("seconds", record["seconds"], 0, 2 * MAX_SECONDS),
        media_type=checks.text("media_type", record["media_type"], MAX_NAME_CHARACTERS),
        size=checks.integer("size", record["size"], 1, MAX_BYTES),
        crc32=checks.integer("crc32", record["crc32"], 0, 2**32 - 1),
    )


def write(path: Path, header: Header, clip: bytes, replace: bool) -> None:
    """Raises FileExistsError in all but one of the writers that race for a name, unless they replace."""
    _refuse_newer(path)
    while True:
        draft = path.with_name(f".{path.stem}.{secrets.token_hex(8)}.part")
        try:
            with open(draft, "xb", opener=lambda name, flags: os.open(name, flags, _PRIVATE)) as file:
                file.write(f"omnihal voice {VERSION}\n{json.dumps(header)}\n".encode())
                file.write(clip)
                file.flush()
                os.fsync(file.fileno())
            with suppress(FileNotFoundError):  # A `remove` of this voice took the draft, so write another.
                _publish(draft, path, replace)
                break
        finally:
            with suppress(FileNotFoundError):
                draft.unlink()
    _sync_folder(path.parent)


def _publish(draft: Path, path: Path, replace: bool) -> None:
    if not replace:
        try:
            os.link(draft, path)
            return
        except FileNotFoundError:
            raise
        except OSError:
            # The name is taken, or the file system has no hard links. An empty file claims it there.
            path.touch(_PRIVATE, exist_ok=False)
    draft.replace(path)


def remove(path: Path) -> None:
    """With the drafts that killed saves of it left. Raises FileNotFoundError if there is neither."""
    _refuse_newer(path)
    drafts = [draft for draft in path.parent.glob(".*.part") if _is_draft_of(path, draft)]
    for draft in drafts:
        draft.unlink(missing_ok=True)
    path.unlink(missing_ok=bool(drafts))
    _sync_folder(path.parent)


def _is_draft_of(path: Path, draft: Path) -> bool:
    """A draft of omnihal 0.1 has a random name, so only its header tells whose it is."""
    if re.fullmatch(r"\.[0-9a-f]{32}\.part", draft.name):
        with suppress(OSError, ValueError, KeyError, TypeError), draft.open("rb") as file:
            file.readline(32)
            return file_name(json.loads(file.readline(_MAX_LINE_BYTES))["name"]) == path.name
    return draft.name.startswith(f".{path.stem}.")


def _refuse_newer(path: Path) -> None:
    with suppress(FileNotFoundError, _Damaged):
        read(path, with_clip=False)


def _sync_folder(folder: Path) -> None:
    with suppress(OSError):  # Not every file system can.
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
