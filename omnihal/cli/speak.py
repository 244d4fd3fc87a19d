"""`omnihal speak`."""

import sys
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from omnihal.cli.clip_words import TranscriberFlag, clip_words
from omnihal.cli.flags import LoadFlags, ModelArgument, SamplingFlags
from omnihal.cli.progress import FIRST_STEP, progress, where
from omnihal.cli.text_input import text_source

_OUTPUT_HELP = "A .wav, .pcm, .flac, .mp3, .opus, .ogg, .aac or .m4a file."


@dataclass(frozen=True)
class SpeechFlags:
    voice: Annotated[str | None, Option(help="One of the checkpoint's, or on Base a saved one.")] = None
    language: Annotated[str, Option(help="A name or a tag: english, en, en-US, zh.")] = "auto"
    instructions: Annotated[str | None, Option(help="How to speak or, on VoiceDesign, who speaks.")] = None
    ref_audio: Annotated[Path | None, Option(help="A clip of the voice to clone, on Base.")] = None
    ref_text: Annotated[str | None, Option(help="The words of that clip.")] = None
    x_vector_only_mode: Annotated[bool | None, Option(help="Clone without the clip's words.")] = None
    non_streaming_mode: Annotated[bool | None, Option(help="Put all the text in the prompt.")] = None
    min_frames: Annotated[int | None, Option(help="Frames before it may end. 2 is Qwen's rule.")] = None
    max_frames: Annotated[int | None, Option(help="The most frames in all, at 12.5 a second.")] = None
    speed: Annotated[float | None, Option(help="From 0.25 to 4, at the same pitch.")] = None


def speak(
    model: ModelArgument,
    output: Annotated[Path, Option("--output", "-o", help=_OUTPUT_HELP)],
    speech: SpeechFlags,
    load: LoadFlags,
    sampling: SamplingFlags,
    text: Annotated[str | None, Argument(help="Left out, it is read from standard input.")] = None,
    file: Annotated[Path | None, Option(help="Read the text from this file: plain, or .md.")] = None,
    encoding: Annotated[str | None, Option(help="Of that file, if not Unicode: cp1252, gb18030, ...")] = None,
    transcriber: TranscriberFlag = None,
    resume: Annotated[bool, Option("--resume", help="Go on where this command was interrupted.")] = False,
) -> None:
    """Speak a text of any length into an audio file."""
    from omnihal.audio.file import check_audio_path
    from omnihal.cli.book import read_book
    from omnihal.cli.recital import open_recital
    from omnihal.model import Model
    from omnihal.models.protocols import as_speaker
    from omnihal.output_file import check_not_an_input
    from omnihal.speech.order import Order
    from omnihal.speech.references import References
    from omnihal.speech.voices import Voices

    target = check_audio_path(output)
    voices = Voices(load.voices_dir)
    check_not_an_input(output, [text_source(text, file), speech.ref_audio, voices.folder, model, load.lora])
    text, plan = read_book(text, file, encoding), load.plan(model)
    options: Any = asdict(speech) | asdict(sampling)
    processor = as_speaker(plan.processor)
    has_words = speech.ref_text or speech.x_vector_only_mode
    if transcriber and processor.clip_encoder and speech.ref_audio and not has_words:
        options["ref_text"] = clip_words(transcriber, speech.ref_audio, load)
    references = References(processor, voices)
    order = Order.check(processor, references, text, options, plan.max_context, streamed=True)
    with open_recital(target, order, options, resume) as recital:
        plan = plan.download()  # Only now, when the request and the output have passed their checks.
        with progress(f"Loading {model}") as show, Model(plan) as loaded:

            def report(share: float) -> None:
                show(f"Spoken {recital.seconds:.1f} s" + (f", {share:.0%} of the text" if share else ""))

            show(FIRST_STEP)
            reason = recital.speak(plan, loaded, report)
    cut = "; stopped at the length limit" if reason == "length" else ""
    print(f"omnihal: wrote {recital.seconds:.2f} s to {output} on {where(loaded)}{cut}", file=sys.stderr)
