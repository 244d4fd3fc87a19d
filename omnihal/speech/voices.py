"""Saved voices: a folder with one file for each.

Format 1, which every later omnihal reads:

- A voice's file is `KEY.voice`. KEY is the SHA-256, in hex, of the UTF-8 of its name after NFKC, case
  folding, NFKC again, and stripping white space. Other files in the folder are ignored.
- The first line is `omnihal voice 1`. A file with a higher number is never read, replaced or removed.
- The second line is a JSON object: `name`; `ref_text`, `description` and `consent` (each a string or null);
  `created_at` (whole Unix seconds); and the clip's `seconds`, `media_type`, `size` (bytes) and `crc32`.
  Other keys are ignored.
- The rest is the clip, byte for byte.

A file gets its name only when it is complete, and never changes afterwards. So readers need no lock, and
neither do several machines that share the folder.
"""

import hashlib
import json
import logging
import os
import re
import reprlib
import secrets
import time
import unicodedata
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from omnihal.audio.reference import Reference
from omnihal.runtime import checks
from omnihal.runtime.errors import InvalidRequest

logger = logging.getLogger(__name__)

VERSION = 1
MAX_NAME_CHARACTERS, MAX_TEXT_CHARACTERS = 100, 10_000
_MAX_LINE_BYTES = 1 << 20
_NAMES_SHOWN = 20
_FIELDS: dict[str, Any] = {
    "name": str,
    "ref_text": str | None,
    "description": str | None,
    "consent": str | None,
    "created_at": int,
    "seconds": float | int,
    "media_type": str,
    "size": int,
}
_CONTROLS = re.compile("[\0-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")
"""With the line separators, and the marks that reverse the text after them."""


class UnknownVoice(InvalidRequest):
    """No saved voice has that name."""


class VoiceExists(InvalidRequest):
    """A saved voice has that name already."""


class StoreFault(InvalidRequest):
    """The folder or a file in it is at fault, and not the arguments. The message names the path."""


class _Damaged(StoreFault):
    def __init__(self, path: Path) -> None:
        super().__init__(f"the saved voice in {path} is damaged; remove it, or add it again with replace")

    def __reduce__(self) -> tuple[Any, ...]:
        return StoreFault, self.args


@dataclass(frozen=True)
class Voice:
    name: str
    ref_text: str | None
    description: str | None
    consent: str | None
    created_at: int
    """Unix seconds."""
    seconds: float
    media_type: str
    size: int
    """Of the clip, in bytes."""
    _crc32: int = field(repr=False)
    _path: Path = field(repr=False, compare=False)
    _clip: bytes | None = field(repr=False, compare=False)

    def clip(self) -> bytes:
        """The original file. A voice from `get` or `add` holds it, and one from `list` reads it now."""
        if self._clip is not None:
            return self._clip
        with _reported("read", self._path.parent), suppress(FileNotFoundError):
            if (current := _read(self._path, with_clip=True)) == self:
                return current.clip()
        raise UnknownVoice(f"the voice {self.name!r} was replaced or removed since it was listed")


class Voices:
    """By default, the folder is omnihal/voices in XDG_DATA_HOME or ~/.local/share. `add` creates it."""

    def __init__(self, folder: str | os.PathLike[str] | None = None) -> None:
        if folder is None:
            folder = Path(os.environ.get("XDG_DATA_HOME") or "~/.local/share", "omnihal", "voices")
        if not isinstance(folder, str | os.PathLike) or not folder or "\0" in os.fsdecode(folder):
            raise InvalidRequest(f"the folder of voices must be a path, not {reprlib.repr(folder)}")
        self.folder = Path(os.path.expanduser(folder)).absolute()

    def add(
        self,
        name: str,
        ref_audio: object,
        ref_text: str | None = None,
        *,
        description: str | None = None,
        consent: str | None = None,
        replace: bool = False,
    ) -> Voice:
        """`ref_audio` is whatever `speak` takes. Names match ignoring case and Unicode form."""
        record: dict[str, Any] = {
            "name": _check_name(name),
            "ref_text": _check_text("ref_text", ref_text),
            "description": _check_text("description", description),
            "consent": _check_text("consent", consent),
        }
        checks.flag("replace", replace)
        path, reference = self.folder / _file_name(name), Reference.of(ref_audio)
        clip, decoded = reference.data, reference.decoded()
        record |= {
            "created_at": int(time.time()),
            "seconds": decoded.seconds,
            "media_type": decoded.media_type,
            "size": len(clip),
            "crc32": zlib.crc32(clip),
        }
        with _reported("save", self.folder):
            with suppress(FileExistsError):  # If it is a file, the next step says so.
                self.folder.mkdir(parents=True)
            _refuse_newer(path)
            try:
                _write(path, f"omnihal voice {VERSION}\n{json.dumps(record)}\n".encode(), clip, replace)
            except FileExistsError:
                raise VoiceExists(
                    f"the voice {name!r} exists already; remove it, or add it with replace"
                ) from None
        return _voice(record, path, clip)

    def get(self, name: str) -> Voice:
        if path := self._path(name):
            with _reported("read", self.folder), suppress(FileNotFoundError):
                return _read(path, with_clip=True)
        raise self._unknown(name)

    def remove(self, name: str) -> None:
        if path := self._path(name):
            with _reported("remove", self.folder), suppress(FileNotFoundError):
                _refuse_newer(path)
                path.unlink()
                _sync_folder(self.folder)
                return
        raise self._unknown(name)

    def list(self) -> list[Voice]:
        """In the order of their names. A file that cannot be read is logged and left out."""
        paths, voices = [], []
        with _reported("list", self.folder), suppress(FileNotFoundError):
            paths = [
                path for path in self.folder.iterdir() if re.fullmatch(r"[0-9a-f]{64}\.voice", path.name)
            ]
        for path in paths:
            try:
                with suppress(FileNotFoundError):
                    voices.append(_read(path, with_clip=False))
            except (InvalidRequest, OSError) as error:
                logger.warning("%s", error)
        return sorted(voices, key=lambda voice: _folded(voice.name))

    def __contains__(self, name: object) -> bool:
        path = self._path(name)
        return path is not None and os.path.exists(path)

    def _path(self, name: object) -> Path | None:
        """None for a name that no voice can have."""
        try:
            return self.folder / _file_name(_check_name(name))
        except InvalidRequest:
            return None

    def _unknown(self, name: object) -> UnknownVoice:
        names = [voice.name for voice in self.list()]
        shown = ", ".join(names[:_NAMES_SHOWN]) + ", ..." * (len(names) > _NAMES_SHOWN)
        known = f"the saved voices are: {shown}" if names else "none is saved yet (see omnihal voices add)"
        return UnknownVoice(f"unknown voice {reprlib.repr(name)}; {known}")


def _check_name(value: object) -> str:
    name = checks.text("a voice's name", value).strip(" ")
    if not name.strip() or len(unicodedata.normalize("NFC", name[:1000])) > MAX_NAME_CHARACTERS:
        raise InvalidRequest(
            f"a voice's name must have 1 to {MAX_NAME_CHARACTERS} characters, and not be blank"
        )
    if _CONTROLS.search(name):
        raise InvalidRequest(f"a voice's name cannot hold control characters, as {name!r} does")
    return name


def _check_text(name: str, value: object) -> str | None:
    text = "" if value is None else checks.text(name, value, MAX_TEXT_CHARACTERS)
    return text if text.strip() else None


def _folded(name: str) -> str:
    return unicodedata.normalize("NFKC", unicodedata.normalize("NFKC", name).casefold()).strip()


def _file_name(name: str) -> str:
    return f"{hashlib.sha256(_folded(name).encode()).hexdigest()}.voice"


def _voice(record: dict[str, Any], path: Path, clip: bytes | None) -> Voice:
    return Voice(**{name: record[name] for name in _FIELDS}, _crc32=record["crc32"], _path=path, _clip=clip)


def _read(path: Path, with_clip: bool) -> Voice:
    """All from one open file, so that the clip and its text belong together."""
    if path.exists() and not path.is_file():
        raise _Damaged(path)
    with path.open("rb") as file:
        if not (first := re.fullmatch(rb"omnihal voice ([1-9]\d*)\n", file.readline(32))):
            raise _Damaged(path)
        if (version := int(first[1])) > VERSION:
            raise StoreFault(
                f"the saved voice in {path} has format {version}, from a newer omnihal; upgrade to use it"
            )
        try:
            record = json.loads(file.readline(_MAX_LINE_BYTES))
            whole = (
                all(isinstance(record[name], kind) for name, kind in (_FIELDS | {"crc32": int}).items())
                and _file_name(record["name"]) == path.name
                and record["size"] == os.fstat(file.fileno()).st_size - file.tell()
            )
        except (ValueError, KeyError, TypeError, RecursionError):
            whole = False
        clip = file.read(record["size"]) if whole and with_clip else None
    if not whole or (clip is not None and zlib.crc32(clip) != record["crc32"]):
        raise _Damaged(path)
    return _voice(record, path, clip)


def _refuse_newer(path: Path) -> None:
    with suppress(FileNotFoundError, _Damaged):
        _read(path, with_clip=False)


def _write(path: Path, header: bytes, clip: bytes, replace: bool) -> None:
    """Raises FileExistsError in all but one of the writers that race for a name, unless they replace."""
    partial = path.with_name(f".{secrets.token_hex(16)}.part")
    file = partial.open("xb")
    try:
        with file:
            file.write(header)
            file.write(clip)
            file.flush()
            os.fsync(file.fileno())
        if replace:
            partial.replace(path)
        else:
            try:
                os.link(partial, path)
            except OSError:
                # The name is taken, or the file system has no hard links. An empty file claims it there.
                path.touch(exist_ok=False)
                partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    _sync_folder(path.parent)


def _sync_folder(folder: Path) -> None:
    with suppress(OSError):  # Not every file system can.
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


@contextmanager
def _reported(action: str, folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StoreFault(f"cannot {action} voices in {folder}: {error.strerror}") from error
