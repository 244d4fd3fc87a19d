"""`--transcriber`, with which a clip to clone needs no `--ref-text`."""

import sys
from pathlib import Path
from typing import Annotated

from typer import Option

from omnihal.cli.flags import DeviceFlags
from omnihal.cli.progress import progress

TranscriberFlag = Annotated[
    str | None,
    Option(metavar="MODEL", help="A Whisper model that finds the clip's words, if none are given."),
]


def clip_words(model: str, clip: Path, device: DeviceFlags) -> str:
    """The model has left the device when this returns."""
    from omnihal.audio.reference import Reference
    from omnihal.model import Model
    from omnihal.models.protocols import as_transcriber
    from omnihal.plan import Plan
    from omnihal.runtime.settings import Settings
    from omnihal.speech.references import checked_words

    plan = Plan.make(model, Settings.parse(**DeviceFlags.settings(device), max_batch=1))
    rate = as_transcriber(plan.processor).sample_rate
    samples, plan = Reference.of(clip).samples(rate), plan.download()
    with progress(f"Listening with {model}"), Model(plan) as loaded:
        words = checked_words(loaded.transcribe((samples, rate)).text)
    print(f"omnihal: the clip says: {words}", file=sys.stderr)
    return words
