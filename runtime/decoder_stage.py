"""The streaming decoder stage: gathers each request's frames into chunks, and batches equal chunks."""

from collections import defaultdict
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from omnihal.runtime.decoder_steps import CHUNK_FRAMES, DecoderSteps, Piece
from omnihal.runtime.errors import EngineError
from omnihal.runtime.messages import Failure, FinishReason, Output
from omnihal.runtime.readings import Readings
from omnihal.runtime.rows import Ints
from omnihal.runtime.snapshot_ring import Lease
from omnihal.runtime.stage import Offer, Resolve


@dataclass
class _Stream:
    id: int
    streamed: bool
    frames: list[Ints]
    """The primer's, and then the outputs."""
    primer: int
    position: int = 0
    """Frames that the slot's state has taken in."""
    voiced: int = 0
    """Outputs whose signal has been launched. The frames before them only build the state."""
    slot: int = 0
    in_flight: int = 0
    finish_reason: FinishReason | None = None
    readings: list[Readings] = field(default_factory=list)
    """One for each output whose signal has yet to be sent."""
    prompt_readings: Readings = field(default_factory=Readings)

    def with_readings(self, output: Output) -> Output:
        """Hands over those of the output's frames, which are the oldest."""
        own, self.readings = self.readings[: len(output.ids)], self.readings[len(output.ids) :]
        of_prompt, self.prompt_readings = self.prompt_readings, Readings()
        return replace(output, readings=Readings.join(own), prompt_readings=of_prompt)

    @property
    def is_awaited(self) -> bool:
        """Only this stage stands between the caller and a first output: a first chunk, or a whole clip."""
        return self.voiced == 0 if self.streamed else self.finish_reason is not None

    @property
    def pending(self) -> int:
        return len(self.frames) - self.primer - self.voiced

    @property
    def behind(self) -> int:
        """Frames to take in silently before the next signal."""
        return self.primer + self.voiced - self.position

    def ready_chunk(self) -> int | None:
        """A listener gets one frame at once, and then chunks that grow as its buffer does."""
        size = min(self.voiced + 1, CHUNK_FRAMES[-1]) if self.streamed else CHUNK_FRAMES[-1]
        if self.pending < (1 if self.finish_reason else size):
            return None
        if self.behind:
            return max(size for size in CHUNK_FRAMES if size <= self.behind)
        return min(chunk for chunk in CHUNK_FRAMES if chunk >= min(size, self.pending))


class DecoderStage:
    """A stream keeps its slot while its request is preempted in the stage before."""

    def __init__(self, steps: DecoderSteps) -> None:
        self.steps = steps
        self.free_slots = list(range(steps.slots, 0, -1))
        self._streams: dict[int, _Stream] = {}

    def add(self, id: int, streamed: bool, primer: Ints | None) -> None:
        frames = [] if primer is None else list(primer)
        self._streams[id] = _Stream(id, streamed, frames, len(frames))

    def __contains__(self, id: int) -> bool:
        return id in self._streams

    @property
    def is_crowded(self) -> bool:
        return not self.free_slots and any(not s.slot and s.ready_chunk() for s in self._streams.values())

    def set_aside(self, id: int) -> None:
        """Takes an idle stream's slot. Its state is built again from its frames when it goes on."""
        stream = self._streams.get(id)
        if stream and stream.slot and not stream.ready_chunk():
            self.free_slots.append(stream.slot)
            stream.slot = stream.position = 0

    def remove(self, id: int) -> None:
        stream = self._streams.pop(id, None)
        if stream and stream.slot:  # A launch in flight precedes the slot's next use on the device.
            self.free_slots.append(stream.slot)

    def feed(self, output: Output) -> list[Output]:
        """Takes frames from the stage before. Returns the request's end if nothing is left to decode."""
        stream = self._streams[output.id]
        frames = output.ids[:-1] if output.finish_reason == "stop" else output.ids  # A stop is not a frame.
        if len(stream.frames) == stream.primer:
            stream.prompt_readings = output.prompt_readings
        stream.frames.extend(frames)
        stream.readings += [output.readings[index : index + 1] for index in range(len(frames))]
        stream.finish_reason = output.finish_reason
        if reason := self._end(stream):
            end = Output(stream.id, frames, np.zeros(0, np.float32), reason)
            return [replace(stream.with_readings(end), readings=output.readings[:0])]
        return []

    def offers(self) -> list[Offer]:
        groups: dict[int, list[_Stream]] = defaultdict(list)
        for stream in self._streams.values():
            size = stream.ready_chunk()
            if size and not stream.slot and self.free_slots:
                stream.slot = self.free_slots.pop()
            if size and stream.slot and len(groups[size]) < self.steps.max_streams(size):
                groups[size].append(stream)
        return [
            Offer(
                [stream.id for stream in streams],
                partial(self._launch, size, streams),
                first=any(stream.is_awaited for stream in streams),
            )
            for size, streams in groups.items()
        ]

    def _launch(self, size: int, streams: list[_Stream], lease: Lease) -> Resolve:
        pieces = [
            Piece(s.slot, s.position, np.stack(s.frames[s.position : s.position + size])) for s in streams
        ]
        self.steps.decode(lease, size, pieces)
        audible = [None if stream.behind else piece for stream, piece in zip(streams, pieces, strict=True)]
        for stream, piece in zip(streams, pieces, strict=True):
            stream.voiced += 0 if stream.behind else len(piece.frames)
            stream.position += len(piece.frames)
            stream.in_flight += 1
        return partial(self._resolve, streams, audible)

    def _resolve(
        self, streams: list[_Stream], pieces: list[Piece | None], results: list[list[NDArray[Any]]]
    ) -> list[Output | Failure]:
        replies: list[Output | Failure] = []
        for stream, piece, (signal,) in zip(streams, pieces, results, strict=True):
            stream.in_flight -= 1
            if piece is None or stream.id not in self._streams:
                continue
            if np.isfinite(signal).all():
                output = Output(stream.id, piece.frames, signal.reshape(-1), self._end(stream))
                replies.append(stream.with_readings(output))
            else:
                error = EngineError("the decoder gave samples that are NaN or infinite; try dtype float32")
                replies.append(Failure(stream.id, error))
        return replies

    def _end(self, stream: _Stream) -> FinishReason | None:
        if stream.finish_reason is None or stream.pending or stream.in_flight:
            return None
        self.remove(stream.id)
        return stream.finish_reason
