"""The device functions that the sampling kernels share.

Nothing is sorted. The token wanted is the best by score plus noise among those that top-k and top-p keep.
So take the best of all, and count the tokens that score higher to see whether it is kept. If it is not,
neither is any token that scores as low, and the search repeats among the rest. A peaked distribution needs
one round, and a flat one about ln(vocabulary / k).
"""

import triton
import triton.language as tl

from omnihal.platforms.ops import sampling

MIX_FIRST, MIX_SECOND = tl.constexpr(sampling.MIX_FIRST), tl.constexpr(sampling.MIX_SECOND)
INDEX_STEP, CODEBOOK_STEP = tl.constexpr(sampling.INDEX_STEP), tl.constexpr(sampling.CODEBOOK_STEP)
TOKEN_STEP = tl.constexpr(sampling.TOKEN_STEP)
INF = tl.constexpr(float("inf"))
LOWEST = tl.constexpr(-3.4028234663852886e38)
SETTINGS = ["factors", "slots", "faults", "temperatures", "seeds", "steps", "codebook", "top_ks", "top_ps"]
"""Arguments whose alignment or value must not make Triton compile a kernel again."""


@triton.jit
def _mix(x: tl.tensor) -> tl.tensor:
    x = (x ^ (x >> 16)) * MIX_FIRST
    x = (x ^ (x >> 15)) * MIX_SECOND
    return x ^ (x >> 15)


@triton.jit
def gumbel_noise(seed: tl.tensor, step: tl.tensor, codebook: tl.tensor, ids: tl.tensor) -> tl.tensor:
    key = _mix((seed + step * INDEX_STEP + codebook.to(tl.int64) * CODEBOOK_STEP).to(tl.uint32))
    bits = _mix(key + ids.to(tl.uint32) * TOKEN_STEP) >> 9
    return -tl.log(-tl.log((bits.to(tl.float32) + 0.5) * (1 / 8388608)))


@triton.jit
def _divide(x: tl.tensor, by: tl.tensor) -> tl.tensor:
    """`x / by`, rounded as the reference rounds it. Zero and -inf would take the division's slow path."""
    ordinary = (x != 0) & (x > -INF)
    return tl.where(ordinary, tl.div_rn(tl.where(ordinary, x, 1.0), by), x)


@triton.jit
def scale(scores: tl.tensor, top: tl.tensor, temperature: tl.tensor) -> tl.tensor:
    return _divide(scores - tl.maximum(top, LOWEST), temperature)


@triton.jit
def adjusted_logits(
    logits: tl.tensor,
    allowed: tl.tensor,
    factors: tl.tensor,
    seen: tl.tensor,
    slots: tl.tensor,
    faults: tl.tensor,
    logits_stride: tl.tensor,
    allowed_stride: tl.tensor,
    row: tl.tensor,
    ids: tl.tensor,
    VOCABULARY: tl.constexpr,
) -> tl.tensor:
    """A row's float32 scores at `ids`, with -inf past the vocabulary. Adds to the row's faults."""
    inside = ids < VOCABULARY
    scores = tl.load(logits + row * logits_stride + ids, inside, 0.0).to(tl.float32)
    usable = inside
    if allowed is not None:
        usable = tl.load(allowed + row * allowed_stride + ids, inside, 0) != 0
    finite = tl.abs(scores) < INF
    scores = tl.where(finite, scores, 0.0)
    if seen is not None:
        factor = tl.load(factors + row)
        repeated = tl.load(seen + tl.load(slots + row) * VOCABULARY + ids, inside, 0) != 0
        scores = tl.where(repeated, tl.where(scores > 0, _divide(scores, factor), scores * factor), scores)
    broken = tl.sum(tl.where(finite, 0, 1))
    if broken > 0:
        tl.atomic_add(faults + row, broken.to(tl.int64))
    return tl.where(usable, scores, -INF)


@triton.jit
def store_token(
    out: tl.tensor,
    seen: tl.tensor,
    slots: tl.tensor,
    row: tl.tensor,
    token: tl.tensor,
    VOCABULARY: tl.constexpr,
) -> None:
    token = tl.where(token < VOCABULARY, token, 0)  # Settings that make every score NaN still give an id.
    tl.store(out + row, token)
    if seen is not None:
        tl.store(seen + tl.load(slots + row) * VOCABULARY + token, 1)


@triton.jit
def first_where(found: tl.tensor, ids: tl.tensor) -> tl.tensor:
    return tl.min(tl.where(found, ids, 0x7FFFFFFF))


@triton.jit
def float_at(rank: tl.tensor) -> tl.tensor:
    """The float32 values in increasing order, numbered by int64 from 0 to 2**32."""
    bits = tl.where(rank >> 31 == 1, rank - (rank >> 31 << 31), ~rank)
    return bits.to(tl.int32).to(tl.float32, bitcast=True)


@triton.jit
def floor_of_best(scores: tl.tensor, fewest: tl.tensor, most: tl.tensor) -> tl.tensor:
    """A value that `fewest` to `most` scores reach; more if they tie, and fewer if fewer are finite."""
    floor = tl.full((), LOWEST, tl.float32)
    count = tl.sum((scores >= floor).to(tl.int32))
    rank, bit = tl.full((), 0, tl.int64), tl.full((), 1 << 31, tl.int64)
    while (count > most) & (bit > 0):
        trial = float_at(rank + bit)
        reach = tl.sum((scores >= trial).to(tl.int32))
        if reach >= fewest:
            rank, floor, count = rank + bit, trial, reach
        bit = bit >> 1
    return floor


@triton.jit
def sample_token(
    scores: tl.tensor,
    noise: tl.tensor,
    ids: tl.tensor,
    temperature: tl.tensor,
    top_k: tl.tensor,
    top_p: tl.tensor,
) -> tl.tensor:
    """Samples from a tile that holds every token that top-k keeps. `top_k` is at least 1."""
    scaled = scale(scores, tl.max(scores), temperature)
    noisy, mass = scaled + noise, tl.exp(scaled)
    budget = tl.full((), INF, tl.float32)
    if top_p < 1:
        budget = top_p * tl.sum(tl.where(scores >= floor_of_best(scores, top_k, top_k), mass, 0.0))
    # The loop carries only scalars: Triton 3.2 aborts on a `while` that carries a tile.
    best, score = tl.full((), 0, tl.float32), tl.full((), -INF, tl.float32)
    searching = tl.full((), 1, tl.int1)
    while searching:
        best = tl.max(tl.where(scores > score, noisy, -INF))
        score = tl.max(tl.where(noisy == best, scores, -INF))
        count = tl.sum((scores > score).to(tl.int32))
        searching = count >= top_k
        if (top_p < 1) & (count > 0) & (count < top_k):
            searching = tl.sum(tl.where(scores > score, mass, 0.0)) >= budget
        searching &= best > -INF
    return first_where((noisy == best) & (scores == score), ids)
