"""Requests for a model that transcribes, which need no recording."""

import numpy as np

from omnihal.audio.samples import Audio
from omnihal.models.protocols import Transcribes
from omnihal.runtime.messages import Request


def buzz(seconds: float, sample_rate: int, pitch: float = 150) -> Audio:
    """It swells four times a second, and so passes for speech until a model has heard it."""
    time = np.arange(round(seconds * sample_rate)) / sample_rate
    return (0.4 * (pitch * time % 1 - 0.5) * np.sin(4 * np.pi * time) ** 4).astype(np.float32)


def hearing_requests(processor: Transcribes, max_context: int) -> list[Request]:
    """Two greedy ones, of which the second has timestamps and ends first."""
    language, rate = next(iter(processor.languages)), processor.sample_rate
    return [
        processor.transcription(
            {"language": language, "timestamps": timed, "max_tokens": tokens, "prompt": "Ahoy."}, max_context
        ).request(processor.window(buzz(2, rate, pitch)))
        for timed, tokens, pitch in ((False, 8, 150), (True, 5, 220))
    ]
