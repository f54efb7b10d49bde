"""Dense projections. For very few tokens one kernel also does the addition and the norm before them.

At one token a launch costs as much as reading several megabytes, and a norm reads only kilobytes.
So each program of the projection works the norm out again.
"""

import contextlib
from collections.abc import Iterator

import torch
import triton.language as tl
from torch import Tensor
from torch.nn import functional

from moeforge.triton_ops.launching import await_inputs, jit, launch, prefetch, tiles
from moeforge.triton_ops.matmul import matmul
from moeforge.triton_ops.matrix import Matrix, dequantize
from moeforge.triton_ops.matvec import Shape, Tile, load_tile, multiply_tile, tile_shape
from moeforge.triton_ops.norm import AddNorm, add_norm, inverse_rms, outputs_for, sum_and_gain
from moeforge.triton_ops.tuning import MATVEC_TILINGS, tuned

MOST_REREAD_BYTES = 2**25  # each token after the first reads the matrix again, from the L2 cache
MOST_MATVEC_TOKENS = 64
MOST_QUANTIZED_TOKENS = 256  # beyond them it pays to widen the whole matrix for cuBLAS


def project(x: Tensor, matrix: Matrix, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    """`x @ matrix.T + bias`, in `dtype`. `x` has the type of the matrix, if that holds floats."""
    if suits_matvec(len(x), matrix):
        return _matvec(AddNorm(x, None, None), matrix, bias, dtype, None, None)
    if dtype != x.dtype or (matrix.scales is not None and len(x) <= MOST_QUANTIZED_TOKENS):
        out = x.new_empty(len(x), matrix.outputs, dtype=dtype)
        matmul(x, matrix, bias, out)
        return out
    weight = matrix.stored if matrix.scales is None else dequantize(matrix, dtype)
    with _float32_sums():
        return functional.linear(x, weight, None if bias is None else bias.to(dtype))


def add_norm_project(
    terms: AddNorm, half: torch.dtype, matrix: Matrix, bias: Tensor | None, dtype: torch.dtype
) -> tuple[Tensor, Tensor, Tensor]:
    """`add_norm` in `half`, and the projection of its norm. A float32 matrix, a router's, is given it unrounded."""
    if suits_matvec(len(terms.update), matrix):
        total, normed = outputs_for(terms, half)
        return total, normed, _matvec(terms, matrix, bias, dtype, total, normed)
    is_wider = matrix.bits > 8 * half.itemsize
    unrounded = torch.empty_like(terms.update, dtype=torch.float32) if is_wider else None
    total, normed = add_norm(terms, half, unrounded)
    return total, normed, project(normed if unrounded is None else unrounded, matrix, bias, dtype)


def suits_matvec(tokens: int, matrix: Matrix) -> bool:
    reread = (tokens - 1) * matrix.outputs * matrix.width * max(2, matrix.bits // 8)
    return tokens <= MOST_MATVEC_TOKENS and reread <= MOST_REREAD_BYTES


@contextlib.contextmanager
def _float32_sums() -> Iterator[None]:
    """By default torch lets cuBLAS add up the parts of a split product in 16 bits."""
    matmul = torch.backends.cuda.matmul
    before = matmul.allow_fp16_reduced_precision_reduction, matmul.allow_bf16_reduced_precision_reduction
    matmul.allow_fp16_reduced_precision_reduction = matmul.allow_bf16_reduced_precision_reduction = False
    try:
        yield
    finally:
        matmul.allow_fp16_reduced_precision_reduction, matmul.allow_bf16_reduced_precision_reduction = before


def _matvec(
    terms: AddNorm, matrix: Matrix, bias: Tensor | None, dtype: torch.dtype, total: Tensor | None, normed: Tensor | None
) -> Tensor:
    out = terms.update.new_empty(len(terms.update), matrix.outputs, dtype=dtype)
    tiling = tuned("project", matrix, MATVEC_TILINGS)
    shape = tile_shape(matrix, tiling)
    grid = (len(out) * tiles(matrix.outputs, shape.rows),)  # a second axis would be too short for a large vocabulary
    launch(_project, grid, terms, matrix, shape, bias, out, total, normed, len(out), num_warps=tiling.num_warps)
    return out


@jit
def _project(
    terms: AddNorm,
    matrix: Matrix,
    shape: Shape,
    bias: tl.tensor,
    out: tl.tensor,
    totals: tl.tensor,
    norms: tl.tensor,
    tokens: tl.tensor,
    overlap: tl.constexpr,
) -> None:
    """A few outputs of one token."""
    token, first = tl.program_id(0) % tokens, tl.program_id(0) // tokens * shape.rows
    output = first + tl.arange(0, shape.rows)
    rows = tl.minimum(output, matrix.outputs - 1)
    tile = load_tile(matrix, shape, rows, 0)
    if terms.gain is not None:
        prefetch(terms.gain + tl.minimum(32 * tl.arange(0, 256), matrix.width - 1), overlap)
    await_inputs(overlap)  # only now, so that the weights arrive while the kernel before this one ends
    sums, scale = project_rows(terms, token, matrix, shape, rows, tile)
    if bias is not None:
        sums += tl.load(bias + rows)
    tl.store(out + token * matrix.outputs + output, sums, output < matrix.outputs)
    if totals is not None:  # noqa: SIM102
        if first == 0:
            store_sum_and_norm(terms, token, matrix.width, shape.columns, scale, totals, norms)


@jit
def project_rows(
    terms: AddNorm, token: tl.tensor, matrix: Matrix, shape: Shape, rows: tl.tensor, first: Tile
) -> tuple[tl.tensor, tl.tensor]:
    """Those `rows` of the matrix times one token's norm, and the norm's scale. `first` is their first tile."""
    column = tl.arange(0, shape.columns)[None, :]
    total, x = sum_and_gain(terms, matrix.width, token, column)
    squares, sums = total * total, multiply_tile(matrix, first, x)
    for start in range(shape.columns, matrix.width, shape.columns):
        total, x = sum_and_gain(terms, matrix.width, token, start + column)
        squares += total * total
        sums += multiply_tile(matrix, load_tile(matrix, shape, rows, start), x)
    scale = 1.0 if terms.gain is None else inverse_rms(tl.sum(squares), matrix.width, terms.epsilon)
    return sums * scale, scale


@jit
def store_sum_and_norm(
    terms: AddNorm,
    token: tl.tensor,
    width: tl.constexpr,
    tile: tl.constexpr,
    scale: tl.tensor,
    totals: tl.tensor,
    norms: tl.tensor,
) -> None:
    for start in range(0, width, tile):
        column = start + tl.arange(0, tile)[None, :]
        total, gained = sum_and_gain(terms, width, token, column)
        if totals is not None:
            tl.store(totals + token * width + column, total, column < width)
        tl.store(norms + token * width + column, gained * scale, column < width)
