"""The `project` op: which kernel serves how many tokens."""

import torch
from torch import Tensor

from omnihal.platforms.ops.projection import Norm, ProjectSpec
from omnihal.platforms.triton.few_tokens import project_few, suits
from omnihal.platforms.triton.launch import dense_rows
from omnihal.platforms.triton.matmul import matmul
from omnihal.platforms.triton.matvec import matvec
from omnihal.platforms.triton.rowwise import WIDEST_ROW, rms_norm

_MATVEC_TOKENS = 2
_MATMUL_TOKENS = 64


def project(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    norm: Norm | None,
    gated: bool,
    residual: Tensor | None,
    *,
    dependent: bool,
) -> Tensor:
    x, weight = dense_rows(x), weight.contiguous()
    bias = None if bias is None else bias.contiguous()
    residual = None if residual is None else dense_rows(residual)
    if x.shape[0] <= _MATVEC_TOKENS:
        return matvec(x, weight, bias, norm, gated, residual, dependent)
    if dependent and suits(x, weight):
        return project_few(x, weight, bias, norm, gated, residual, dependent)
    if norm is not None:
        x = rms_norm(x, *norm, dependent=dependent)
    return matmul(x[None], weight[:, None], bias, residual, dependent, gated=gated)


def project_declines(spec: ProjectSpec, matrix_units: bool = True) -> str | None:
    most = _MATMUL_TOKENS if matrix_units and spec.dtype != torch.float32 else _MATVEC_TOKENS
    if spec.tokens > most:
        return f"the vendor's matrix product is faster above {most} tokens"
    return f"takes rows of at most {WIDEST_ROW}" if spec.inputs > WIDEST_ROW else None
