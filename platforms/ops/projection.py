"""Embeddings, RMSNorm and matrix products. Activations are [tokens, width], with contiguous rows."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from omnihal.platforms.ops.op import Op, Runner, awkward, bucket
from omnihal.platforms.ops.outliers import LARGEST_GATE, massive_activations, set_column
from omnihal.platforms.ops.random_tensors import RandomTensors

F32 = torch.float32
MOST_ENTRIES = 66_000
"""More than 16 bits can index. In a spec it stands for every larger table too."""


class RowSpec(NamedTuple):
    dtype: torch.dtype
    tokens: int
    width: int


def _row_spec(x: Tensor, *rest: object) -> RowSpec:
    return RowSpec(x.dtype, bucket(x.shape[0]), x.shape[1])


class EmbedSpec(NamedTuple):
    dtype: torch.dtype
    tokens: int
    tables: int
    width: int
    entries: int = 11


def embed(tables: Tensor, ids: Tensor) -> Tensor:
    """Sums one row from each of `tables` [n, entries, width]. `ids` is [tokens, n]; -1 adds nothing."""
    count, entries, width = tables.shape
    flat = ids.clamp(min=0) + torch.arange(0, count * entries, entries, device=ids.device)
    rows = F.embedding(flat, tables.view(-1, width)).masked_fill((ids < 0)[..., None], 0)
    return rows[:, 0] if count == 1 else rows.float().sum(1).to(tables.dtype)


def _embed_sample(spec: EmbedSpec, make: RandomTensors) -> tuple[Any, ...]:
    tokens, last = awkward(spec.tokens), spec.entries - 1
    entries = sorted({last * step // 10 for step in range(11)})
    ids = make.choices.choices([-1, *entries], k=tokens * (spec.tables + 1))
    if make.outliers:
        ids[-1] = last
    tables = make.table((spec.tables, spec.entries, spec.width), entries, spec.dtype)
    return tables, make.tensor(ids, torch.int64).view(tokens, -1)[:, 1:]


def _embed_spec(tables: Tensor, ids: Tensor) -> EmbedSpec:
    count, entries, width = tables.shape
    return EmbedSpec(tables.dtype, bucket(ids.shape[0]), count, width, min(entries, MOST_ENTRIES))


EMBED = Op(
    "embed",
    embed,
    _embed_spec,
    _embed_sample,
    (
        EmbedSpec(F32, 1, 1, 2048, 3072),
        EmbedSpec(F32, 64, 15, 256, 2048),
        EmbedSpec(F32, 8, 1, 64, MOST_ENTRIES),
        EmbedSpec(F32, 4, 3, 40),
    ),
    roundings=1,
)


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """Computed in float32 and rounded once, after the weight."""
    wide = x.float()
    return (wide * torch.rsqrt((wide * wide).mean(-1, keepdim=True) + eps) * weight.float()).to(x.dtype)


def _rms_norm_sample(spec: RowSpec, make: RandomTensors, gain: float = 1) -> tuple[Any, ...]:
    if make.outliers:
        return *massive_activations(awkward(spec.tokens), spec.width, spec.dtype, gain, make), 1e-4
    # Small activations and a large eps, so that a kernel which drops or misplaces eps disagrees.
    x = make.normal((awkward(spec.tokens), spec.width), spec.dtype, std=0.02, mean=0.004)
    return x, make.normal((spec.width,), spec.dtype, std=0.3, mean=1), 1e-4


RMS_NORM = Op(
    "rms_norm",
    rms_norm,
    _row_spec,
    _rms_norm_sample,
    (RowSpec(F32, 1, 2048), RowSpec(F32, 64, 1024), RowSpec(F32, 4, 72)),
    roundings=1,
)


def swiglu(x: Tensor) -> Tensor:
    """SiLU of each row's first half, times its second half."""
    gate, up = x.float().chunk(2, dim=-1)
    return (F.silu(gate) * up).to(x.dtype)


def _swiglu_sample(spec: RowSpec, make: RandomTensors) -> tuple[Any, ...]:
    x = make.normal((awkward(spec.tokens), spec.width), spec.dtype, std=20 if make.outliers else 2)
    if make.outliers:
        for column, gate in enumerate((LARGEST_GATE, -LARGEST_GATE)):
            set_column(x, column, gate)
            set_column(x, spec.width // 2 + column, 1)
    return (x,)


SWIGLU = Op(
    "swiglu",
    swiglu,
    _row_spec,
    _swiglu_sample,
    (RowSpec(F32, 1, 12288), RowSpec(F32, 64, 6144), RowSpec(F32, 4, 200)),
    roundings=1.5,
)


class Norm(NamedTuple):
    weight: Tensor
    eps: float


def gain_and_eps(norm: Norm | None) -> tuple[Tensor | None, float]:
    """As the arguments of a kernel that may normalise its input."""
    return (None, 0.0) if norm is None else (norm.weight.contiguous(), float(norm.eps))


class ProjectSpec(NamedTuple):
    dtype: torch.dtype
    tokens: int
    outputs: int
    """The weight's rows: twice the result's width when gated."""
    inputs: int
    bias: bool = False
    norm: bool = False
    gated: bool = False
    residual: bool = False


def project(
    run: Runner,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    norm: Norm | None,
    gated: bool,
    residual: Tensor | None,
) -> Tensor:
    """`residual + swiglu(rms_norm(x) @ weight.T + bias)`, where each part but the product is optional."""
    if norm is not None:
        x = run(RMS_NORM, x, *norm)
    y = F.linear(x, weight, bias)
    if gated:
        y = run(SWIGLU, y)
    return y if residual is None else residual + y


def _project_spec(
    x: Tensor, weight: Tensor, bias: Tensor | None, norm: Norm | None, gated: bool, residual: Tensor | None
) -> ProjectSpec:
    outputs, inputs = weight.shape
    flags = (bias is not None, norm is not None, gated, residual is not None)
    return ProjectSpec(x.dtype, bucket(x.shape[0]), outputs, inputs, *flags)


def project_sample(
    spec: ProjectSpec, make: RandomTensors, weight: Callable[[float], object] | None = None
) -> tuple[Any, ...]:
    """`weight` makes another kind of weight, given its mean."""
    dtype, tokens = spec.dtype, awkward(spec.tokens)
    weight = weight or partial(make.weight, spec.outputs, spec.inputs, dtype)
    deviation = 1 if not make.outliers else 15 if spec.gated or spec.norm else 4000
    if spec.norm:
        x, scale, eps = _rms_norm_sample(RowSpec(dtype, spec.tokens, spec.inputs), make, gain=deviation)
    else:
        x = make.normal((tokens, spec.inputs), dtype, std=deviation)
    # Positive inputs and weights with a mean put all gates near 80, so that no few results dominate.
    large_gates = make.outliers and spec.gated
    return (
        x.float().abs().to(dtype) if large_gates else x,
        weight(large_gates * 7 / spec.inputs),
        make.normal((spec.outputs,), dtype, std=0.5) if spec.bias else None,
        Norm(scale, eps) if spec.norm else None,
        spec.gated,
        make.normal((tokens, spec.outputs // (1 + spec.gated)), dtype) if spec.residual else None,
    )


PROJECT = Op(
    "project",
    project,
    _project_spec,
    project_sample,
    (
        ProjectSpec(F32, 1, 4096, 1024, norm=True),
        ProjectSpec(F32, 1, 1024, 3072, residual=True),
        ProjectSpec(F32, 2, 6144, 1024, norm=True, gated=True),
        ProjectSpec(F32, 1, 77, 200, bias=True, norm=True),
        ProjectSpec(F32, 4, 90, 72, bias=True, gated=True, residual=True),
        ProjectSpec(F32, 8, 90, 1536, bias=True, norm=True, gated=True, residual=True),
        ProjectSpec(F32, 32, 1024, 2048, residual=True),
        ProjectSpec(F32, 16, 90, 72, bias=True, norm=True, gated=True),
    ),
    roundings=2.5,
    fuses=True,
)
