"""Writes audio to a file, whole or as it comes."""

import logging
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from omnihal.audio.encoding import FORMATS, M4A, open_encoder
from omnihal.audio.libraries import library
from omnihal.audio.samples import Audio
from omnihal.output_file import OutputFile, check_output_path, reported

log = logging.getLogger("omnihal")

SUFFIXES = {f".{name}": format for name, format in FORMATS.items()} | {".ogg": FORMATS["opus"], ".m4a": M4A}
KEPT_AFTER_SECONDS = 60


def check_audio_path(path: str | os.PathLike[str]) -> Path:
    target = check_output_path(path, SUFFIXES)
    if (format := SUFFIXES[target.suffix.lower()]).codec:
        library("av", f"writing {format.name}")
    return target


@contextmanager
def audio_writer(
    path: str | os.PathLike[str], sample_rate: int, tag: str | None = None
) -> Iterator[Callable[[Audio], None]]:
    """Writes mono in the suffix's format. A file that is already there is replaced only by a complete one.

    If the block fails or is interrupted after more than a minute of audio, that audio is kept beside the
    target, under a name that is logged. All formats but m4a play without their ending. A later writer with
    the same `tag` removes it.
    """
    target, samples = check_audio_path(path), 0

    def write(audio: Audio) -> None:
        nonlocal samples
        with reported(target):
            encoder.add(audio)
        samples += len(audio)
        output.worth_keeping = samples > KEPT_AFTER_SECONDS * sample_rate

    output = OutputFile(target, tag)
    try:
        with output:
            with reported(target):
                encoder = open_encoder(output.file, SUFFIXES[target.suffix.lower()], sample_rate)
            try:
                yield write
            except BaseException:
                with suppress(Exception):  # On a full disk this fails too, and the first error says why.
                    encoder.finish()
                raise
            with reported(target):
                encoder.finish()
    except BaseException:
        if output.worth_keeping:
            log.warning("kept the %.0f s of audio so far in %s", samples / sample_rate, output.path)
        raise
