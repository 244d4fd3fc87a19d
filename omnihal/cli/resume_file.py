"""The finished parts of a narration, from which an interrupted one goes on.

Format 1 of `OUTPUT.resume`, which only its owner may read:

- The first line is `omnihal resume 1`. A file with another number is never read, replaced or removed.
- The second line is a JSON object: the `seed`, the `tag` in the name of the unfinished output, the NumPy type
  of the `samples`, and `inputs`, a digest of each thing that the speech depends on. It holds no text.
- Each part follows as three 32-bit little-endian numbers (the CRC-32 of the rest, its frames, its bytes), and
  its samples before any change of speed. What comes after the last whole part is dropped.
"""

import hashlib
import json
import os
import re
import struct
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import BinaryIO

import numpy as np

from omnihal.audio.samples import Audio, to_pcm16
from omnihal.output_file import locked, reported
from omnihal.runtime import checks
from omnihal.runtime.errors import InvalidRequest

VERSION = 1
PCM, FLOAT = "<i2", "<f4"
_FIRST_LINE = f"omnihal resume {VERSION}\n".encode()
_CRC, _COUNTS = struct.Struct("<I"), struct.Struct("<II")
_MAX_LINE_BYTES, _MAX_NAME_BYTES = 1 << 16, 255


@dataclass(frozen=True)
class Header:
    seed: int
    tag: str
    samples: str
    inputs: Mapping[str, str]


class ResumeFile:
    def __init__(self, file: BinaryIO, path: Path) -> None:
        self._file, self.path = file, path
        self.header = self._read_header()
        """None until a part has been kept."""
        self.finished = False

    def parts(self) -> Iterator[tuple[int, Audio]]:
        """Each kept part's frames and audio. Read them all before adding one."""
        if self.header is None:
            return
        file, size = self._file, os.fstat(self._file.fileno()).st_size
        while size - (start := file.tell()) >= _CRC.size + _COUNTS.size:
            (crc,), counts = _CRC.unpack(file.read(_CRC.size)), file.read(_COUNTS.size)
            frames, length = _COUNTS.unpack(counts)
            if length > size - file.tell() or zlib.crc32(counts + (data := file.read(length))) != crc:
                break
            samples = np.frombuffer(data, self.header.samples).astype(np.float32)
            yield frames, samples / np.float32(32768 if self.header.samples == PCM else 1)
        with reported(self.path):
            file.truncate(start)

    def begin(self, header: Header) -> None:
        with reported(self.path):
            self._file.truncate(0)
        self._append(_FIRST_LINE + json.dumps(asdict(header)).encode() + b"\n")
        self.header = header

    def add(self, frames: int, audio: Audio) -> None:
        assert self.header is not None
        data = (to_pcm16(audio) if self.header.samples == PCM else audio.astype(FLOAT)).tobytes()
        record = _COUNTS.pack(frames, len(data)) + data
        self._append(_CRC.pack(zlib.crc32(record)) + record)

    def _append(self, data: bytes) -> None:
        with reported(self.path):
            self._file.write(data)
            self._file.flush()

    def _read_header(self) -> Header | None:
        self._file.seek(0)
        first, second = self._file.readline(32), self._file.readline(_MAX_LINE_BYTES)
        if _FIRST_LINE.startswith(first) and not second.endswith(b"\n") and not self._file.peek(1):  # type: ignore[attr-defined]
            return None  # It is new, or its run ended in the first write.
        if first != _FIRST_LINE and (other := re.fullmatch(rb"omnihal resume (\d+)\n", first)):
            raise InvalidRequest(
                f"{self.path} has format {int(other[1])}, from a newer omnihal; upgrade to go on with it"
            )
        with suppress(ValueError, KeyError, TypeError, RecursionError):
            record = json.loads(second)
            if first == _FIRST_LINE and re.fullmatch("[0-9a-f]{8}", record["tag"]):
                seed = checks.integer("seed", record["seed"], -(2**63), 2**64 - 1)
                samples = checks.choice("samples", record["samples"], (PCM, FLOAT))
                return Header(seed, record["tag"], samples, dict(record["inputs"]))
        raise InvalidRequest(
            f"{self.path} is damaged, or is not omnihal's; move it away, or give the output another name"
        )


@contextmanager
def open_resume_file(output: Path) -> Iterator[ResumeFile]:
    """It outlasts the block only if it holds speech and is not `finished`."""
    output = Path(os.path.realpath(output))
    name = f"{output.name}.resume"
    if len(os.fsencode(name)) > _MAX_NAME_BYTES:
        name = f"{name[:50]}-{hashlib.sha256(os.fsencode(name)).hexdigest()[:16]}.resume"
    path, kept = output.with_name(name), None
    if os.path.islink(path) or (path.exists() and not path.is_file()):
        raise InvalidRequest(
            f"{path} is not a regular file; move it away, or choose another name for the output"
        )
    try:
        with locked(path, output, mode=0o600) as file:
            yield (kept := ResumeFile(file, path))
    finally:
        if kept and (kept.finished or kept.header is None):
            path.unlink(missing_ok=True)
