"""Writes audio to a file, whole or as it comes."""

import logging
import os
import secrets
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from omnihal.audio.encoding import FORMATS, M4A, open_encoder
from omnihal.audio.libraries import library
from omnihal.audio.samples import Audio
from omnihal.runtime.errors import InvalidRequest

logger = logging.getLogger(__name__)

SUFFIXES = {f".{name}": format for name, format in FORMATS.items()} | {".ogg": FORMATS["opus"], ".m4a": M4A}
KEPT_AFTER_SECONDS = 60
_STEM_CHARACTERS = 50
"""Leaves room for an ending, in a name of 255 bytes."""


def check_audio_path(path: str | os.PathLike[str]) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise InvalidRequest(f"the path must be a string or a Path, not {type(path).__name__}")
    target = Path(os.path.expanduser(path))
    if "\0" in str(target):
        raise InvalidRequest(f"cannot write {str(target)!r}: a path cannot hold a NUL")
    if (format := SUFFIXES.get(target.suffix.lower())) is None:
        raise InvalidRequest(f"cannot write the format of {target}; the formats are: {', '.join(SUFFIXES)}")
    if not os.path.isdir(target.parent):
        raise InvalidRequest(f"cannot write {target}: there is no folder {target.parent}")
    with _reported(target), suppress(FileNotFoundError):
        target.stat()
        if not target.is_file():
            kind = "a folder" if target.is_dir() else "not a regular file"
            raise InvalidRequest(f"cannot write {target}: it is {kind}")
    if format.codec:
        library("av", f"writing {format.name}")
    return target


@contextmanager
def audio_writer(path: str | os.PathLike[str], sample_rate: int) -> Iterator[Callable[[Audio], None]]:
    """Writes mono in the suffix's format. A file that is already there is replaced only by a complete one.

    If the block fails or is interrupted after more than a minute of audio, that audio is kept beside the
    target, under a name that is logged.
    """
    target = check_audio_path(path)
    destination = Path(os.path.realpath(target))
    stem = f"{destination.stem[:_STEM_CHARACTERS]}.unfinished-{secrets.token_hex(4)}"
    # Not hidden, so that it is found after a power cut. All formats but m4a play without their ending.
    partial = destination.with_name(f"{stem}{target.suffix}.part")
    samples = 0

    def write(audio: Audio) -> None:
        nonlocal samples
        with _reported(target):
            encoder.add(audio)
        samples += len(audio)

    with _reported(target):
        file = partial.open("x+b")
    try:
        with _reported(target):
            encoder = open_encoder(file, SUFFIXES[target.suffix.lower()], sample_rate)
        try:
            yield write
        except BaseException:
            with suppress(Exception):  # On a full disk this fails too, and the first error says why.
                encoder.finish()
            raise
        with _reported(target):
            encoder.finish()
            file.flush()
            os.fsync(file.fileno())
            file.close()
            partial.replace(destination)
    except BaseException:
        with suppress(OSError):
            file.close()
        if samples and samples > KEPT_AFTER_SECONDS * sample_rate:
            with suppress(OSError):
                partial = partial.replace(partial.with_suffix(""))
            logger.warning("kept the %.0f s of audio so far in %s", samples / sample_rate, partial)
        else:
            partial.unlink(missing_ok=True)
        raise


@contextmanager
def _reported(target: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InvalidRequest(f"cannot write {target}: {error.strerror}") from error
