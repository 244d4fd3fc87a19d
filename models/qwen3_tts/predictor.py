"""The code predictor: a small decoder that finishes a frame, one code a pass."""

import torch
from torch import Tensor

from omnihal.models.transformer import Transformer, TransformerConfig
from omnihal.platforms.ops.paged_batch import PagedBatch, Rope
from omnihal.platforms.ops.table import OpTable
from omnihal.runtime.layers.linear import ColumnLinear
from omnihal.runtime.layers.sampler import Sampler
from omnihal.runtime.loading.weights import Weights

PREDICTOR_SAMPLER = 1


class CodePredictor:
    """Its cache starts empty at every frame, so it is scratch memory: each batch row has fixed pages."""

    def __init__(
        self,
        config: TransformerConfig,
        weights: Weights,
        ops: OpTable,
        tables: Tensor,
        codebook_size: int,
        max_batch: int,
    ) -> None:
        codebooks, _, talker_width = tables.shape
        self._ops, self._tables = ops, tables
        self.narrow = None
        if talker_width != config.width:
            self.narrow = ColumnLinear(
                weights.unquantised, ops, talker_width, {"small_to_mtp_projection": config.width}, bias=True
            )
        self.stack = Transformer(config, weights / "model", ops)
        self.heads = [
            ColumnLinear(weights.unquantised / "lm_head", ops, config.width, {str(index): codebook_size})
            for index in range(codebooks - 1)
        ]
        page_size = ops.page_size(self.stack.attention.spec())
        pages = -(-codebooks // page_size)
        self._caches = self.stack.attention.allocate(max_batch * pages, page_size)
        self._reads_whole_pages, self._pages = ops.reads_whole_pages(page_size), pages
        table = torch.arange(max_batch * pages, device="cpu").view(max_batch, pages)
        spans = [range(2), *(range(position, position + 1) for position in range(2, codebooks))]
        self._passes = [self._plan(span, table, page_size, weights.device) for span in spans]

    def _plan(
        self, span: range, table: Tensor, page_size: int, device: torch.device
    ) -> tuple[Rope, PagedBatch]:
        """A pass's positions never change, so its tables are made once, for the largest batch."""
        positions, lengths = torch.tensor(span, device="cpu"), [span.stop] * len(table)
        write_at = (table[:, :1] * page_size + positions).flatten()
        on_device = torch.tensor(lengths, dtype=torch.int32, device="cpu").to(device)
        rope = self.stack.rotary(positions.repeat(len(table))[:, None].to(device))
        return rope, PagedBatch(table.int().to(device), on_device, write_at.to(device), lengths)

    def __call__(self, hidden: Tensor, first_code: Tensor, sampler: Sampler) -> Tensor:
        """Whole frames [batch, codebooks], from the talker's normalised hidden state and its code."""
        size, codes = len(hidden), [first_code]
        if self._reads_whole_pages:  # The kernel reads unwritten values, where an earlier frame may have NaN.
            for cache in self._caches:
                cache.values[: size * self._pages].zero_()
        for index, (head, (rope, batch)) in enumerate(zip(self.heads, self._passes, strict=True)):
            x = self._ops.embed(self._tables[index : index + 1], codes[-1][:, None])
            if index == 0:
                x = torch.stack([hidden, x], 1).flatten(0, 1)
            rows = len(x)
            x = self.stack(
                self.narrow(x) if self.narrow else x,
                Rope(rope.cos[:rows], rope.sin[:rows], rope.slices),
                self._caches,
                PagedBatch(
                    batch.table[:size], batch.lengths[:size], batch.write_at[:rows], batch.host_lengths[:size]
                ),
            )
            last = x.view(size, -1, x.shape[1])[:, -1].contiguous()
            codes.append(sampler.sample(head(last, self.stack.norm), index + 1, PREDICTOR_SAMPLER))
        return torch.stack(codes, 1)
