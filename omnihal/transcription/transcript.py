"""A transcript, and its forms: plain text, subtitles or JSON."""

import html
import json
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field

from omnihal.models.protocols.transcription import Segment
from omnihal.output_file import OutputFile, check_output_path, reported


@dataclass(frozen=True)
class Transcript:
    text: str
    language: str | None
    """The code of the language that is spoken. None if it was not given, and nobody speaks."""
    segments: tuple[Segment, ...] = field(repr=False)
    duration: float
    """The recording's, in seconds."""

    def __str__(self) -> str:
        return self.text

    def save(self, path: str | os.PathLike[str]) -> None:
        """The suffix picks the format: .txt, .srt, .vtt or .json."""
        with transcript_writer(path) as write:
            write(self)


def as_text(transcript: Transcript) -> str:
    return transcript.text + "\n"


def as_srt(transcript: Transcript) -> str:
    cues = enumerate(_cues(transcript, ","), 1)
    return "".join(f"{number}\n{times}\n{text.replace('-->', '->')}\n\n" for number, (times, text) in cues)


def as_vtt(transcript: Transcript) -> str:
    cues = (f"{times}\n{html.escape(text, quote=False)}\n\n" for times, text in _cues(transcript, "."))
    return "WEBVTT\n\n" + "".join(cues)


def as_json(transcript: Transcript) -> str:
    return json.dumps(asdict(transcript), ensure_ascii=False) + "\n"


SUFFIXES = {".txt": as_text, ".srt": as_srt, ".vtt": as_vtt, ".json": as_json}


@contextmanager
def transcript_writer(path: str | os.PathLike[str]) -> Iterator[Callable[[Transcript], None]]:
    """Fails at once if the path cannot be written. The block writes a transcript in the suffix's format."""
    target = check_output_path(path, SUFFIXES)

    def write(transcript: Transcript) -> None:
        with reported(target):
            output.file.write(SUFFIXES[target.suffix.lower()](transcript).encode())

    with OutputFile(target) as output:
        yield write


def _cues(transcript: Transcript, point: str) -> Iterator[tuple[str, str]]:
    """Each text is one line, since a blank one would end its cue."""
    for segment in transcript.segments:
        yield (
            f"{clock(segment.start, point)} --> {clock(segment.end, point)}",
            " ".join(segment.text.split()),
        )


def clock(seconds: float, point: str = ".") -> str:
    minutes, milliseconds = divmod(round(seconds * 1000), 60_000)
    return f"{minutes // 60:02}:{minutes % 60:02}:{milliseconds // 1000:02}{point}{milliseconds % 1000:03}"
