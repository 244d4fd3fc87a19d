"""Real speech for tests, from espeak-ng, and the real Whisper that hears it."""

import io
import os
import shutil
import subprocess
import wave
from functools import cache

import numpy as np
import pytest

from omnihal.audio.resampling import Resampler
from omnihal.conformance.transcribing import buzz
from omnihal.plan import Plan
from omnihal.runtime.settings import Settings

WHISPER = "openai/whisper-tiny"
RATE = 16_000


def whisper_folder():
    if os.environ.get("HF_HUB_OFFLINE") == "1":
        pytest.skip("Whisper needs a download")
    return Plan.make(WHISPER, Settings(device="cpu")).download().checkpoint.folder


@cache
def say(text, voice="en-us"):
    """(samples, 16000). The test is skipped where there is no espeak-ng."""
    if not shutil.which("espeak-ng"):
        pytest.skip("needs espeak-ng on PATH: apt-get install espeak-ng")
    command = ["espeak-ng", "--stdout", "-v", voice, "-s", "140", text]
    with wave.open(io.BytesIO(subprocess.run(command, capture_output=True, check=True).stdout)) as file:
        samples = np.frombuffer(file.readframes(2**30), "<i2").astype(np.float32) / 32768
        return Resampler(file.getframerate(), RATE).add(samples, last=True), RATE


def syllables(seconds):
    """Enough like speech for random weights to be asked."""
    return buzz(seconds, RATE)
