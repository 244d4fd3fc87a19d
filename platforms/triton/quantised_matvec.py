"""A quantised projection of a few tokens, on the plain arithmetic units.

As in `matvec.py`, a program holds rows of the packed weight, which arrive while earlier kernels still run.
A weight then costs two instructions. One mask leaves its bits, which as a float32 are a subnormal that is
proportional to it, and one multiply-add takes that with an input that has been scaled up to match. The
zero point and the scale are applied once to each chunk's sum.
"""

import triton
import triton.language as tl
from torch import Tensor

from omnihal.platforms.ops.op import bucket
from omnihal.platforms.ops.projection import Norm, gain_and_eps
from omnihal.platforms.ops.quantised_weight import QuantisedWeight
from omnihal.platforms.triton.chip import chip_of
from omnihal.platforms.triton.float8 import from_fp8
from omnihal.platforms.triton.launch import await_previous, blocks, launch_options, prefetch, release_next
from omnihal.platforms.triton.matmul import weight_row
from omnihal.platforms.triton.quantised_tiles import CHUNK, vector_tile
from omnihal.platforms.triton.rowwise import gate_values


@triton.jit
def _word_sums(word: tl.tensor, x: tl.tensor, LAYOUT: tl.constexpr, NATIVE_FP8: tl.constexpr) -> tl.tensor:
    """[chunks, tokens, rows], from words [chunks, 1, rows] and their inputs [chunks, tokens, 1, each]."""
    BITS: tl.constexpr = 32 // x.shape[3]
    at, word = tl.arange(0, x.shape[3])[None, None, None, :] * BITS, word[:, :, :, None]
    if LAYOUT != "fp8":
        if LAYOUT == "int8":
            word ^= -0x7F7F7F80  # Adds 128 to each byte.
        down = tl.where(at < 24, 0, 8)  # Only a float's low 24 bits are proportional to its value.
        levels = (word >> down & (15 if LAYOUT == "int4" else 255) << at - down).to(tl.float32, bitcast=True)
        lift = (127 + 64 - at + down << 23).to(tl.float32, bitcast=True)
        sums = tl.sum(levels * (x * lift), 3) * 2.0 ** (149 - 64)
    elif NATIVE_FP8:
        sums = tl.sum(from_fp8((word >> at).to(tl.uint8), tl.float32, True) * x, 3)
    else:  # With four more bits of exponent, the same bits are a float32 that is 2 ** 120 times too small.
        levels = (word << 24 - at >> 4 & ~0x780FFFFF).to(tl.float32, bitcast=True)
        sums = tl.sum(levels * (x * 2.0**64), 3) * 2.0 ** (120 - 64)
    return sums


@triton.jit
def _load_piece(
    words: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    rows: tl.tensor,
    chunk: tl.tensor,
    CHUNKS: tl.constexpr,
    GROUPS: tl.constexpr,
    LAYOUT: tl.constexpr,
) -> tl.tensor:
    """Words [chunks, 1, rows, 4], and each chunk's scale and zero point. Past a row's end they repeat."""
    chunk = tl.minimum(chunk, CHUNKS - 1)
    starts = words + rows.to(tl.int64) * (4 * CHUNKS) + 4 * chunk
    group = rows * GROUPS + chunk // (CHUNKS // GROUPS)
    scale, zero = 1.0, 8 if LAYOUT == "int4" else 0
    if GROUPS > 1:
        scale = tl.load(scales + group)
    if zeros is not None:
        zero = tl.load(zeros + group)
    return tl.load(starts[:, :, :, None] + tl.arange(0, 4), eviction_policy="evict_first"), scale, zero


@triton.jit
def _prefetch_rest(
    words: tl.tensor,
    first: tl.tensor,
    WIDTH: tl.constexpr,
    CHUNKS: tl.constexpr,
    GATED: tl.constexpr,
    ROWS: tl.constexpr,
    THREADS: tl.constexpr,
) -> None:
    """Asks for up to 2 KB more of each row in the L2 cache, with one request from each thread."""
    SIZE: tl.constexpr = min(CHUNKS - THREADS, 128) // (THREADS // ROWS)
    if SIZE > 0:
        thread = tl.arange(0, THREADS)
        row = weight_row(first, thread % ROWS, WIDTH, GATED).to(tl.int64)
        prefetch(words + (row * CHUNKS + THREADS + thread // ROWS * SIZE) * 4, 16 * SIZE)


@triton.jit(do_not_specialize=["tokens"])
def _quantised_matvec(
    x: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    bias: tl.tensor,
    norm: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    x_stride: tl.tensor,
    residual_stride: tl.tensor,
    eps: tl.tensor,
    tokens: tl.tensor,
    TOKENS: tl.constexpr,
    WIDTH: tl.constexpr,
    CHUNKS: tl.constexpr,
    GROUPS: tl.constexpr,
    LAYOUT: tl.constexpr,
    GATED: tl.constexpr,
    ROWS: tl.constexpr,
    THREADS: tl.constexpr,
    NATIVE_FP8: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """A row has `CHUNKS` of four words. Chunks are each tensor's first axis, so that a thread has one."""
    release_next(DEPENDENT)
    EACH: tl.constexpr = 8 if LAYOUT == "int4" else 4
    OUTPUTS: tl.constexpr = ROWS // (1 + GATED)
    first = tl.program_id(0) * OUTPUTS
    rows = weight_row(first, tl.arange(0, ROWS)[None, :], WIDTH, GATED)
    words, thread = values.to(tl.pointer_type(tl.int32)), tl.arange(0, THREADS)[:, None, None]
    packed, scale, zero = _load_piece(words, scales, zeros, rows[None, :, :], thread, CHUNKS, GROUPS, LAYOUT)
    if DEPENDENT:
        _prefetch_rest(words, first, WIDTH, CHUNKS, GATED, ROWS, THREADS)
    row_scale, offset, skip = 1.0, 0.0, 0.0
    if GROUPS == 1:
        row_scale = tl.load(scales + rows).to(tl.float32)
    if bias is not None:
        offset = tl.load(bias + rows)
    await_previous(DEPENDENT)

    token, outputs = tl.arange(0, TOKENS)[:, None], (first + tl.arange(0, OUTPUTS))[None, :]
    wanted = (token < tokens) & (outputs < WIDTH)
    if residual is not None:
        skip = tl.load(residual + token * residual_stride + outputs, wanted, 0.0)
    x_rows = x + (tl.minimum(token, tokens - 1) * x_stride)[None, :, :, None]
    total = tl.full((THREADS, TOKENS, ROWS), 0, tl.float32)
    squares = tl.full((THREADS, TOKENS, 1), 0, tl.float32)
    for start in range(0, CHUNKS, THREADS):
        chunk, own_scale, own_zero = start + thread, scale, zero
        even, odd = tl.split(tl.reshape(packed, (THREADS, 1, ROWS, 2, 2)))
        if CHUNKS > THREADS:  # The next piece arrives during this one's arithmetic.
            packed, scale, zero = _load_piece(
                words, scales, zeros, rows[None, :, :], chunk + THREADS, CHUNKS, GROUPS, LAYOUT
            )
        sums, x_sums, inside = 0.0, 0.0, (chunk < CHUNKS)[:, :, :, None] | (CHUNKS % THREADS == 0)
        for index in tl.static_range(4):
            earlier, later = tl.split(odd if index % 2 else even)
            columns = ((chunk * 4 + index) * EACH)[:, :, :, None] + tl.arange(0, EACH)[None, None, None, :]
            inputs = tl.load(x_rows + columns, inside, 0.0).to(tl.float32)
            if norm is not None:
                squares += tl.sum(inputs * inputs, 3)
                inputs *= tl.load(norm + columns, inside, 0.0).to(tl.float32)
            sums += _word_sums(later if index // 2 else earlier, inputs, LAYOUT, NATIVE_FP8)
            x_sums += tl.sum(inputs, 3)
        if LAYOUT != "fp8":
            sums -= (own_zero + (128.0 if LAYOUT == "int8" else 0.0)) * x_sums
        total += sums * own_scale

    y = tl.sum(total, 0) * row_scale
    if norm is not None:
        y *= tl.rsqrt(tl.sum(squares, 0) / (CHUNKS * 4 * EACH) + eps)
    y += offset
    if GATED:
        gate, up = tl.split(tl.reshape(y, (TOKENS, OUTPUTS, 2)))
        y = gate_values(gate, up)
    tl.store(out + token * WIDTH + outputs, y + skip, wanted)


def quantised_matvec(
    x: Tensor,
    weight: QuantisedWeight,
    bias: Tensor | None,
    norm: Norm | None,
    gated: bool,
    residual: Tensor | None,
    dependent: bool,
) -> Tensor:
    tokens, (outputs, inputs), chip = x.shape[0], weight.shape, chip_of(x.device)
    out, chunks = x.new_empty(tokens, outputs // (1 + gated)), inputs // CHUNK[weight.layout]
    rows, threads = vector_tile(outputs, chunks, chip.warp_size)
    gain, eps = gain_and_eps(norm)
    _quantised_matvec[(blocks(outputs, rows),)](
        x, weight.values, weight.scales, weight.zeros, bias, gain, residual, out,
        x.stride(0), 0 if residual is None else residual.stride(0), eps, tokens,
        bucket(tokens), out.shape[1], chunks, inputs // weight.group, weight.layout, int(gated),
        rows, threads, chip.converts_fp8, num_warps=threads // chip.warp_size, **launch_options(dependent),
    )  # fmt: skip
    return out
