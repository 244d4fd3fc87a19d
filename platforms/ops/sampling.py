"""Choosing a token from logits, with noise that is a hash of (seed, output index, codebook, token id)."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from omnihal.platforms.ops.op import Op, awkward, bucket
from omnihal.platforms.ops.outliers import set_column
from omnihal.platforms.ops.random_tensors import RandomTensors

F32 = torch.float32
# Multipliers stay below 2**31, so that the hash's 32-bit arithmetic never overflows an int64.
MIX_FIRST, MIX_SECOND = 0x21F0AAAD, 0x735A2D97
INDEX_STEP, CODEBOOK_STEP, TOKEN_STEP = 0x61C88647, 0x2545F491, 0x3C6EF35F
_LOW_BITS = 0xFFFFFFFF


class Draw(NamedTuple):
    """Each row's settings, as contiguous [rows] tensors."""

    temperature: Tensor
    """float32. 0 takes the first largest logit."""
    top_k: Tensor
    """int64. 0 keeps every token. Tokens that tie with the k-th stay."""
    top_p: Tensor
    """float32. A token stays if the strictly likelier ones hold less than this, after top-k."""
    seed: Tensor
    """int64, below 2**32."""
    step: Tensor
    """int64: the output index, which is how many outputs the request has had."""
    faults: Tensor
    """int64. The op adds the row's count of non-finite logits, and reads those as 0."""


class Penalty(NamedTuple):
    factor: Tensor
    """float32 [rows]: divides a seen token's positive logit, and multiplies a negative one."""
    seen: Tensor
    """bool [slots, vocabulary]. The op marks the token that it samples."""
    slots: Tensor
    """int64 [rows]: each row's row of `seen`."""

    def apply(self, scores: Tensor) -> Tensor:
        factor = self.factor[:, None]
        penalised = torch.where(scores > 0, scores / factor, scores * factor)
        return torch.where(self.seen.index_select(0, self.slots), penalised, scores)

    def mark(self, tokens: Tensor) -> None:
        self.seen.view(-1).index_fill_(0, self.slots * self.seen.shape[1] + tokens, True)


class SampleSpec(NamedTuple):
    dtype: torch.dtype
    rows: int
    vocabulary: int
    penalty: bool = False
    allowed: bool = False


def _mix(x: Tensor) -> Tensor:
    x = x & _LOW_BITS
    x = ((x ^ (x >> 16)) * MIX_FIRST) & _LOW_BITS
    x = ((x ^ (x >> 15)) * MIX_SECOND) & _LOW_BITS
    return x ^ (x >> 15)


def noise_keys(draw: Draw, codebook: int) -> Tensor:
    return _mix(draw.seed + draw.step * INDEX_STEP + codebook * CODEBOOK_STEP)


def gumbel_noise(keys: Tensor, ids: Tensor) -> Tensor:
    """[rows, ids]. 23 bits keep the uniform value exact in float32, and strictly between 0 and 1."""
    uniform = ((_mix(keys[:, None] + ids * TOKEN_STEP) >> 9).float() + 0.5) * 2.0**-23
    # -log(-log(u)), in a form that is as precise: MUSA cannot capture `log` before torch_musa 2.11.
    return torch.log1p(-1 / torch.log1p(uniform - 1) - 1)


def adjusted_logits(logits: Tensor, draw: Draw, penalty: Penalty | None, allowed: Tensor | None) -> Tensor:
    scores = logits.float()
    broken = ~(scores.abs() < torch.inf)
    draw.faults.add_(broken.sum(-1))
    scores = scores.masked_fill(broken, 0)
    if penalty is not None:
        scores = penalty.apply(scores)
    return scores if allowed is None else scores.masked_fill(~allowed, -torch.inf)


def truncate(scores: Tensor, top_k: Tensor, top_p: Tensor) -> Tensor:
    """Sets what top-k and then top-p leave out to -inf."""
    vocabulary = scores.shape[1]
    ranked = scores.sort(-1, descending=True).values
    last = (top_k.masked_fill(top_k <= 0, vocabulary).clamp(max=vocabulary) - 1)[:, None]
    mass = ranked.masked_fill(ranked < ranked.gather(1, last), -torch.inf).softmax(-1)
    inside = (mass.cumsum(-1) - mass < top_p[:, None]) | (top_p[:, None] >= 1)
    last = torch.minimum(last, (inside.sum(-1, keepdim=True) - 1).clamp(min=0))
    return scores.masked_fill(scores < ranked.gather(1, last), -torch.inf)


def final_scores(scores: Tensor, draw: Draw) -> Tensor:
    """From adjusted logits, those whose softmax is the distribution that a row samples from."""
    temperature = draw.temperature.masked_fill(draw.temperature == 0, 1)[:, None]
    return truncate((scores - scores.amax(-1, keepdim=True)) / temperature, draw.top_k, draw.top_p)


def sample(
    logits: Tensor, draw: Draw, codebook: int, penalty: Penalty | None, allowed: Tensor | None
) -> Tensor:
    """int64 [rows] from logits [rows, vocabulary], in float32. `allowed` is bool, shaped as the logits."""
    scores = adjusted_logits(logits, draw, penalty, allowed)
    noise = gumbel_noise(noise_keys(draw, codebook), torch.arange(scores.shape[1], device=scores.device))
    greedy = (draw.temperature == 0)[:, None]
    tokens = torch.where(greedy, scores, final_scores(scores, draw) + noise).argmax(-1)
    if penalty is not None:
        penalty.mark(tokens)
    return tokens


def _spec(logits: Tensor, draw: Draw, codebook: int, penalty: object, allowed: object) -> SampleSpec:
    rows, vocabulary = logits.shape
    return SampleSpec(logits.dtype, bucket(rows), vocabulary, penalty is not None, allowed is not None)


def _sample(spec: SampleSpec, make: RandomTensors) -> tuple[Any, ...]:
    rows, vocabulary, choices = awkward(spec.rows), spec.vocabulary, make.choices
    kinds = [(0.9, 50, 1.0), (1.4, 12, 0.8), (0.0, 0, 1.0), (1.0, 0, 0.9), (0.7, 0, 1.0), (5.0, 2, 1.0)]
    first = choices.randrange(len(kinds))
    temperature, top_k, top_p = zip(*(kinds[(first + row) % len(kinds)] for row in range(rows)), strict=True)
    draw = Draw(
        make.tensor(temperature, F32),
        make.tensor(top_k, torch.int64),
        make.tensor(top_p, F32),
        make.integers((rows,), 2**32),
        make.integers((rows,), 10_000),
        make.integers((rows,), 3),
    )
    # A real row's logits lie around -14 to 20, and peak at 44. In 16 bits the best often tie.
    mean = make.choices.choice((-30, 30)) if make.outliers else 0
    logits = make.normal((rows, vocabulary), spec.dtype, std=2, mean=mean)
    if make.outliers:
        for token in (vocabulary // 3, vocabulary - 2):
            set_column(logits, token, mean + 12)
    if rows > 2:
        logits[-1, :1].fill_(torch.nan)
        logits[-1, -1:].fill_(torch.inf)
    penalty = Penalty(
        make.tensor([choices.choice([1.05, 1.5, 3.0]) for _ in range(rows)], F32),
        make.normal((rows + 2, vocabulary), F32) > 0,
        make.tensor(choices.sample(range(rows + 2), rows), torch.int64),
    )
    allowed = make.normal((rows, vocabulary), F32) > 0
    allowed[:, :1].fill_(True)
    return logits, draw, 3, penalty if spec.penalty else None, allowed if spec.allowed else None


def _writes(
    logits: Tensor, draw: Draw, codebook: int, penalty: Penalty | None, allowed: object
) -> list[Tensor]:
    return [draw.faults] if penalty is None else [draw.faults, penalty.seen]


SAMPLE = Op(
    "sample",
    sample,
    _spec,
    _sample,
    (
        SampleSpec(F32, 1, 2048),
        SampleSpec(F32, 8, 3072, penalty=True, allowed=True),
        SampleSpec(F32, 8, 151936, penalty=True),
        SampleSpec(F32, 16, 37),
    ),
    roundings=0,
    writes=_writes,
)
