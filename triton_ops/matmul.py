"""Many tokens times a matrix, on the tensor cores. Quantised weights are widened on their way there."""

import triton.language as tl
from torch import Tensor

from moeforge.triton_ops.launching import await_inputs, jit, launch, tiles
from moeforge.triton_ops.matrix import Matrix, load_int4_as_bfloat16, load_weights, load_within
from moeforge.triton_ops.tuning import MatmulTiling, tuned


def matmul(x: Tensor, matrix: Matrix, bias: Tensor | None, out: Tensor) -> None:
    """Writes `x @ matrix.T + bias`."""
    tokens = len(x)
    token_tile = 16 if tokens <= 16 else 64
    candidates = [MatmulTiling(token_tile, 32, 128, 4, 3), MatmulTiling(token_tile, 64, 128, 4, 3, transposed=True)]
    tiling = tuned(f"matmul for {token_tile} tokens", matrix, candidates)
    grid = (tiles(tokens, tiling.token_tile), tiles(matrix.outputs, tiling.row_tile))
    launch(
        _matmul, grid, x, matrix, bias, out, tokens, tiling, num_warps=tiling.num_warps, num_stages=tiling.num_stages
    )


@jit
def _matmul(
    x: tl.tensor,
    matrix: Matrix,
    bias: tl.tensor,
    out: tl.tensor,
    tokens: tl.tensor,
    tiling: MatmulTiling,
    overlap: tl.constexpr,
) -> None:
    await_inputs(overlap)
    token = tl.program_id(0).to(tl.int64) * tiling.token_tile + tl.arange(0, tiling.token_tile)
    output = tl.program_id(1) * tiling.row_tile + tl.arange(0, tiling.row_tile)
    rows = tl.minimum(output, matrix.outputs - 1)
    sums = multiply_rows(x, tl.minimum(token, tokens - 1), matrix, rows, tiling)
    if bias is not None:
        sums += tl.load(bias + rows)[None, :]
    inside = (token[:, None] < tokens) & (output[None, :] < matrix.outputs)
    tl.store(out + token[:, None] * matrix.outputs + output[None, :], sums, inside)


@jit
def multiply_rows(x: tl.tensor, token: tl.tensor, matrix: Matrix, rows: tl.tensor, tiling: MatmulTiling) -> tl.tensor:
    """[tokens, rows]: those tokens of `x` times those rows of the matrix. All of them must exist."""
    source = x + token[:, None] * matrix.width
    if tiling.transposed:
        sums = tl.full((rows.shape[0], token.shape[0]), 0, tl.float32)
    else:
        sums = tl.full((token.shape[0], rows.shape[0]), 0, tl.float32)
    for start in range(0, matrix.width, tiling.tile):
        column = start + tl.arange(0, tiling.tile)[None, :]
        inputs = load_within(source + column, column, matrix.width, tiling.tile)
        if matrix.bits == 4 and inputs.dtype == tl.bfloat16:
            weights = load_int4_as_bfloat16(matrix, rows, start, tiling.tile)
        else:
            weights = load_weights(matrix, rows, start, tiling.tile).to(inputs.dtype)
        left, right = (weights, inputs) if tiling.transposed else (inputs, weights)
        sums = tl.dot(left, tl.trans(right), sums)
    if tiling.transposed:
        sums = tl.trans(sums)
    return sums
