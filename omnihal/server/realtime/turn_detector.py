"""Finds where a speaker starts, pauses and stops, with Silero's voice-activity model."""

import copy
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, Literal, NamedTuple

import numpy as np
import torch

from omnihal.audio.libraries import library
from omnihal.audio.resampling import Resampler

MODEL_BYTES = 3 << 20
"""The model keeps a stream's state inside, so each detector has a copy."""
PAUSE_MS = 200
"""Silence after which a turn may be over. It is also what is kept after the last word."""
_RATE, _WINDOW, _WINDOW_MS = 16_000, 512, 32
_HYSTERESIS = 0.15


class Mark(NamedTuple):
    kind: Literal["started", "paused", "resumed", "stopped"]
    """A stop always follows a pause."""
    ms: int


class TurnDetector:
    """Its calls compute, so make them off the event loop."""

    def __init__(self, rate: int, start_ms: int) -> None:
        self._model, self._resampler = copy.deepcopy(_model()), Resampler(rate, _RATE)
        self._left = np.zeros(0, np.float32)
        self._ms, self._speaking, self._paused = start_ms, False, False
        self._silent_from: int | None = None

    def add(self, threshold: float, silence_ms: int, pcm: bytes) -> list[Mark]:
        samples = np.frombuffer(pcm, "<i2").astype(np.float32)
        audio = np.concatenate([self._left, self._resampler.add(samples / np.float32(32768), last=False)])
        windows, self._left = np.split(audio, [len(audio) // _WINDOW * _WINDOW])
        with _one_thread():
            chances = [self._model(x, _RATE).item() for x in torch.from_numpy(windows).view(-1, _WINDOW)]
        return [mark for chance in chances for mark in self._follow(chance, threshold, silence_ms)]

    def end_turn(self) -> None:
        """Speech that goes on starts another."""
        self._speaking, self._paused, self._silent_from = False, False, None

    def _follow(self, chance: float, threshold: float, silence_ms: int) -> list[Mark]:
        start, marks = self._ms, []
        self._ms += _WINDOW_MS
        if chance >= threshold:
            if self._paused or not self._speaking:
                marks.append(Mark("resumed" if self._speaking else "started", start))
            self._speaking, self._paused, self._silent_from = True, False, None
        elif self._speaking and chance < max(threshold - _HYSTERESIS, threshold / 2):
            self._silent_from = start if self._silent_from is None else self._silent_from
            if not self._paused and self._ms - self._silent_from >= min(PAUSE_MS, silence_ms):
                self._paused = True
                marks.append(Mark("paused", self._ms))
            if self._ms - self._silent_from >= silence_ms:
                self.end_turn()
                marks.append(Mark("stopped", self._ms))
        return marks


@contextmanager
def _one_thread() -> Iterator[None]:
    """For this thread, for good: the model is too small to gain by more.

    torch gives the last number that was set to each new thread too, such as a restarted engine's, so another
    thread sets that back.
    """
    if (before := torch.get_num_threads()) > 1:
        torch.set_num_threads(1)
    try:
        yield
    finally:
        if before > 1:
            (other := threading.Thread(target=torch.set_num_threads, args=(before,))).start()
            other.join()


@cache
def _model() -> Any:
    with _one_thread():  # The import sets torch's number of threads.
        model = library("silero_vad", "finding the end of a turn").load_silero_vad()
    for weight in model.parameters():  # Otherwise its state would keep a record of every window.
        weight.requires_grad_(False)
    return model
