"""Whisper's entrants in `python -m benchmarks.cpu`. They hear the same speech, which espeak-ng makes."""

import subprocess
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

import omnihal
from benchmarks.race import Entrant, Started
from omnihal.audio.recording import read_recording
from omnihal.audio.samples import Audio
from omnihal.models.whisper.spectrogram import SAMPLE_RATE

TURN = "What is the capital of France, and how many people live there?"
TALK = """
Good morning, and welcome on board. The crossing takes about three hours, and the weather is fine today.
You can buy food and drinks on the upper deck. Please keep your bags with you at all times, and do not leave
children alone near the water. If you hear the alarm, stay calm and follow the people in yellow jackets.
They will show you the way to the boats. On the left side you will soon see the old castle, which was built
many hundred years ago. A king lived there with his family, and today it is a museum. On the right side there
is a small island with a white house. Nobody lives there in the winter. When we arrive, the train to the
city will be waiting at the station. You do not need a new ticket. Thank you for listening, and we hope that
you enjoy the trip.
"""
_LEAST_SECONDS = 1
"""Of a round, which hears a short recording several times."""


def _started(hear: Callable[[Audio], str], text: str, note: str) -> Started:
    wav = subprocess.run(
        ["espeak-ng", "--stdout", "-v", "en-us", "-s", "140", text], capture_output=True, check=True
    )
    recording = read_recording(wav.stdout, SAMPLE_RATE)
    samples = recording.read(0, recording.samples).copy()

    def timer() -> float:
        begun, count = time.perf_counter(), 0
        while (seconds := time.perf_counter() - begun) < _LEAST_SECONDS:
            hear(samples)
            count += 1
        return count * len(samples) / SAMPLE_RATE / seconds

    return timer, f"{note}; {len(hear(samples).split())} words of {len(text.split())}"


def _ours(name: str, text: str, stack: ExitStack) -> Started:
    model = stack.enter_context(omnihal.load(name, device="cpu"))
    return _started(lambda samples: model.transcribe(samples, language="en").text, text, model.dtype)


def _faster_whisper(name: str, text: str, stack: ExitStack) -> Started:
    """Greedy, with no retries and no earlier text. Like omnihal, it times only what is over one window."""
    from ctranslate2.converters import TransformersConverter
    from faster_whisper import WhisperModel

    folder = Path(stack.enter_context(tempfile.TemporaryDirectory())) / "model"
    TransformersConverter(name, copy_files=["tokenizer.json"]).convert(str(folder))
    model = WhisperModel(str(folder), "cpu", compute_type="float32", cpu_threads=torch.get_num_threads())
    options = {"language": "en", "beam_size": 1, "temperature": 0, "condition_on_previous_text": False}

    def hear(samples: Audio) -> str:
        segments, _ = model.transcribe(samples, without_timestamps=text == TURN, **options)
        return "".join(segment.text for segment in segments)

    return _started(
        hear, text, f"{metadata.version('faster-whisper')}, CTranslate2 {metadata.version('ctranslate2')}"
    )


def _race(size: str, what: str, text: str) -> tuple[Any, ...]:
    name, needs = f"openai/whisper-{size}", ("faster_whisper", "transformers")
    return (
        f"Whisper {size}, real weights, {what}, times real time",
        Entrant("omnihal", partial(_ours, name, text)),
        Entrant("faster-whisper float32", partial(_faster_whisper, name, text), needs),
    )


WORKS = {
    f"whisper-{size}-{work}": _race(size, what, text)
    for size in ("tiny", "base")
    for work, what, text in (("turn", "a question", TURN), ("talk", "a minute's talk", TALK))
}
