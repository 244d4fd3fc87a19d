"""Changes the speed of audio and keeps its pitch, with FFmpeg's atempo filter."""

from contextlib import suppress
from fractions import Fraction

import numpy as np

from omnihal.audio.libraries import library
from omnihal.audio.samples import Audio, check_rate
from omnihal.runtime import checks

MIN_SPEED, MAX_SPEED = 0.25, 4.0
_BLOCK_SECONDS = 0.02


class Tempo:
    """n samples become round(n / speed), the same ones however they are cut. Speed 1 needs no PyAV."""

    def __init__(self, speed: float, sample_rate: int) -> None:
        self._speed = checks.number("speed", speed, MIN_SPEED, MAX_SPEED)
        self._sample_rate = check_rate(sample_rate)
        self.changes_speed = self._speed != 1
        if not self.changes_speed:
            return
        self._av = library("av", "a speed other than 1")
        self._block = round(_BLOCK_SECONDS * sample_rate)
        self._input = self._output = np.zeros(0, np.float32)
        self._received = self._pushed = self._returned = 0
        # One filter goes no slower than 0.5, and above 2 it skips samples instead of blending them.
        factors = [self._speed] if 0.5 <= self._speed <= 2 else [self._speed**0.5] * 2
        graph = self._graph = self._av.filter.Graph()
        with suppress(AttributeError):  # An older PyAV has no such setting.
            graph.threads = 1  # Otherwise it starts one for each core, and only the collector ends them.
        source = graph.add_abuffer(
            format="flt", sample_rate=sample_rate, layout="mono", time_base=Fraction(1, sample_rate)
        )
        filters = [graph.add("atempo", repr(factor)) for factor in factors]
        graph.link_nodes(source, *filters, graph.add("abuffersink")).configure()

    def add(self, audio: Audio, last: bool) -> Audio:
        if not self.changes_speed:
            return audio
        self._received += len(audio)
        owed = round(self._received / self._speed) - self._returned
        waiting, pieces = np.concatenate([self._input, audio], dtype=np.float32), [self._output]
        while len(waiting) >= self._block:
            pieces += self._push(waiting[: self._block])
            waiting = waiting[self._block :]
        output = np.concatenate(pieces)
        # The filter's own flush comes out short by up to 0.2 s, so silence pushes the end through instead.
        while last and len(output) < owed:
            output = np.concatenate([output, *self._push(np.pad(waiting, (0, self._block - len(waiting))))])
            waiting = waiting[:0]
        self._input, self._output, output = waiting, output[owed:], output[:owed]
        self._returned += len(output)
        return output

    def _push(self, block: Audio) -> list[Audio]:
        frame = self._av.AudioFrame.from_ndarray(block[None], format="flt", layout="mono")
        frame.sample_rate, frame.pts = self._sample_rate, self._pushed
        self._pushed += len(block)
        self._graph.push(frame)
        pieces = []
        while True:
            try:
                pieces.append(self._graph.pull().to_ndarray()[0])
            except BlockingIOError:
                return pieces
