"""Writes audio to a file, whole or as it comes."""

import os
import secrets
import wave
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from omnihal.runtime.errors import InvalidRequest

FORMATS = (".wav", ".pcm")


def check_audio_path(path: str | os.PathLike[str]) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise InvalidRequest(f"the path must be a string or a Path, not {type(path).__name__}")
    target = Path(os.path.expanduser(path))
    if target.suffix.lower() not in FORMATS:
        raise InvalidRequest(f"cannot write the format of {target}; the formats are: {', '.join(FORMATS)}")
    if not os.path.isdir(target.parent):
        raise InvalidRequest(f"cannot write {target}: there is no folder {target.parent}")
    if os.path.isdir(target):
        raise InvalidRequest(f"cannot write {target}: it is a folder")
    return target


@contextmanager
def audio_writer(
    path: str | os.PathLike[str], sample_rate: int
) -> Iterator[Callable[[NDArray[np.float32]], object]]:
    """Writes 16-bit mono. A file that is already there is replaced only by a complete one."""
    target = check_audio_path(path)
    destination = Path(os.path.realpath(target))
    partial = destination.with_name(f".omnihal-{secrets.token_hex(6)}.part")
    try:
        with ExitStack() as stack:
            file = stack.enter_context(partial.open("xb"))
            write: Callable[[bytes], object] = file.write
            if target.suffix.lower() == ".wav":
                container = stack.enter_context(wave.open(file, "wb"))
                container.setparams((1, 2, sample_rate, 0, "NONE", ""))
                write = container.writeframesraw
            yield lambda audio: write(np.rint(audio * 32768).clip(-32768, 32767).astype("<i2").tobytes())
        partial.replace(destination)
    except OSError as error:
        raise InvalidRequest(f"cannot write {target}: {error.strerror}") from error
    finally:
        partial.unlink(missing_ok=True)
