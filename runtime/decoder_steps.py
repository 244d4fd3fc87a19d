"""The device work of a streaming decoder, and each stream's state. Slot 0 is spare."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch

from omnihal.platforms.ops.paged_batch import PagedBatch
from omnihal.platforms.ops.table import OpTable
from omnihal.runtime.graph_registry import GraphRegistry, powers_of_two
from omnihal.runtime.pipeline import StreamingDecoder
from omnihal.runtime.rows import Ints
from omnihal.runtime.snapshot_ring import Lease, Place, StepOutput
from omnihal.runtime.stage import Step, StepRunner
from omnihal.runtime.step_inputs import Arrays, StepInputs, Tensors, padded

CHUNK_FRAMES = (1, 2, 4, 8)
LAUNCH_FRAMES = 64
"""The most frames in one launch. It bounds the activations, and how long other work waits."""


@dataclass(frozen=True)
class Piece:
    slot: int
    position: int
    frames: Ints
    """Only a stream's last piece may be shorter than the chunk, since padding spoils the state."""


class DecoderSteps:
    """Each slot has a ring of KV pages. A step's table lists them from the window's first page on."""

    def __init__(self, model: StreamingDecoder, ops: OpTable, graphs: GraphRegistry, slots: int) -> None:
        self._model, self._graphs, self.slots = model, graphs, slots
        attention = model.attention
        assert attention.window is not None
        self._reach = attention.window - 1
        self._page = ops.page_size(attention.spec())
        self._ring = -(-(self._page - 1 + self._reach + CHUNK_FRAMES[-1]) // self._page)
        self._caches = attention.allocate((slots + 1) * self._ring, self._page)
        device = attention.device
        self._state = torch.zeros(slots + 1, model.shape.state_size, dtype=attention.dtype, device=device)
        self._signal = torch.zeros(LAUNCH_FRAMES, model.shape.samples, dtype=torch.float32, device=device)
        self._host_lengths: dict[int, list[int]] = defaultdict(list)  # By the number of streams.
        largest = [self._inputs(self.max_streams(frames), frames, ()) for frames in CHUNK_FRAMES]
        self.runner = StepRunner(graphs, StepInputs(largest, device))

    def max_streams(self, frames: int) -> int:
        return min(self.slots, LAUNCH_FRAMES // frames)

    def decode(self, lease: Lease, frames: int, pieces: Sequence[Piece]) -> None:
        """Seals the lease. It brings each piece's samples, [frames, samples]."""
        size = self._graphs.bucket(len(pieces), powers_of_two(1, self.max_streams(frames)))
        self.runner.run(lease, self._step(size, frames), pieces)
        places = [Place(i, range(i * frames, i * frames + len(p.frames))) for i, p in enumerate(pieces)]
        lease.seal([StepOutput(self._signal[: places[-1].tokens.stop], "token")], places)

    def all_steps(self) -> Iterator[Step[Piece]]:
        for frames in reversed(CHUNK_FRAMES):
            for size in reversed(powers_of_two(1, self.max_streams(frames))):
                yield self._step(size, frames)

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
