"""Sampling from a vocabulary that one program cannot hold.

`survey` spreads a row over many programs, and sums up each small group of tokens. `choose` then reads only
those summaries for a greedy or an untruncated sample, and only the best groups for a small top-k. Any other
setting makes it scan the row.
"""

import triton
import triton.language as tl

from omnihal.platforms.triton.launch import await_previous, release_next
from omnihal.platforms.triton.sampling_steps import (
    INF,
    LOWEST,
    SETTINGS,
    adjusted_logits,
    first_where,
    float_at,
    floor_of_best,
    gumbel_noise,
    sample_token,
    scale,
    store_token,
)


@triton.jit(do_not_specialize=SETTINGS)
def survey(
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
    all_scores: tl.tensor,
    all_noise: tl.tensor,
    peaks: tl.tensor,
    winners: tl.tensor,
    VOCABULARY: tl.constexpr,
    GROUPS: tl.constexpr,
    GROUP: tl.constexpr,
    BLOCK_GROUPS: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """Gives each group's highest score, and the token that sampling from that group alone gives."""
    release_next(DEPENDENT)
    row = tl.program_id(0).to(tl.int64)
    group = tl.program_id(1) * BLOCK_GROUPS + tl.arange(0, BLOCK_GROUPS)
    ids = group[:, None] * GROUP + tl.arange(0, GROUP)[None, :]
    await_previous(DEPENDENT)
    temperature, seed, step = tl.load(temperatures + row), tl.load(seeds + row), tl.load(steps + row)
    top_k, top_p = tl.load(top_ks + row), tl.load(top_ps + row)
    scores = adjusted_logits(
        logits, allowed, factors, seen, slots, faults, logits_stride, allowed_stride, row, ids, VOCABULARY
    )
    peak = tl.max(scores, 1)
    noisy, noise = scores, scores
    if temperature != 0:
        noise = gumbel_noise(seed, step, codebook, ids)
        noisy = scale(scores, peak[:, None], temperature) + noise
    winner = tl.min(tl.where(noisy < tl.max(noisy, 1)[:, None], 0x7FFFFFFF, ids), 1)
    tl.store(peaks + row * GROUPS + group, peak)
    tl.store(winners + row * GROUPS + group, winner)
    own_scores, own_noise = all_scores + row * (GROUPS * GROUP), all_noise + row * (GROUPS * GROUP)
    if temperature != 0:
        if (top_p < 1) | ((top_k > 0) & (top_k < VOCABULARY)):
            tl.store(own_scores + ids, scores)
            tl.store(own_noise + ids, noise)
        else:  # Only the winners are read.
            wins = ids == winner[:, None]
            tl.store(own_scores + winner, tl.max(tl.where(wins, scores, -INF), 1))
            tl.store(own_noise + winner, tl.max(tl.where(wins, noise, -INF), 1))


@triton.jit
def _tally(
    scores: tl.tensor,
    floor: tl.tensor,
    bar: tl.tensor,
    top: tl.tensor,
    temperature: tl.tensor,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """The count and the mass of the scores above `bar`, and the mass of those that reach `floor`."""
    count = tl.full((BLOCK,), 0, tl.int32)
    above, kept = tl.full((BLOCK,), 0, tl.float32), tl.full((BLOCK,), 0, tl.float32)
    rate = tl.minimum(1 / temperature, -LOWEST)
    for start in range(0, SIZE, BLOCK):
        ids = start + tl.arange(0, BLOCK)
        score = tl.load(scores + ids, ids < SIZE, -INF)
        mass = tl.exp((score - top) * rate)
        count += (score > bar).to(tl.int32)
        above += tl.where(score > bar, mass, 0.0)
        kept += tl.where(score >= floor, mass, 0.0)
    return tl.sum(count), tl.sum(above), tl.sum(kept)


@triton.jit
def _floor_by_scanning(
    scores: tl.tensor, top_k: tl.tensor, SIZE: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    """`floor_of_best`, for a row in memory."""
    floor, count = tl.full((), LOWEST, tl.float32), tl.full((), SIZE, tl.int32)
    rank, bit = tl.full((), 0, tl.int64), tl.full((), 1 << 31, tl.int64)
    while (count > top_k) & (bit > 0):
        trial = float_at(rank + bit)
        counts = tl.full((BLOCK,), 0, tl.int32)
        for start in range(0, SIZE, BLOCK):
            ids = start + tl.arange(0, BLOCK)
            counts += (tl.load(scores + ids, ids < SIZE, -INF) >= trial).to(tl.int32)
        reach = tl.sum(counts)
        if reach >= top_k:
            rank, floor, count = rank + bit, trial, reach
        bit = bit >> 1
    return floor


@triton.jit
def _best_above(
    scores: tl.tensor,
    noise: tl.tensor,
    bar: tl.tensor,
    top: tl.tensor,
    temperature: tl.tensor,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """The token with the best noisy score among those that score above `bar`."""
    best, winner = tl.full((BLOCK,), -INF, tl.float32), tl.full((BLOCK,), 0, tl.int32)
    for start in range(0, SIZE, BLOCK):
        ids = start + tl.arange(0, BLOCK)
        score = tl.load(scores + ids, ids < SIZE, -INF)
        noisy = (score - top) / temperature + tl.load(noise + ids, ids < SIZE, 0.0)
        better = (score > bar) & (noisy > best)
        best, winner = tl.where(better, noisy, best), tl.where(better, ids, winner)
    return first_where(best == tl.max(best), winner)


@triton.jit
def _truncate_by_scanning(
    scores: tl.tensor,
    noise: tl.tensor,
    token: tl.tensor,
    top: tl.tensor,
    temperature: tl.tensor,
    top_k: tl.tensor,
    top_p: tl.tensor,
    VOCABULARY: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """`sample_token`, for a row in memory, starting from the untruncated sample `token`."""
    floor = tl.full((), LOWEST, tl.float32)
    if (top_p < 1) & (top_k < VOCABULARY):
        floor = _floor_by_scanning(scores, top_k, SIZE, BLOCK)
    searching = ((top_p < 1) | (top_k < VOCABULARY)) & (token < VOCABULARY)
    while searching:
        bar = tl.load(scores + token)
        count, above, kept = _tally(scores, floor, bar, top, temperature, SIZE, BLOCK)
        searching = (count >= top_k) | ((top_p < 1) & (count > 0) & (above >= top_p * kept))
        if searching:
            token = _best_above(scores, noise, bar, top, temperature, SIZE, BLOCK)
            searching = tl.load(scores + token) > bar  # Fails only on NaN, which must not spin for ever.
    return token


@triton.jit(do_not_specialize=["slots", "temperatures", "top_ks", "top_ps"])
def choose(
    all_scores: tl.tensor,
    all_noise: tl.tensor,
    peaks: tl.tensor,
    winners: tl.tensor,
    shortlists: tl.tensor,
    seen: tl.tensor,
    slots: tl.tensor,
    temperatures: tl.tensor,
    top_ks: tl.tensor,
    top_ps: tl.tensor,
    out: tl.tensor,
    VOCABULARY: tl.constexpr,
    GROUPS: tl.constexpr,
    GROUP: tl.constexpr,
    BLOCK_GROUPS: tl.constexpr,
    SHORTLIST: tl.constexpr,
    SCAN: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    release_next(DEPENDENT)
    row = tl.program_id(0).to(tl.int64)
    group = tl.arange(0, BLOCK_GROUPS)
    scores, noise = all_scores + row * (GROUPS * GROUP), all_noise + row * (GROUPS * GROUP)
    await_previous(DEPENDENT)
    temperature, top_k, top_p = tl.load(temperatures + row), tl.load(top_ks + row), tl.load(top_ps + row)
    peak = tl.load(peaks + row * GROUPS + group, group < GROUPS, -INF)
    winner = tl.load(winners + row * GROUPS + group, group < GROUPS, 0)
    top_k = tl.where((top_k > 0) & (top_k < VOCABULARY), top_k, VOCABULARY).to(tl.int32)
    top = tl.maximum(tl.max(peak), LOWEST)
    if temperature == 0:
        token = first_where(peak == top, winner)
    else:
        # If k groups reach a floor then k tokens do, so the best k tokens all lie in those groups.
        floor = tl.full((), -INF, tl.float32)
        if top_k <= SHORTLIST:
            floor = floor_of_best(peak, top_k, SHORTLIST)
        listed = (peak >= floor).to(tl.int32)
        count = tl.sum(listed)
        if (top_k <= SHORTLIST) & (count <= SHORTLIST):
            shortlist = shortlists + row * SHORTLIST
            tl.store(shortlist + tl.cumsum(listed, 0) - 1, group, listed != 0)
            tl.debug_barrier()
            entry = tl.arange(0, SHORTLIST)[:, None]
            ids = tl.load(shortlist + entry, entry < count, 0) * GROUP + tl.arange(0, GROUP)[None, :]
            few, jitter = tl.load(scores + ids, entry < count, -INF), tl.load(noise + ids, entry < count, 0.0)
            token = sample_token(few, jitter, ids, temperature, top_k, top_p)
        else:
            noisy = scale(tl.load(scores + winner, group < GROUPS, -INF), top, temperature)
            noisy += tl.load(noise + winner)
            token = first_where(noisy == tl.max(noisy), winner)
            token = _truncate_by_scanning(
                scores, noise, token, top, temperature, top_k, top_p, VOCABULARY, GROUPS * GROUP, SCAN
            )
    store_token(out, seen, slots, row, token, VOCABULARY)
