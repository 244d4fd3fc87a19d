"""Sampling, through c/sampling.c."""

import torch
from torch import Tensor

from omnihal.platforms.devices.cpu.launch import dense, launch
from omnihal.platforms.ops.sampling import (
    CODEBOOK_STEP,
    INDEX_STEP,
    MIX_FIRST,
    MIX_SECOND,
    TOKEN_STEP,
    Draw,
    Penalty,
)


def sample(
    logits: Tensor, draw: Draw, codebook: int, penalty: Penalty | None, allowed: Tensor | None
) -> Tensor:
    rows, vocabulary = logits.shape
    padded = -(-vocabulary // 16) * 16
    factor, seen, slots = penalty or (None, None, None)
    out = logits.new_empty(rows, dtype=torch.int64)
    inputs = (
        logits.contiguous(),
        *(dense(values, torch.float32) for values in (draw.temperature, draw.top_p, factor)),
        *(dense(values, torch.int64) for values in (draw.top_k, draw.seed, draw.step, slots)),
        dense(allowed, torch.bool),
    )
    written = (seen, draw.faults, out, logits.new_empty(rows, 2, padded, dtype=torch.float32))
    sizes = (logits.dtype, vocabulary, padded, 0 if seen is None else len(seen))
    noise = (MIX_FIRST, MIX_SECOND, INDEX_STEP, TOKEN_STEP, codebook * CODEBOOK_STEP)
    launch("sample", rows, vocabulary, *inputs, *written, *sizes, *noise)
    return out
