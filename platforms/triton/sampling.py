"""The `sample` op: one kernel for a vocabulary that fits in registers, and two for a larger one."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from omnihal.platforms.ops.sampling import Draw, Penalty
from omnihal.platforms.triton.launch import (
    await_previous,
    blocks,
    clamp,
    dense_rows,
    launch_options,
    power_of_two,
    release_next,
)
from omnihal.platforms.triton.sampling_steps import (
    SETTINGS,
    adjusted_logits,
    first_where,
    gumbel_noise,
    sample_token,
    store_token,
)
from omnihal.platforms.triton.sampling_wide import choose, survey

_TILE = 4096
"""The most scores that a program holds."""
_SURVEY_TILE = 2048


@triton.jit(do_not_specialize=SETTINGS)
def _sample(
    logits: tl.tensor,
    allowed: tl.tensor,
    factors: tl.tensor,
    seen: tl.tensor,
    slots: tl.tensor,
    faults: tl.tensor,
    logits_stride: tl.tensor,
    allowed_stride: tl.tensor,
    temperatures: tl.tensor,
    seeds: tl.tensor,
    steps: tl.tensor,
    codebook: tl.tensor,
    top_ks: tl.tensor,
    top_ps: tl.tensor,
    out: tl.tensor,
    VOCABULARY: tl.constexpr,
    BLOCK: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    release_next(DEPENDENT)
    row = tl.program_id(0).to(tl.int64)
    ids = tl.arange(0, BLOCK)
    await_previous(DEPENDENT)
    temperature, top_k, top_p = tl.load(temperatures + row), tl.load(top_ks + row), tl.load(top_ps + row)
    seed, step = tl.load(seeds + row), tl.load(steps + row)
    scores = adjusted_logits(
        logits, allowed, factors, seen, slots, faults, logits_stride, allowed_stride, row, ids, VOCABULARY
    )
    if temperature == 0:
        token = first_where(scores == tl.max(scores), ids)
    else:
        kept = tl.where((top_k > 0) & (top_k < VOCABULARY), top_k, VOCABULARY).to(tl.int32)
        token = sample_token(scores, gumbel_noise(seed, step, codebook, ids), ids, temperature, kept, top_p)
    store_token(out, seen, slots, row, token, VOCABULARY)


def sample(
    logits: Tensor,
    settings: Draw,
    codebook: int,
    penalty: Penalty | None,
    allowed: Tensor | None,
    *,
    dependent: bool,
) -> Tensor:
    logits, (rows, vocabulary) = dense_rows(logits), logits.shape
    allowed = None if allowed is None else dense_rows(allowed)
    factors, seen, slots = penalty or (None, None, None)
    inputs = (
        logits, allowed, factors, seen, slots, settings.faults,
        logits.stride(0), 0 if allowed is None else allowed.stride(0),
        settings.temperature, settings.seed, settings.step, codebook, settings.top_k, settings.top_p,
    )  # fmt: skip
    out, options = logits.new_empty(rows, dtype=torch.int64), launch_options(dependent)
    if vocabulary <= _TILE:
        block = power_of_two(vocabulary)
        _sample[(rows,)](
            *inputs, out, vocabulary, block,
            num_warps=clamp(block // 256, 1, 8), **options,
        )  # fmt: skip
        return out

    group = clamp(power_of_two(vocabulary) // _TILE, 32, _SURVEY_TILE)
    programs, each, shortlist = blocks(vocabulary, _SURVEY_TILE), _SURVEY_TILE // group, _TILE // group
    groups = programs * each
    scores, noise = logits.new_empty(2, rows, groups * group, dtype=torch.float32)
    peaks = logits.new_empty(rows, groups, dtype=torch.float32)
    winners, shortlists = (logits.new_empty(rows, size, dtype=torch.int32) for size in (groups, shortlist))
    survey[rows, programs](
        *inputs, scores, noise, peaks, winners, vocabulary, groups, group, each, num_warps=8, **options
    )
    choose[(rows,)](
        scores, noise, peaks, winners, shortlists, seen, slots,
        settings.temperature, settings.top_k, settings.top_p, out,
        vocabulary, groups, group, power_of_two(groups), shortlist, 2 * _TILE, num_warps=16, **options,
    )  # fmt: skip
    return out
