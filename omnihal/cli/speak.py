"""`omnihal speak`."""

import sys
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer

from omnihal.cli.flags import LoadFlags, ModelArgument, SamplingFlags
from omnihal.cli.progress import FIRST_STEP, progress
from omnihal.cli.text_input import read_text


def speak(
    model: ModelArgument,
    output: Annotated[Path, typer.Option("--output", "-o", help="The file to write: .wav or .pcm.")],
    load: LoadFlags,
    sampling: SamplingFlags,
    text: Annotated[str | None, typer.Argument(help="Left out, it is read from standard input.")] = None,
    file: Annotated[Path | None, typer.Option(help="Read the text from this file.")] = None,
    voice: Annotated[str | None, typer.Option(help="By default, the checkpoint's first.")] = None,
    language: Annotated[str, typer.Option(help="english, chinese, and so on.")] = "auto",
    instructions: Annotated[str | None, typer.Option(help="How to speak.")] = None,
    non_streaming_mode: Annotated[bool | None, typer.Option(help="Put all the text in the prompt.")] = None,
    max_frames: Annotated[int | None, typer.Option(help="The most frames, at 12.5 a second.")] = None,
) -> None:
    """Speak a text into an audio file."""
    from omnihal.audio_file import audio_writer, check_audio_path
    from omnihal.model import Model
    from omnihal.models.families import as_speaker

    check_audio_path(output)
    text, plan = read_text(text, file), load.plan(model)
    options: Any = {
        "voice": voice,
        "language": language,
        "instructions": instructions,
        "non_streaming_mode": non_streaming_mode,
        "max_frames": max_frames,
        **asdict(sampling),
    }
    as_speaker(plan.front_end).request(text, options, plan.max_context, streamed=True)  # Before the download.
    plan = plan.download()
    with progress(f"Loading {model}") as show, Model(plan) as loaded:
        chunks = loaded.stream_speech(text, **options)
        show(FIRST_STEP)
        seconds = 0.0
        with audio_writer(output, loaded.sample_rate) as write:
            for chunk in chunks:
                write(chunk.audio)
                seconds += len(chunk.audio) / chunk.sample_rate
                show(f"Spoken {seconds:.1f} s")
    device = f"simulated {loaded.device}" if loaded.simulated else loaded.device
    cut = "; stopped at the length limit" if chunk.finish_reason == "length" else ""
    print(f"omnihal: wrote {seconds:.2f} s to {output} on {device}{cut}", file=sys.stderr)
