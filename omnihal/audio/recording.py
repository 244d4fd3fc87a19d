"""Audio of any length, as mono samples at one rate. Past the first minutes they lie in a temporary file."""

import math
import os
import shutil
import tempfile
import weakref
from collections.abc import Callable, Generator
from contextlib import ExitStack, closing
from functools import cache
from queue import LifoQueue
from typing import Any, BinaryIO

import numpy as np

from omnihal.audio.arrays import frames_and_rate, in_a_wav_type
from omnihal.audio.clip import check_layout
from omnihal.audio.decoding import decode_blocks, new_reader
from omnihal.audio.resampling import Resampler
from omnihal.audio.samples import Audio, check_levels
from omnihal.runtime.confined import Confined
from omnihal.runtime.errors import InvalidRequest
from omnihal.runtime.user_file import open_user_file

AnyAudio = Any
"""A path, a file or its bytes, `(array, sample_rate)`, a `Speech`, or an array at the model's own rate."""

MOST_READERS = 4
"""Files that are decoded at one time, each in a process of its own."""
_WHAT = "the recording"
_KINDS = "a path, a file or its bytes, or (array, sample_rate)"
_BYTES = bytes | bytearray | memoryview
_BYTES_IN_MEMORY = 8 << 20
_BLOCK = 1 << 20


class Recording:
    def __init__(self) -> None:
        self._file = tempfile.SpooledTemporaryFile(_BYTES_IN_MEMORY)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self.samples = 0

    def append(self, audio: Audio) -> None:
        self._file.write(audio.tobytes())
        self.samples += len(audio)

    def read(self, start: int, most: int) -> Audio:
        self._file.seek(4 * start)
        return np.frombuffer(self._file.read(4 * most), np.float32)


def held_seconds(source: AnyAudio) -> float:
    """The length of audio that is an array already, and so needs no decoding. Infinite for any other."""
    if isinstance(source, tuple) and len(source) == 2 and isinstance(source[0], np.ndarray):
        frames, rate = frames_and_rate(source, _WHAT, _KINDS, 1)
        return frames.size / max(rate, 1)
    return math.inf


def read_recording(
    source: AnyAudio,
    sample_rate: int,
    most_seconds: int | None = None,
    check_open: Callable[[], None] = lambda: None,
) -> Recording:
    """`check_open` is called for each block, and raises to abandon the reading."""
    if isinstance(source, Recording):
        return source
    recording, resampler = Recording(), None
    is_file = isinstance(source, str | os.PathLike | _BYTES) or hasattr(source, "read")
    try:
        with closing(_decoded(source) if is_file else _converted(source, sample_rate)) as blocks:
            for audio, rate in blocks:
                check_open()
                check_levels(audio, _WHAT)
                resampler = resampler or Resampler(rate, sample_rate)
                recording.append(resampler.add(audio, last=False))
                if most_seconds and recording.samples > most_seconds * sample_rate:
                    raise InvalidRequest(
                        f"{_WHAT} is over {most_seconds / 3600:g} hours long; send it in parts"
                    )
        if resampler:
            recording.append(resampler.add(np.zeros(0, np.float32), last=True))
    except OSError as error:
        raise InvalidRequest(
            f"cannot copy {_WHAT} to the temporary folder ({error}); set TMPDIR to one with room"
        ) from error
    return recording


def _converted(source: AnyAudio, bare_rate: int) -> Generator[tuple[Audio, int], None, None]:
    frames, rate = frames_and_rate(source, _WHAT, _KINDS, bare_rate)
    check_layout(_WHAT, frames.shape[1], rate)
    frames = in_a_wav_type(frames, _WHAT)
    kind = frames.dtype.kind
    scale = 1 if kind == "f" else 2.0 ** (1 - 8 * frames.itemsize)
    for start in range(0, len(frames) if frames.size else 0, _BLOCK):
        yield frames[start : start + _BLOCK].mean(1, np.float32) * np.float32(scale) - (kind == "u"), rate


def _decoded(source: AnyAudio) -> Generator[tuple[Audio, int], None, None]:
    with ExitStack() as stack:
        if isinstance(source, str | os.PathLike):
            file = stack.enter_context(open_user_file(source, _WHAT, _KINDS))
        else:
            file = _with_a_name(source, stack)
        if not file.seek(0, os.SEEK_END):
            raise InvalidRequest(f"{_WHAT} is empty; use a file with sound")
        readers = _readers(os.getpid())
        reader = readers.get()
        try:
            for clip in decode_blocks(reader, file, _WHAT, _check_block):
                yield clip.audio, clip.sample_rate
        except BaseException:  # It may still hold the file open.
            reader.close()
            reader = new_reader()
            raise
        finally:
            readers.put(reader)


def _with_a_name(source: AnyAudio, stack: ExitStack) -> BinaryIO:
    """A private copy, which the reader's process can open."""
    folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="omnihal-"))
    file = stack.enter_context(open(os.path.join(folder, "recording"), "w+b"))  # noqa: SIM115
    if isinstance(source, _BYTES):
        file.write(source)
    elif isinstance(source.read(0), bytes):
        shutil.copyfileobj(source, file)
    else:
        raise InvalidRequest(f"{_WHAT} is open as text; open it with the mode 'rb'")
    file.flush()
    return file


def _check_block(samples: int, channels: int, rate: int, lossy: bool) -> None:
    check_layout(_WHAT, channels, rate)


@cache
def _readers(process: int) -> LifoQueue[Confined]:
    """By process, since a fork lacks the threads that hold some. One that is running comes first."""
    readers: LifoQueue[Confined] = LifoQueue()
    for _ in range(MOST_READERS):
        readers.put(new_reader())
    return readers
