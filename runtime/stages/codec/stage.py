"""The codec stage: gathers each request's frames into chunks, and batches equal chunks."""

from collections import defaultdict
from dataclasses import replace

import numpy as np

from omnihal.runtime.errors import EngineError
from omnihal.runtime.execution.snapshot_ring import StagingBuffers
from omnihal.runtime.messages import Failure, FinishReason, Output, Request
from omnihal.runtime.stages.codec.primer_cache import PrimerCache
from omnihal.runtime.stages.codec.steps import CodecSteps, Piece
from omnihal.runtime.stages.codec.stream import Stream
from omnihal.runtime.stages.stage import Batch, Downloads, Need


class CodecStage:
    """A stream keeps its slot while its request is preempted in the stage before."""

    def __init__(self, steps: CodecSteps) -> None:
        self.steps, self.primers = steps, PrimerCache(steps)
        self._free_slots = list(range(steps.slots, 0, -1))
        self._streams: dict[int, Stream] = {}

    def __contains__(self, id: int) -> bool:
        return id in self._streams

    @property
    def is_empty(self) -> bool:
        return not self._streams and len(self._free_slots) == self.steps.slots

    @property
    def is_crowded(self) -> bool:
        return not self._free_slots and any(not s.slot and s.is_ready for s in self._streams.values())

    def add(self, id: int, request: Request) -> None:
        self._streams[id] = Stream(id, request)

    def set_aside(self, id: int) -> None:
        """Takes an idle stream's slot. Its state is built again from its frames when it goes on."""
        stream = self._streams.get(id)
        if stream and stream.slot and not stream.is_ready:
            self._free_slots.append(stream.slot)
            stream.slot = stream.position = 0

    def remove(self, id: int) -> None:
        stream = self._streams.pop(id, None)
        if stream and stream.slot:  # A launch in flight precedes the slot's next use on the device.
            self._free_slots.append(stream.slot)

    def feed(self, output: Output) -> list[Output]:
        """Takes frames from the stage before. Returns the request's end if nothing is left to decode."""
        stream = self._streams[output.id]
        frames = stream.add(output)
        if reason := self.end_if_done(stream):
            end = Output(stream.id, frames, np.zeros(0, np.float32), reason)
            return [replace(stream.with_extras(end), extras=output.extras[:0])]
        return []

    def end_if_done(self, stream: Stream) -> FinishReason | None:
        if stream.finish_reason is None or stream.pending or stream.in_flight:
            return None
        self.remove(stream.id)
        return stream.finish_reason

    def schedule(self) -> list[Batch]:
        groups: dict[int, list[Stream]] = defaultdict(list)
        for stream in self._streams.values():
            if stream.is_ready and (stream.slot or self._free_slots):
                stream.slot = stream.slot or self._free_slots.pop()
                groups[stream.next_chunk(self.primers.start(stream))].append(stream)
        batches: list[Batch] = []
        for size, streams in sorted(groups.items()):
            most = self.steps.max_streams(size)
            if len(streams) > most:  # Those that are likely to be urgent share a launch.
                streams.sort(key=lambda stream: (not stream.streamed, not stream.is_awaited, stream.voiced))
            for some in (streams[start : start + most] for start in range(0, len(streams), most)):
                batches.append(_Chunks(self, size, some, self._need(some, most)))
        return batches

    def _need(self, streams: list[Stream], most: int) -> Need:
        awaited = [stream for stream in streams if stream.is_awaited]
        if any(s.streamed and not s.silent_frames(self.primers.start(s)) for s in awaited):
            return Need.NOW
        if awaited:
            return Need.FIRST
        is_small = len(streams) < min(most, len(self._streams) / 2)
        return Need.LATER if is_small and all(stream.can_wait for stream in streams) else Need.USUAL


class _Chunks(Batch):
    def __init__(self, stage: CodecStage, size: int, streams: list[Stream], need: Need) -> None:
        self._stage, self._size, self._streams, self.need = stage, size, streams, need
        self.ids = [stream.id for stream in streams]

    def launch(self, staging: StagingBuffers) -> None:
        stage, streams, size = self._stage, self._streams, self._size
        for stream in streams:
            stage.primers.restore(stream)
        self._pieces = [
            Piece(s.slot, s.position, np.array(s.frames[s.position : s.position + size])) for s in streams
        ]
        stage.steps.launch(staging, size, self._pieces)
        self._audible = [not stream.silent_frames(stream.position) for stream in streams]
        for stream, piece, audible in zip(streams, self._pieces, self._audible, strict=True):
            stream.voiced += audible * len(piece.frames)
            stream.position += len(piece.frames)
            stream.in_flight += 1
            stage.primers.save(stream)

    def finish(self, staging: StagingBuffers) -> None:
        self._stage.steps.finish(staging, self._size, self._pieces)

    def resolve(self, downloads: Downloads) -> list[Output | Failure]:
        replies: list[Output | Failure] = []
        for stream, piece, audible, (signal,) in zip(
            self._streams, self._pieces, self._audible, downloads, strict=True
        ):
            stream.in_flight -= 1
            if not audible or stream.id not in self._stage:
                continue
            if np.isfinite(signal).all():
                output = Output(stream.id, piece.frames, signal.reshape(-1), self._stage.end_if_done(stream))
                replies.append(stream.with_extras(output))
            else:
                error = EngineError("the decoder gave samples that are NaN or infinite; try dtype float32")
                replies.append(Failure(stream.id, error))
        return replies
