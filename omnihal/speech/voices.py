"""Saved voices: a folder with one file for each."""

import logging
import os
import reprlib
import time
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from omnihal.audio.reference import Reference
from omnihal.output_file import check_not_an_input
from omnihal.runtime import checks
from omnihal.runtime.errors import InvalidRequest
from omnihal.speech import voice_file
from omnihal.speech.voice_file import Header, StoreFault, check_name, check_text, file_name

__all__ = ["StoreFault", "UnknownVoice", "Voice", "VoiceExists", "Voices"]

log = logging.getLogger("omnihal")

MAX_VOICES = 10_000
"""In one folder. Listing the voices opens every file."""
_NAMES_SHOWN = 20


class UnknownVoice(InvalidRequest):
    """No saved voice has that name."""


class VoiceExists(InvalidRequest):
    """A saved voice has that name already."""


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
        name, ref_text = check_name(name), check_text("ref_text", ref_text)
        description, consent = check_text("description", description), check_text("consent", consent)
        checks.flag("replace", replace)
        path, reference = self.folder / file_name(name), Reference.of(ref_audio)
        if isinstance(ref_audio, str | os.PathLike):
            check_not_an_input(path, [ref_audio])
        clip = reference.decoded()
        header = Header(
            name=name,
            ref_text=ref_text,
            description=description,
            consent=consent,
            created_at=int(time.time()),
            seconds=clip.seconds,
            media_type=clip.media_type,
            size=len(reference.data),
            crc32=zlib.crc32(reference.data),
        )
        with _reported("save", self.folder):
            with suppress(FileExistsError):  # If it is a file, the next step says so.
                self.folder.mkdir(0o700, parents=True)
            if not path.exists() and len(self._files()) >= MAX_VOICES:
                raise InvalidRequest(
                    f"there are {MAX_VOICES} saved voices, which is the most; remove one first"
                )
            try:
                voice_file.write(path, header, reference.data, replace)
            except FileExistsError:
                raise VoiceExists(
                    f"the voice {name!r} exists already; remove it, or add it with replace"
                ) from None
        return _voice(path, header, reference.data)

    def get(self, name: str) -> Voice:
        if path := self._path(name):
            with _reported("read", self.folder), suppress(FileNotFoundError):
                return _read(path, with_clip=True)
        raise self._unknown(name)

    def remove(self, name: str) -> None:
        if path := self._path(name):
            with _reported("remove", self.folder), suppress(FileNotFoundError):
                return voice_file.remove(path)
        raise self._unknown(name)

    def list(self) -> list[Voice]:
        """In the order of their names. A file that cannot be read is logged and left out."""
        voices = []
        for path in self._files():
            try:
                with suppress(FileNotFoundError):
                    voices.append(_read(path, with_clip=False))
            except (InvalidRequest, OSError) as error:
                log.warning("%s", error)
        return sorted(voices, key=lambda voice: voice_file.folded(voice.name))

    def __contains__(self, name: object) -> bool:
        path = self._path(name)
        return path is not None and os.path.exists(path)

    def _files(self) -> Sequence[Path]:
        with _reported("list", self.folder), suppress(FileNotFoundError):
            return [path for path in self.folder.iterdir() if voice_file.NAME_PATTERN.fullmatch(path.name)]
        return []

    def _path(self, name: object) -> Path | None:
        """None for a name that no voice can have."""
        try:
            return self.folder / file_name(check_name(name))
        except InvalidRequest:
            return None

    def _unknown(self, name: object) -> UnknownVoice:
        names = [voice.name for voice in self.list()]
        shown = ", ".join(names[:_NAMES_SHOWN]) + ", ..." * (len(names) > _NAMES_SHOWN)
        known = f"the saved voices are: {shown}" if names else "none is saved yet (see omnihal voices add)"
        return UnknownVoice(f"unknown voice {reprlib.repr(name)}; {known}")


def _read(path: Path, with_clip: bool) -> Voice:
    return _voice(path, *voice_file.read(path, with_clip))


def _voice(path: Path, header: Header, clip: bytes | None) -> Voice:
    fields: dict[str, Any] = dict(header)
    return Voice(_crc32=fields.pop("crc32"), _path=path, _clip=clip, **fields)


@contextmanager
def _reported(action: str, folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StoreFault(f"cannot {action} voices in {folder}: {error.strerror}") from error
