"""The kinds of step that an autoregressive model runs, each at the sizes of one graph."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

import torch
from torch import Tensor

from omnihal.platforms.ops.paged_batch import PackedBatch, PagedBatch
from omnihal.platforms.ops.table import OpTable
from omnihal.runtime.execution.step import Step
from omnihal.runtime.execution.step_inputs import Arrays, Tensors, padded
from omnihal.runtime.kv.slot_table import SlotTable
from omnihal.runtime.layers.pipeline import Autoregressive
from omnihal.runtime.layers.sampler import Sampler
from omnihal.runtime.limits import Limits
from omnihal.runtime.stages.autoregressive.inputs import ForwardInputs, PackedShape
from omnihal.runtime.stages.autoregressive.sampler_inputs import unmasked_sampler_inputs
from omnihal.runtime.stages.autoregressive.saved_activations import Activations
from omnihal.runtime.stages.autoregressive.scheduler import Schedule
from omnihal.runtime.stages.autoregressive.sequence import SequenceState
from omnihal.runtime.stages.autoregressive.token_budget import Chunk


class ForwardSteps:
    """`decode` also samples. `prefill` and `packed` leave each sequence's last hidden state for `sample`.

    `width` is the page table's. A warm-up that only settles kernels may ask for fewer `layers`. A step
    with no graph may be `last_only`: it then computes no other hidden states, and leaves just those.
    """

    def __init__(
        self,
        model: Autoregressive,
        ops: OpTable,
        limits: Limits,
        embed_block: Callable[[Tensor], Tensor] | None,
    ) -> None:
        self._model, self._ops, self._embed_block = model, ops, embed_block
        self.caches = model.attention.allocate(limits.pages + 1, limits.page_size)
        self.slots = SlotTable(model.shape, limits, model.attention.dtype, model.attention.device)
        self.inputs = ForwardInputs(model.shape, limits.page_size)

    def run(
        self,
        x: Tensor,
        positions: Tensor,
        batch: PagedBatch | PackedBatch,
        layers: int | None = None,
        rows: Tensor | None = None,
    ) -> Activations:
        """The model's forward pass."""
        with self._ops.collecting_routes() as routes:
            return Activations(self._model.forward(x, positions, self.caches[:layers], batch, rows), routes)

    def decode(self, size: int, width: int) -> Step[SequenceState]:
        """Leaves the activations and the logits."""

        def work(inputs: Tensors) -> tuple[Activations, Tensor | None]:
            ids = self.slots.last_outputs(inputs["owners"])
            if self._model.shape.streamed_width:
                ids = torch.cat([inputs["ids"], ids], 1)
            batch = PagedBatch(*self._pages(inputs, width))
            left = self.run(self._model.embed(ids), inputs["positions"], batch)
            return left, self._choose(left.hidden, inputs)

        return Step(f"decode of {size} over {width} pages", partial(self.inputs.decode, size), work)

    def prefill(
        self,
        size: int,
        width: int,
        graphed: bool,
        blocks: Mapping[int, Tensor] | None = None,
        layers: int | None = None,
        last_only: bool = False,
    ) -> Step[Chunk]:
        """One chunk. If it is not causal, `blocks` has its media, by the row that each block starts at."""

        def work(inputs: Tensors) -> Activations:
            x = self._embed(inputs["ids"], inputs)
            for first, media in (blocks or {}).items():
                assert self._embed_block is not None
                block = self._embed_block(media)
                x[first : first + len(block)].copy_(block)
            batch = PagedBatch(
                *self._pages(inputs, width), None if blocks is None else inputs["visible"].int()
            )
            left = self.run(x, inputs["positions"], batch, layers, inputs["last"] if last_only else None)
            self.slots.hidden.index_copy_(0, inputs["owners"], left.hidden[-1:])
            return left

        name = f"prefill of {size} {'causal' if blocks is None else 'mixed'} tokens over {width} pages"
        return Step(name, partial(self.inputs.prefill, size), work, graphed)

    def packed(
        self,
        shape: PackedShape,
        width: int,
        graphed: bool,
        layers: int | None = None,
        last_only: bool = False,
    ) -> Step[Schedule]:
        """The decoding sequences' tokens, then each chunk's, then padding."""

        def work(inputs: Tensors) -> Activations:
            fed_from, streamed = inputs["fed_from"], self._model.shape.streamed_width
            fed = self.slots.last_outputs(fed_from).masked_fill(fed_from[:, None] == 0, 0)
            ids = torch.cat([inputs["ids"][:, :streamed], inputs["ids"][:, streamed:] + fed], 1)
            offsets = inputs["offsets"].int(), self.inputs.host_offsets[len(inputs["owners"])]
            batch = PackedBatch(*self._pages(inputs, width), *offsets, shape.prompts + 1)
            x, last = self._embed(ids, inputs), inputs["last"]
            left = self.run(x, inputs["positions"], batch, layers, last if last_only else None)
            states = left.hidden if last_only else left.hidden.index_select(0, last)
            self.slots.hidden.index_copy_(0, inputs["owners"][:-1], states)
            return left

        name = f"a {'padded' if graphed else 'packed'} step of {shape.tokens} tokens over {width} pages"
        return Step(name, partial(self.inputs.packed, shape), work, graphed)

    def sample(self, size: int) -> Step[SequenceState]:
        """Leaves the logits."""

        def inputs(batch: Sequence[SequenceState]) -> Arrays:
            owners = padded([sequence.slot for sequence in batch], size)
            return unmasked_sampler_inputs(batch, size, self._model.shape.samplers) | {"owners": owners}

        def work(inputs: Tensors) -> Tensor | None:
            return self._choose(self.slots.hidden.index_select(0, inputs["owners"]), inputs)

        return Step(f"the sampling of {size}", inputs, work)

    def _embed(self, ids: Tensor, inputs: Tensors) -> Tensor:
        x = self._model.embed(ids)
        if self._model.shape.vectors:
            x = x + inputs["vectors"].to(x.dtype).index_select(0, inputs["vector_of"])
        return x

    def _pages(self, inputs: Tensors, width: int) -> tuple[Tensor, Tensor, Tensor, list[int]]:
        """The fields that both kinds of batch start with."""
        table = self.slots.pages[:, : self.slots.source_pages + width].index_select(0, inputs["owners"])
        return table, inputs["lengths"].int(), inputs["write_at"], self.inputs.host_lengths[len(table)]

    def _choose(self, hidden: Tensor, inputs: Tensors) -> Tensor | None:
        sampler = Sampler(self._ops, inputs, self.slots.seen, self.slots.results)
        self.slots.record(inputs["slots"], self._model.choose(hidden, sampler), sampler.faults)
        return sampler.logits
