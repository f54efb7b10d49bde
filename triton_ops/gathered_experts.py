"""Experts for few tokens: two kernels that read each chosen expert once for each token that chose it.

The time is all in reading weights. So a program asks for its whole tile at once, and there are many
times more programs than multiprocessors, even for one token.
"""

import triton.language as tl
from torch import Tensor

from moeforge.triton_ops.expert_weights import Matrices, load_weights, swiglu
from moeforge.triton_ops.launching import await_inputs, jit, launch, padded, tiles

TILE_WEIGHTS = 16384  # 64 for each thread
WARPS = 8
WIDEST_TILE = 2048


def gathered_experts(
    x: Tensor, shares: Tensor, chosen: Tensor, gate_up: Matrices, down: Matrices, hidden: Tensor, out: Tensor
) -> None:
    tokens, top_k = chosen.shape

    tile = min(padded(gate_up.width), WIDEST_TILE)
    outputs = min(TILE_WEIGHTS // (2 * tile), padded(down.width))
    grid = (tiles(down.width, outputs), tokens * top_k)
    launch(_gate_up, grid, x, chosen, hidden, *gate_up, down.width, top_k, outputs, tile, num_warps=WARPS)

    ranks = padded(top_k)
    tile = min(padded(down.width), max(down.block, TILE_WEIGHTS // (2 * ranks)))
    outputs = min(max(1, TILE_WEIGHTS // (ranks * tile)), padded(down.outputs))
    grid = (tiles(down.outputs, outputs), tokens)
    launch(_down, grid, hidden, shares, chosen, out, *down, down.outputs, top_k, ranks, outputs, tile, num_warps=WARPS)


@jit
def _gate_up(
    x: tl.tensor,
    chosen: tl.tensor,
    hidden: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    width: tl.constexpr,
    bits: tl.constexpr,
    block: tl.constexpr,
    outputs: tl.constexpr,
    top_k: tl.constexpr,
    output_tile: tl.constexpr,
    tile: tl.constexpr,
    overlap: tl.constexpr,
) -> None:
    """A few channels of one token in one of its experts."""
    await_inputs(overlap)
    first, pair = tl.program_id(0) * output_tile, tl.program_id(1)
    lane = tl.arange(0, 2 * output_tile)  # gate and up in turn
    rows = (2 * tl.load(chosen + pair) + lane % 2) * outputs + tl.minimum(first + lane // 2, outputs - 1)
    sums = tl.full((2 * output_tile,), 0, tl.float32)
    for start in range(0, width, tile):
        weights = load_weights(values, scales, width, bits, block, rows, start, tile)
        tl.debug_barrier()  # or ptxas saves registers by putting off most of those loads
        column = start + tl.arange(0, tile)[None, :]
        inputs = tl.load(x + pair // top_k * width + column, column < width, other=0)
        sums += tl.sum(weights.to(tl.float32) * inputs.to(tl.float32), 1)
    output = first + tl.arange(0, output_tile)
    tl.store(hidden + pair * outputs + output, swiglu(tl.reshape(sums, (output_tile, 2))), output < outputs)


@jit
def _down(
    hidden: tl.tensor,
    shares: tl.tensor,
    chosen: tl.tensor,
    out: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    width: tl.constexpr,
    bits: tl.constexpr,
    block: tl.constexpr,
    outputs: tl.constexpr,
    top_k: tl.constexpr,
    rank_tile: tl.constexpr,
    output_tile: tl.constexpr,
    tile: tl.constexpr,
    overlap: tl.constexpr,
) -> None:
    """A few channels of one token in all of its experts, so that their weighted sum needs no second pass."""
    await_inputs(overlap)
    first, token = tl.program_id(0) * output_tile, tl.program_id(1)
    lane = tl.arange(0, rank_tile * output_tile)
    rank = lane // output_tile
    pair = token * top_k + tl.minimum(rank, top_k - 1)  # spare lanes repeat the last expert, from the cache
    rows = tl.load(chosen + pair) * outputs + tl.minimum(first + lane % output_tile, outputs - 1)
    share = tl.load(shares + pair, rank < top_k, other=0)
    sums = tl.full((rank_tile * output_tile,), 0, tl.float32)
    for start in range(0, width, tile):
        weights = load_weights(values, scales, width, bits, block, rows, start, tile)
        tl.debug_barrier()  # or ptxas saves registers by putting off most of those loads
        column = start + tl.arange(0, tile)[None, :]
        inputs = tl.load(hidden + pair[:, None] * width + column, column < width, other=0)
        sums += tl.sum(weights.to(tl.float32) * inputs.to(tl.float32), 1)
    mixed = tl.sum(tl.reshape(sums * share, (rank_tile, output_tile)), 0)
    output = first + tl.arange(0, output_tile)
    tl.store(out + token * outputs + output, mixed, output < outputs)
