"""The device work of a streaming decoder, and each stream's state. Slot 0 is spare."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch

from omnihal.platforms.ops.paged_batch import PagedBatch
from omnihal.platforms.ops.table import OpTable
from omnihal.runtime.execution.graph_registry import GraphRegistry, bucket_sizes
from omnihal.runtime.execution.snapshot_ring import Place, StagingBuffers, StepOutput
from omnihal.runtime.execution.step import Step, StepRunner, WarmUp
from omnihal.runtime.execution.step_inputs import Arrays, StepInputs, Tensors, padded
from omnihal.runtime.kv.page_clearing import PageClearer
from omnihal.runtime.layers.pipeline import StreamingDecoder
from omnihal.runtime.tokens import Ints

CHUNK_FRAMES = (1, 2, 4, 8)
LAUNCH_FRAMES = 64
"""The most frames in one launch, or one a slot if that is more. It bounds how long other work waits."""


@dataclass(frozen=True)
class Piece:
    slot: int
    position: int
    frames: Ints
    """Only a stream's last piece may be shorter than the chunk, since padding spoils the state."""


class CodecSteps:
    """Each slot has a ring of KV pages. A step's table lists them from the window's first page on."""

    def __init__(
        self, model: StreamingDecoder, ops: OpTable, graphs: GraphRegistry, slots: int, primers: int = 0
    ) -> None:
        """After the streams' slots come `primers` more, which only keep states."""
        self._model, self._graphs, self.slots = model, graphs, slots
        self.primer_slots = range(slots + 1, slots + 1 + primers)
        self._launch_frames = max(LAUNCH_FRAMES, slots)
        attention = model.attention
        assert attention.window is not None
        self._reach = attention.window - 1
        self._page = ops.page_size(attention.spec())
        self._ring = -(-(self._page - 1 + self._reach + CHUNK_FRAMES[-1]) // self._page)
        self._caches = attention.allocate((slots + 1 + primers) * self._ring, self._page)
        self._clearer = PageClearer(self._caches, ops)
        device = attention.device
        self._state = torch.zeros(
            slots + 1 + primers, model.shape.state_size, dtype=attention.dtype, device=device
        )
        self._signal = torch.zeros(
            self._launch_frames, model.shape.samples, dtype=torch.float32, device=device
        )
        self._host_lengths: dict[int, list[int]] = defaultdict(list)  # By the number of streams.
        largest = [self._inputs(self.max_streams(frames), frames, ()) for frames in CHUNK_FRAMES]
        self._runner = StepRunner(graphs, StepInputs(largest, device))

    def max_streams(self, frames: int) -> int:
        return min(self.slots, self._launch_frames // frames)

    def copy_slot(self, source: int, target: int) -> None:
        rings = [half.view(len(self._state), -1) for cache in self._caches for half in cache[:2]]
        for states in (self._state, *rings):
            states[target].copy_(states[source])

    def launch(self, staging: StagingBuffers, frames: int, pieces: Sequence[Piece]) -> None:
        size = self._graphs.bucket(len(pieces), self._sizes(frames))
        new_rings = [piece.slot * self._ring for piece in pieces if piece.position == 0]
        self._clearer.clear(staging, [first + page for first in new_rings for page in range(self._ring)])
        self._runner.run(staging, self._step(size, frames), pieces)

    def finish(self, staging: StagingBuffers, frames: int, pieces: Sequence[Piece]) -> None:
        """Seals the staging buffers. They bring each piece's samples, [frames, samples]."""
        places = [Place(i, range(i * frames, i * frames + len(p.frames))) for i, p in enumerate(pieces)]
        staging.seal([StepOutput(self._signal[: places[-1].tokens.stop], "token")], places)

    def warm_ups(self) -> Iterator[WarmUp]:
        steps = (
            self._step(size, frames) for frames in CHUNK_FRAMES[::-1] for size in self._sizes(frames)[::-1]
        )
        return self._runner.warm_ups(steps)

    def _sizes(self, frames: int) -> list[int]:
        """A launch of many frames costs in proportion to them, so it is padded by at most 128."""
        return bucket_sizes(1, self.max_streams(frames), 128 // frames)

    def _step(self, size: int, frames: int) -> Step[Piece]:
        return Step(f"{size} chunks of {frames} frames", partial(self._inputs, size, frames), self._work)

    def _work(self, inputs: Tensors) -> None:
        slots = inputs["slots"]
        state = self._state.index_select(0, slots).masked_fill(inputs["start"][:, None] == 0, 0)
        host_lengths = self._host_lengths[len(slots)]
        batch = PagedBatch(inputs["table"].int(), inputs["lengths"].int(), inputs["write_at"], host_lengths)
        signal, state = self._model.decode(inputs["frames"], inputs["positions"], self._caches, batch, state)
        self._state.index_copy_(0, slots, state)
        self._signal[: len(signal)].copy_(signal)

    def _inputs(self, size: int, frames: int, pieces: Sequence[Piece]) -> Arrays:
        page, ring = self._page, self._ring
        slots, start = padded([p.slot for p in pieces], size), padded([p.position for p in pieces], size)
        codes = np.zeros((size, frames, self._model.shape.width), np.int64)
        for index, piece in enumerate(pieces):
            codes[index, : len(piece.frames)] = piece.frames
        base, positions = slots[:, None] * ring, start[:, None] + np.arange(frames)
        first_page = np.maximum(start - self._reach, 0) // page
        lengths = start + frames - first_page * page
        self._host_lengths[size][:] = lengths.tolist()
        return {
            "slots": slots,
            "start": start,
            "frames": codes.reshape(size * frames, -1),
            "positions": positions.reshape(-1, 1),
            "table": base + (first_page[:, None] + np.arange(ring)) % ring,
            "lengths": lengths,
            "write_at": ((base + positions // page % ring) * page + positions % page).reshape(-1),
        }
