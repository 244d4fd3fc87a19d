"""A mixture of experts, through c/experts.c and the kernels of the plain and the quantised product."""

import torch
from torch import Tensor

from omnihal.platforms.devices.cpu import quantised_projection
from omnihal.platforms.devices.cpu.launch import Argument, address, dense, launch
from omnihal.platforms.devices.cpu.narrow_weights import narrowest
from omnihal.platforms.devices.cpu.projection import BLOCK, COLUMNS, F32, embed, normalised
from omnihal.platforms.ops.experts import ExpertsSpec, RouteSpec, Routing
from omnihal.platforms.ops.projection import Norm
from omnihal.platforms.ops.quantised_weight import Weight

MOST_EXPERTS = 4096
"""A value for each lies on a thread's stack."""


def route(logits: Tensor, ids: Tensor, renormalise: bool) -> Tensor:
    shares, (tokens, count) = logits.new_empty(ids.shape, dtype=F32), logits.shape
    sizes = (logits.dtype, count, ids.shape[1], renormalise)
    launch("route", tokens, count * ids.shape[1], logits.contiguous(), ids, shares, *sizes)
    return shares


def route_declines(spec: RouteSpec | ExpertsSpec) -> str | None:
    return f"takes at most {MOST_EXPERTS} experts" if spec.experts > MOST_EXPERTS else None


def experts(
    x: Tensor, norm: Norm, routing: Routing, gate_up: Weight, down: Weight, residual: Tensor | None
) -> Tensor:
    (tokens, width), chosen, pairs = x.shape, routing.ids.shape[1], routing.ids.numel()
    count = down.shape[0] // width
    rows, sources = (x.new_empty(pairs, 1, dtype=torch.int64) for _ in range(2))
    blocks = x.new_empty(min(pairs, pairs // BLOCK + count), 3, dtype=torch.int64)
    sizes = (pairs, chosen, count, len(blocks))
    launch("sort_by_expert", 1, pairs, dense(routing.ids, torch.int64), rows, sources, blocks, *sizes)
    hidden = _multiply(embed(normalised(x, *norm, F32)[None], sources), gate_up, blocks, count, gated=True)
    results, out = _multiply(hidden, down, blocks, count, gated=False), x.new_empty(x.shape)
    tensors = (results, dense(routing.shares, F32), rows, dense(residual, x.dtype), out)
    launch("mix_experts", tokens, chosen * width, *tensors, x.dtype, chosen, width)
    return out


def _multiply(x: Tensor, stack: Weight, blocks: Tensor, count: int, gated: bool) -> Tensor:
    """Each block of rows by its own expert's matrix. Rows in no block are left unwritten."""
    inputs, outputs = stack.shape[1], stack.shape[0] // count // (1 + gated)
    own: tuple[Argument, ...]
    if isinstance(stack, Tensor):
        weight = narrowest(stack).contiguous()
        kernel, own = "matmul", (weight, weight.dtype, inputs, 1, 1, 1)
    else:
        kernel, (x, own) = "quantised_matmul", quantised_projection.operands(x, stack, None)
    out = x.new_empty(len(x), outputs)
    words = (None, None, out, F32, 0, outputs, gated, x, *own)  # c/product.h's result comes first.
    by_row = [word.nbytes // len(x) if word is x or word is out else 0 for word in words]
    by_expert = [
        word.nbytes // count if isinstance(word, Tensor) and not step else 0
        for word, step in zip(words, by_row, strict=True)
    ]
    across = -(-outputs // COLUMNS)
    arguments = (address(kernel), blocks, across, len(words), *words, *by_row, *by_expert)
    launch("by_expert", len(blocks) * across, COLUMNS * inputs, *arguments)
    return out


def experts_declines(spec: ExpertsSpec) -> str | None:
    for form, inputs in ((spec.gate_up, spec.width), (spec.down, spec.inner)):
        if form and (reason := quantised_projection.form_declines(form.layout, form.group, inputs)):
            return reason
    return route_declines(spec)
