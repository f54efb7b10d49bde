"""Experts for many tokens: list each expert's tokens, multiply them as groups, and add up each token's results.

A pair is a token in one of its experts, numbered token * K + rank.
"""

from typing import NamedTuple

import triton.language as tl
from torch import Tensor

from moeforge.triton_ops.expert_weights import Matrices, load_weights, swiglu
from moeforge.triton_ops.launching import (
    HOPPER,
    ROW_TILE_ELEMENTS,
    await_inputs,
    capability,
    jit,
    launch,
    padded,
    tiles,
    token_tile,
)

SORT_TILE_PAIRS = 4096


class Tiling(NamedTuple):
    """Of the grouped product."""

    pair_tile: int
    row_tile: int  # rows of an expert's matrix
    tile: int  # along the width
    num_warps: int
    num_stages: int


def grouped_experts(
    x: Tensor,
    shares: Tensor,
    chosen: Tensor,
    gate_up: Matrices,
    down: Matrices,
    hidden: Tensor,
    results: Tensor,
    groups: Tensor,
    out: Tensor,
) -> None:
    (tokens, top_k), experts = chosen.shape, len(groups)
    launch(_sort, (experts,), chosen, groups, tokens, top_k, max(1, SORT_TILE_PAIRS // padded(top_k)), padded(top_k))

    pairs = tokens * top_k
    tiling = choose_tiling(pairs / experts, quantized=gate_up.bits > 0)
    # The host does not know the groups' sizes, so it launches enough programs for the worst case.
    in_use = min(experts, pairs)
    most_tiles = min(in_use + (pairs - in_use) // tiling.pair_tile, experts * tiles(tokens, tiling.pair_tile))
    for inputs, matrices, products in ((x, gate_up, hidden), (hidden, down, results)):
        launch(
            _multiply,
            (tiles(matrices.outputs, tiling.row_tile), most_tiles),
            *(inputs, groups, products, tokens, *matrices, products.shape[-1], matrices is gate_up),
            *(top_k, experts, padded(experts)),
            **tiling._asdict(),
        )

    width = down.outputs
    tile, at_once = min(padded(width), ROW_TILE_ELEMENTS // 2), token_tile(width)
    launch(
        _combine,
        (tiles(tokens, at_once), tiles(width, tile)),
        results,
        shares,
        out,
        tokens,
        top_k,
        width,
        at_once,
        tile,
    )


def choose_tiling(mean_group: float, quantized: bool) -> Tiling:
    """A tile has room for a group half as large again as the mean, so that most experts are read only once."""
    if 1.5 * mean_group <= 16:
        return Tiling(16, 64, 128, num_warps=4, num_stages=4)
    if 1.5 * mean_group <= 64:
        return Tiling(64, 128, 64, num_warps=4, num_stages=4)
    if capability() == HOPPER and not quantized:  # 192 KiB of shared memory
        return Tiling(128, 256, 64, num_warps=8, num_stages=4)
    return Tiling(128, 128, 64, num_warps=8, num_stages=3)


@jit
def _sort(
    chosen: tl.tensor,
    groups: tl.tensor,
    tokens: tl.tensor,
    top_k: tl.constexpr,
    token_tile: tl.constexpr,
    rank_tile: tl.constexpr,
    overlap: tl.constexpr,
) -> None:
    """Fills one expert's row of `groups`: the number of its pairs, then those pairs in ascending order."""
    await_inputs(overlap)
    expert = tl.program_id(0)
    group = groups + expert * (tokens + 1)
    rank = tl.arange(0, rank_tile)[None, :]
    count = 0
    for start in range(0, tokens, token_tile):
        token = start + tl.arange(0, token_tile)[:, None]
        picks = tl.load(chosen + token * top_k + rank, (token < tokens) & (rank < top_k), other=-1)
        pair = tl.max(tl.where(picks == expert, token * top_k + rank, -1), 1)
        found = (pair >= 0).to(tl.int32)
        tl.store(group + count + tl.cumsum(found, 0), pair, pair >= 0)
        count += tl.sum(found, 0)
    tl.store(group, count)


@jit
def _multiply(
    inputs: tl.tensor,
    groups: tl.tensor,
    products: tl.tensor,
    tokens: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    width: tl.constexpr,
    bits: tl.constexpr,
    block: tl.constexpr,
    outputs: tl.constexpr,
    gated: tl.constexpr,
    top_k: tl.constexpr,
    experts: tl.constexpr,
    expert_tile: tl.constexpr,
    pair_tile: tl.constexpr,
    row_tile: tl.constexpr,
    tile: tl.constexpr,
    overlap: tl.constexpr,
) -> None:
    """One tile of one expert's pairs. If `gated`, the inputs are by token, and SwiGLU halves the products."""
    await_inputs(overlap)
    every = tl.arange(0, expert_tile)
    group_tiles = (tl.load(groups + every * (tokens + 1), every < experts, other=0) + pair_tile - 1) // pair_tile
    earlier = tl.cumsum(group_tiles, 0) <= tl.program_id(1)
    expert = tl.sum(earlier.to(tl.int32), 0)
    if expert >= experts:
        return
    group = groups + expert * (tokens + 1)
    place = (tl.program_id(1) - tl.sum(tl.where(earlier, group_tiles, 0), 0)) * pair_tile + tl.arange(0, pair_tile)
    live = place < tl.load(group)
    pair = tl.load(group + 1 + place, live, other=0).to(tl.int64)[:, None]

    parts: tl.constexpr = 2 if gated else 1
    first = tl.program_id(0) * (row_tile // parts)
    lane = tl.arange(0, row_tile)  # gate and up in turn, which leaves both with one thread
    rows = (parts * expert + lane % parts) * outputs + tl.minimum(first + lane // parts, outputs - 1)
    source = inputs + (pair // top_k if gated else pair) * width
    sums = tl.full((pair_tile, row_tile), 0, tl.float32)
    for start in range(0, width, tile):
        column = start + tl.arange(0, tile)[None, :]
        x = tl.load(source + column, live[:, None] & (column < width), other=0)
        weights = load_weights(values, scales, width, bits, block, rows, start, tile)
        sums = tl.dot(x, tl.trans(weights.to(x.dtype)), sums)

    result = swiglu(tl.reshape(sums, (pair_tile, row_tile // 2, 2))) if gated else sums
    output = first + tl.arange(0, row_tile // parts)[None, :]
    tl.store(products + pair * outputs + output, result, live[:, None] & (output < outputs))


@jit
def _combine(
    results: tl.tensor,
    shares: tl.tensor,
    out: tl.tensor,
    tokens: tl.tensor,
    top_k: tl.constexpr,
    width: tl.constexpr,
    token_tile: tl.constexpr,
    tile: tl.constexpr,
    overlap: tl.constexpr,
) -> None:
    await_inputs(overlap)
    token = tl.program_id(0).to(tl.int64) * token_tile + tl.arange(0, token_tile)[:, None]
    column = tl.program_id(1) * tile + tl.arange(0, tile)[None, :]
    inside = (token < tokens) & (column < width)
    mixed = tl.full((token_tile, tile), 0, tl.float32)
    for rank in tl.static_range(top_k):
        pair = token * top_k + rank
        mixed += tl.load(shares + pair, token < tokens) * tl.load(results + pair * width + column, inside)
    tl.store(out + token * width + column, mixed, inside)
