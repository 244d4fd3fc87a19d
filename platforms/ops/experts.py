"""A mixture of experts: the choice of each token's experts, and their gated MLPs."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from omnihal.platforms.ops.op import Op, Runner, awkward, bucket
from omnihal.platforms.ops.projection import RMS_NORM, Norm, RowSpec, swiglu
from omnihal.platforms.ops.quantised_projection import random_quantised
from omnihal.platforms.ops.quantised_weight import Weight
from omnihal.platforms.ops.random_tensors import RandomTensors

F32 = torch.float32
_MOST_TOKENS = 1024
_MOST_WEIGHTS = 1 << 24
"""The reference takes this many tokens, and copies this many weights, at a time."""


class RouteSpec(NamedTuple):
    dtype: torch.dtype
    tokens: int
    experts: int
    chosen: int
    renormalise: bool = True


def route(logits: Tensor, ids: Tensor, renormalise: bool) -> Tensor:
    """Writes each token's likeliest experts to `ids`, contiguous int64 [tokens, chosen], and returns their
    float32 shares: the softmax of `logits` [tokens, experts], with `renormalise` over the chosen alone.

    Among equal logits, which are common in 16 bits, the lower id comes first.
    """
    ranked, order = logits.float().sort(dim=-1, descending=True, stable=True)
    chosen = ids.shape[1]
    ids.copy_(order[:, :chosen])
    return ranked[:, : chosen if renormalise else None].softmax(-1)[:, :chosen].contiguous()


def _route_sample(spec: RouteSpec, make: RandomTensors) -> tuple[Any, ...]:
    tokens = awkward(spec.tokens)
    logits = make.normal((tokens, spec.experts), spec.dtype, std=2, mean=100 * make.outliers)
    if make.outliers:
        logits[:, -(spec.experts // 2) :].copy_(logits[:, : spec.experts // 2])  # Ties.
    return logits, make.tensor([[-1] * spec.chosen] * tokens, torch.int64), spec.renormalise


def _route_spec(logits: Tensor, ids: Tensor, renormalise: bool) -> RouteSpec:
    return RouteSpec(logits.dtype, bucket(len(logits)), logits.shape[1], ids.shape[1], renormalise)


ROUTE = Op(
    "route",
    route,
    _route_spec,
    _route_sample,
    (RouteSpec(F32, 1, 128, 8), RouteSpec(F32, 32, 60, 4, renormalise=False), RouteSpec(F32, 4, 5, 3)),
    roundings=0.1,
    writes=lambda logits, ids, renormalise: [ids],
)


class Routing(NamedTuple):
    ids: Tensor
    """int64 [tokens, chosen]. One that names no expert of the stack, such as -1, adds nothing."""
    shares: Tensor
    """float32 [tokens, chosen]: what multiplies each expert's result."""


class Form(NamedTuple):
    """How a weight is quantised."""

    layout: str
    group: int
    scale_dtype: torch.dtype = F32
    zeros: bool = False

    @staticmethod
    def of(weight: Weight) -> "Form | None":
        if isinstance(weight, Tensor):
            return None
        return Form(weight.layout, weight.group, weight.scales.dtype, weight.zeros is not None)


class ExpertsSpec(NamedTuple):
    dtype: torch.dtype
    tokens: int
    experts: int
    chosen: int
    width: int
    inner: int
    residual: bool = True
    gate_up: Form | None = None
    down: Form | None = None


def experts(
    run: Runner,
    x: Tensor,
    norm: Norm,
    routing: Routing,
    gate_up: Weight,
    down: Weight,
    residual: Tensor | None,
) -> Tensor:
    """`residual + sum(share * swiglu(rms_norm(x) @ gate_up[id].T) @ down[id].T)` over a token's experts.

    The experts' matrices are stacked by rows: `gate_up` is [experts x 2 inner, width], with each expert's
    gate before its up, and `down` is [experts x width, inner]. Either may be quantised.
    """
    x, totals = run(RMS_NORM, x, *norm), []
    for start in range(0, len(x), _MOST_TOKENS):
        rows, ids, shares = (part[start : start + _MOST_TOKENS] for part in (x, *routing))
        totals.append((_each_result(rows, ids, gate_up, down).float() * shares[..., None]).sum(1))
    total = totals[0] if len(totals) == 1 else torch.cat(totals)
    return (total if residual is None else total + residual.float()).to(x.dtype)


def _each_result(x: Tensor, ids: Tensor, gate_up: Weight, down: Weight) -> Tensor:
    """[tokens, chosen, width]. The rows are sorted into equal blocks that each have one expert, so no shape
    depends on the ids, and padding at most doubles the work."""
    (tokens, width), chosen = x.shape, ids.shape[1]
    count, pairs = down.shape[0] // width, tokens * chosen
    height = -(-pairs // count)
    blocks = (pairs + count * (height - 1)) // height
    places, owners = _sort_into_blocks(ids.flatten(), count, blocks, height)

    # The last row takes the absent experts' tokens, and its result stays 0.
    rows = torch.zeros(blocks * height + 1, width, dtype=x.dtype, device=x.device)
    rows.index_copy_(0, places, torch.stack([x] * chosen, 1).view(pairs, width))
    rows[-1].zero_()
    step = max(_MOST_WEIGHTS * count // (gate_up.shape[0] * width), 1)
    for start in range(0, blocks, step):
        own, block = owners[start : start + step], rows[:-1].view(blocks, height, width)[start : start + step]
        hidden = swiglu(block @ _matrices(gate_up, count, own, x.dtype).transpose(1, 2))
        block.copy_(hidden @ _matrices(down, count, own, x.dtype).transpose(1, 2))
    return rows.index_select(0, places).view(tokens, chosen, width)


def _sort_into_blocks(ids: Tensor, count: int, blocks: int, height: int) -> tuple[Tensor, Tensor]:
    """The row of each id among the blocks' rows, and each block's expert. It counts in float32, which is
    exact at these sizes and which every device can sum."""

    def up_to(end: int, step: int = 1) -> Tensor:
        return torch.arange(0, end * step, step, device=ids.device)

    takes = (ids - up_to(count)[:, None] == 0).float()
    ranks = takes.cumsum(1)
    heights = (up_to(blocks, height).float() < ranks[:, -1:]).sum(1).float() * height
    ends = heights.cumsum(0)
    places = ((ranks + (ends - heights - 1)[:, None]) * takes).sum(0).long()
    owners = (up_to(blocks, height).float()[:, None] >= ends).sum(1).clamp(max=count - 1)
    return places.masked_fill(takes.sum(0) == 0, blocks * height), owners


def _matrices(stack: Weight, count: int, ids: Tensor, dtype: torch.dtype) -> Tensor:
    def chosen(rows: Tensor) -> Tensor:
        return rows.view(count, -1, rows.shape[1]).index_select(0, ids)

    return chosen(stack) if isinstance(stack, Tensor) else stack.apply(chosen).dequantise(dtype)


def _experts_spec(
    x: Tensor, norm: Norm, routing: Routing, gate_up: Weight, down: Weight, residual: Tensor | None
) -> ExpertsSpec:
    (tokens, width), (rows, inner) = x.shape, down.shape
    sizes = (bucket(tokens), rows // width, routing.ids.shape[1], width, inner)
    return ExpertsSpec(x.dtype, *sizes, residual is not None, Form.of(gate_up), Form.of(down))


def _experts_sample(spec: ExpertsSpec, make: RandomTensors) -> tuple[Any, ...]:
    """With outliers, nearly every token takes the last expert, and some ids name none."""

    def stack(outputs: int, inputs: int, form: Form | None) -> Weight:
        rows = count * outputs
        return random_quantised(make, rows, inputs, *form) if form else make.weight(rows, inputs, dtype)

    dtype, tokens, count = spec.dtype, awkward(spec.tokens), spec.experts
    x, gain, eps = RMS_NORM.sample(RowSpec(dtype, spec.tokens, spec.width), make)
    ids = [make.choices.sample(range(max(count, spec.chosen)), spec.chosen) for _ in range(tokens)]
    for token, own in enumerate(ids if make.outliers else ()):
        own[0] = own[0] if count - 1 in own else count - 1
        if token % 3 == 0 and (token or spec.chosen > 1):
            own[-1] = count if token % 2 else -1
    shares = make.normal((tokens, spec.chosen), F32, std=0.2, mean=spec.chosen**-0.5)
    return (
        x,
        Norm(gain, eps),
        Routing(make.tensor(ids, torch.int64), shares),
        stack(2 * spec.inner, spec.width, spec.gate_up),
        stack(spec.width, spec.inner, spec.down),
        make.normal((tokens, spec.width), dtype, std=0.5) if spec.residual else None,
    )


EXPERTS = Op(
    "experts",
    experts,
    _experts_spec,
    _experts_sample,
    (
        ExpertsSpec(F32, 1, 8, 4, 256, 96),
        ExpertsSpec(F32, 64, 6, 2, 128, 64),
        ExpertsSpec(F32, 1, 4, 2, 256, 128, True, Form("fp8", 128), Form("fp8", 128)),
        ExpertsSpec(F32, 16, 4, 2, 128, 160, True, Form("int4", 32, torch.float16, True), Form("int8", 160)),
        ExpertsSpec(F32, 8, 12, 3, 72, 40, residual=False),
        ExpertsSpec(F32, 2, 5, 3, 72, 40, residual=False),
    ),
    roundings=3,
    fuses=True,
)
