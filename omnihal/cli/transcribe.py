"""`omnihal transcribe`."""

import sys
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import omnihal
from omnihal.cli.flags import LoadFlags, ModelArgument
from omnihal.cli.progress import FIRST_STEP, progress, where

_OUTPUT_HELP = "A .txt, .srt, .vtt or .json file. Left out, the text is printed."


@dataclass(frozen=True)
class TranscriptionFlags:
    language: Annotated[str | None, Option(help="Such as en. Left out, it is detected.")] = None
    timestamps: Annotated[bool, Option("--timestamps", help="Print each phrase with its times.")] = False
    translate: Annotated[bool, Option("--translate", help="Write it in English.")] = False
    prompt: Annotated[str | None, Option(help="Text in the wanted style, or with names to spell.")] = None
    temperature: Annotated[float | None, Option(help="0 is greedy.")] = None
    seed: Annotated[int | None, Option(help="Makes a sampled result repeatable.")] = None
    max_tokens: Annotated[int | None, Option(help="The most for each 30 s.")] = None


def transcribe(
    model: ModelArgument,
    audio: Annotated[str, Argument(help="A recording or video of any length, or - for standard input.")],
    flags: TranscriptionFlags,
    load: LoadFlags,
    output: Annotated[Path | None, Option("--output", "-o", help=_OUTPUT_HELP)] = None,
) -> None:
    """Turn speech into text or subtitles."""
    from omnihal.audio.recording import read_recording
    from omnihal.model import Model
    from omnihal.models.protocols import as_transcriber
    from omnihal.output_file import STANDARD_INPUT, check_not_an_input
    from omnihal.transcription.transcript import clock, transcript_writer

    if audio == "-" and sys.stdin.isatty():
        raise omnihal.InvalidRequest("standard input is a terminal; pipe a recording in, or name its file")
    options: Any = asdict(flags)
    with ExitStack() as stack:
        if output:
            check_not_an_input(output, [STANDARD_INPUT if audio == "-" else audio, model, load.lora])
            write = stack.enter_context(transcript_writer(output))
            options["timestamps"] |= output.suffix.lower() != ".txt"
        plan = load.plan(model)
        processor = as_transcriber(plan.processor)
        processor.transcription(options, plan.max_context)  # These checks come before the download.
        with progress(f"Reading {audio}"):
            recording = read_recording(sys.stdin.buffer if audio == "-" else audio, processor.sample_rate)
        plan = plan.download()
        with progress(f"Loading {model}") as show, Model(plan) as loaded:
            show(FIRST_STEP)
            for chunk in loaded.stream_transcript(recording, **options):
                show(f"Heard {chunk.position:.0f} of {chunk.duration:.0f} s")
        transcript = chunk.transcript
        assert transcript is not None
        if output:
            write(transcript)
        elif flags.timestamps:
            for segment in transcript.segments:
                print(f"[{clock(segment.start)} --> {clock(segment.end)}] {segment.text.strip()}")
        elif transcript.text:
            print(transcript.text)
    heard = (
        processor.languages[transcript.language].title() if transcript.text and transcript.language else ""
    )
    wrote = f", and wrote {output}" if output else ""
    said = f"heard {heard or 'no speech'} in {transcript.duration:.1f} s on {where(loaded)}{wrote}"
    print(f"omnihal: {said}", file=sys.stderr)
