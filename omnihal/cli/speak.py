"""`omnihal speak`."""

import sys
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from omnihal.cli.flags import LoadFlags, ModelArgument, SamplingFlags
from omnihal.cli.progress import FIRST_STEP, progress, where
from omnihal.cli.text_input import read_text

_OUTPUT_HELP = "A .wav, .pcm, .flac, .mp3, .opus, .ogg, .aac or .m4a file."


@dataclass(frozen=True)
class SpeechFlags:
    voice: Annotated[str | None, Option(help="One of the checkpoint's, or on Base a saved one.")] = None
    language: Annotated[str, Option(help="english, chinese, and so on.")] = "auto"
    instructions: Annotated[str | None, Option(help="How to speak or, on VoiceDesign, who speaks.")] = None
    ref_audio: Annotated[Path | None, Option(help="A clip of the voice to clone, on Base.")] = None
    ref_text: Annotated[str | None, Option(help="The words of that clip.")] = None
    x_vector_only_mode: Annotated[bool | None, Option(help="Clone without the clip's words.")] = None
    non_streaming_mode: Annotated[bool | None, Option(help="Put all the text in the prompt.")] = None
    max_frames: Annotated[int | None, Option(help="The most frames in all, at 12.5 a second.")] = None
    speed: Annotated[float | None, Option(help="From 0.25 to 4, at the same pitch.")] = None


def speak(
    model: ModelArgument,
    output: Annotated[Path, Option("--output", "-o", help=_OUTPUT_HELP)],
    speech: SpeechFlags,
    load: LoadFlags,
    sampling: SamplingFlags,
    text: Annotated[str | None, Argument(help="Left out, it is read from standard input.")] = None,
    file: Annotated[Path | None, Option(help="Read the text from this file.")] = None,
) -> None:
    """Speak a text of any length into an audio file."""
    from omnihal.audio.file import audio_writer, check_audio_path
    from omnihal.model import Model
    from omnihal.models.families import as_speaker
    from omnihal.speech.order import Order
    from omnihal.speech.references import References
    from omnihal.speech.voices import Voices

    check_audio_path(output)
    text, plan = read_text(text, file), load.plan(model)
    options: Any = asdict(speech) | asdict(sampling)
    front_end = as_speaker(plan.front_end)
    references = References(front_end, Voices(plan.settings.voices_dir))
    Order.check(front_end, references, text, options, plan.max_context, streamed=True)  # Before the download.
    seconds = 0.0
    with audio_writer(output, front_end.blueprint.codec.sample_rate) as write:
        plan = plan.download()
        with progress(f"Loading {model}") as show, Model(plan) as loaded:
            chunks = loaded.stream_speech(text, **options)
            show(FIRST_STEP)
            for chunk in chunks:
                write(chunk.audio)
                seconds += len(chunk.audio) / chunk.sample_rate
                share = f", {chunk.characters / len(text):.0%} of the text" if chunk.characters else ""
                show(f"Spoken {seconds:.1f} s{share}")
    cut = "; stopped at the length limit" if chunk.finish_reason == "length" else ""
    print(f"omnihal: wrote {seconds:.2f} s to {output} on {where(loaded)}{cut}", file=sys.stderr)
