"""Self-attention for a packed step, in which prompts of any length lie beside decoding sequences."""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from omnihal.platforms.ops.attention import SELF_ATTENTION, written_pages
from omnihal.platforms.ops.cache_samples import rotation_sample, sample_cache
from omnihal.platforms.ops.op import Op, Runner, awkward, bucket
from omnihal.platforms.ops.paged_batch import HeadNorms, KVCache, PackedBatch, PagedBatch, Rope
from omnihal.platforms.ops.random_tensors import RandomTensors

F32 = torch.float32
_SHORT_CONTEXT = 256
"""Sequences up to this long share a batch however much their lengths differ."""


class PackedSpec(NamedTuple):
    dtype: torch.dtype
    tokens: int
    heads: int
    kv_heads: int
    head_dim: int
    page_size: int = 16
    window: int | None = None
    norms: int = 0
    slices: tuple[int, ...] = ()
    fp8_cache: bool = False


def packed_attention(
    run: Runner, qkv: Tensor, norms: HeadNorms | None, rope: Rope, cache: KVCache, packed: PackedBatch
) -> Tensor:
    """`self_attention` for each of the batch's equal-row parts.

    The parts follow the offsets on the host, so only a kernel for this op can be captured in a graph.
    """
    page_size, results = cache.keys.shape[1], []
    for part in _equal_row_parts(packed):
        tokens = slice(packed.host_offsets[part.start], packed.host_offsets[part.stop])
        lengths = list(packed.host_lengths[part])
        table = packed.table[part, : -(-max(lengths) // page_size)].contiguous()
        batch = PagedBatch(table, packed.lengths[part], packed.write_at[tokens], lengths)
        own_rope = Rope(rope.cos[tokens], rope.sin[tokens], rope.slices)
        results.append(run(SELF_ATTENTION, qkv[tokens], norms, own_rope, cache, batch))
    return torch.cat(results)


def _equal_row_parts(packed: PackedBatch) -> Iterator[slice]:
    """Each prompt alone, and neighbouring single tokens together.

    Reference attention charges every sequence of a batch for the longest, so those have like lengths.
    """

    def kind(sequence: int) -> tuple[int, int]:
        tokens = packed.host_offsets[sequence + 1] - packed.host_offsets[sequence]
        octave = (packed.host_lengths[sequence] // _SHORT_CONTEXT).bit_length()
        return tokens, octave if tokens == 1 else sequence

    for (tokens, _), group in itertools.groupby(range(len(packed.host_lengths)), kind):
        sequences = list(group)
        if tokens:
            yield slice(sequences[0], sequences[-1] + 1)


def _spec(
    qkv: Tensor, norms: HeadNorms | None, rope: Rope, cache: KVCache, packed: PackedBatch
) -> PackedSpec:
    _, page_size, kv_heads, dim = cache.keys.shape
    sizes = (bucket(qkv.shape[0]), qkv.shape[1] // dim - 2 * kv_heads, kv_heads, dim, page_size)
    slices = rope.slices if len(rope.slices) > 1 else ()
    return PackedSpec(qkv.dtype, *sizes, cache.window, norms.parts if norms else 0, slices, cache.is_fp8)


def packed_sample(spec: PackedSpec, make: RandomTensors, context: int = 300) -> tuple[Any, ...]:
    """Places for three single tokens and three prompts. One or more of each stay empty."""
    tokens, choices = awkward(spec.tokens), make.choices
    singles = choices.randint(min(tokens, 1), min(tokens, 2))
    first = choices.randint(0, (tokens - singles) // 2)
    counts = [*(int(place < singles) for place in range(3)), first, 0, tokens - singles - first]
    lengths = [count + choices.randint(1, 40 if place % 2 else context) for place, count in enumerate(counts)]
    most = (1, 1, 1, tokens // 2, 0, tokens)
    room = [count + (40 if place % 2 else context) for place, count in enumerate(most)]
    cache, table, write_at = sample_cache(spec, make, lengths, counts, room, written=False)
    offsets = [0, *itertools.accumulate(counts)]
    on_device = make.tensor(lengths, torch.int32), make.tensor(offsets, torch.int32)
    packed = PackedBatch(table, on_device[0], write_at, lengths, on_device[1], offsets, prompts=3)
    return *rotation_sample(spec, make, tokens), cache, packed


PACKED_ATTENTION = Op(
    "packed_attention",
    packed_attention,
    _spec,
    packed_sample,
    (
        PackedSpec(F32, 128, 16, 8, 128, norms=1),
        PackedSpec(F32, 16, 9, 3, 64),
        PackedSpec(F32, 32, 4, 2, 16, page_size=256, window=72),
        PackedSpec(F32, 16, 2, 1, 32, fp8_cache=True),
        PackedSpec(F32, 64, 4, 2, 24, norms=2, slices=(12, 6, 6)),
    ),
    roundings=2.5,
    writes=written_pages,
    fuses=True,
    hides_errors=False,
)
