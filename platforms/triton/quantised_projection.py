"""The `quantised_project` op: which kernel serves how many tokens."""

import torch
from torch import Tensor

from omnihal.platforms.ops.projection import Norm
from omnihal.platforms.ops.quantised_projection import QuantisedSpec
from omnihal.platforms.ops.quantised_weight import QuantisedWeight
from omnihal.platforms.triton import quantised_tiles as tiles
from omnihal.platforms.triton.epilogue import finish
from omnihal.platforms.triton.few_tokens import project_few, suits
from omnihal.platforms.triton.launch import dense_rows
from omnihal.platforms.triton.matvec import matvec
from omnihal.platforms.triton.quantised_matmul import tiled_product, unpacked_product
from omnihal.platforms.triton.quantised_matvec import quantised_matvec
from omnihal.platforms.triton.rowwise import WIDEST_ROW, rms_norm


def quantised_project(
    x: Tensor,
    weight: QuantisedWeight,
    bias: Tensor | None,
    norm: Norm | None,
    gated: bool,
    residual: Tensor | None,
    *,
    dependent: bool,
    matrix_units: bool,
) -> Tensor:
    x, tokens, (outputs, inputs) = dense_rows(x), x.shape[0], weight.shape
    bias = None if bias is None else bias.contiguous()
    residual = None if residual is None else dense_rows(residual)
    arguments, is_small = (x, weight, bias, norm, gated, residual, dependent), outputs * inputs <= tiles.SMALL
    if is_small and weight.layout == "fp8" and weight.group == inputs <= WIDEST_ROW and weight.zeros is None:
        if tokens <= tiles.MATVEC_TOKENS:
            return matvec(*arguments)
        if dependent and x.dtype != torch.float32 and suits(x, weight):
            return project_few(*arguments)
    if tokens <= (tiles.SMALL_MATVEC_TOKENS if is_small else tiles.MATVEC_TOKENS):
        return quantised_matvec(*arguments)
    if norm is not None:
        x = rms_norm(x, *norm, dependent=dependent)
    tiled = matrix_units and x.dtype != torch.float32 and tokens <= tiles.TILED_TOKENS
    parts = (tiled_product if tiled else unpacked_product)(x, weight, dependent)
    return finish(parts, x, bias, gated, residual, dependent)


def quantised_project_declines(spec: QuantisedSpec) -> str | None:
    if spec.group % (chunk := tiles.CHUNK[spec.layout]):
        return f"takes groups that are multiples of {chunk}"
    return f"normalises rows of at most {WIDEST_ROW}" if spec.norm and spec.inputs > WIDEST_ROW else None
