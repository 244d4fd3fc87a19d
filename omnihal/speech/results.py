"""What a speech model's calls return."""

import os
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from omnihal.audio.file import audio_writer
from omnihal.runtime.extra_outputs import Logprobs
from omnihal.runtime.messages import FinishReason


@dataclass(frozen=True, eq=False)
class Speech:
    audio: NDArray[np.float32]
    """Mono samples from -1 to 1."""
    sample_rate: int
    codes: NDArray[np.int64]
    """[frames, 16]"""
    finish_reason: FinishReason
    """`length` if the speech, or any part of a long text, was cut off at a bound."""
    prompt_tokens: int
    logprobs: list[Logprobs] | None = None
    """If asked for: of each frame's first code."""
    hidden_states: NDArray[np.float32] | None = None
    """If asked for: [frames, hidden], the talker's states that the frames were sampled from."""

    def save(self, path: str | os.PathLike[str]) -> None:
        """The suffix picks the format."""
        with audio_writer(path, self.sample_rate) as write:
            write(self.audio)


@dataclass(frozen=True, eq=False)
class SpeechChunk:
    audio: NDArray[np.float32]
    sample_rate: int
    codes: NDArray[np.int64]
    finish_reason: FinishReason | None
    """Set on the last chunk, which may hold no audio."""
    prompt_tokens: int
    """Of the parts begun so far."""
    characters: int
    """How much of the text the parts that have ended cover."""
    logprobs: list[Logprobs] | None = None
    hidden_states: NDArray[np.float32] | None = None
