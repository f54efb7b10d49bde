"""Experts for many tokens: list each expert's tokens, multiply them as groups, and add up each token's results.

A pair is a token in one of its experts, numbered token * K + rank.
"""

from typing import NamedTuple

import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from moeforge.triton_ops.activation import gate_and_up_rows, swiglu
from moeforge.triton_ops.launching import (
    HOPPER,
    ROW_TILE_ELEMENTS,
    await_inputs,
    capability,
    jit,
    launch,
    padded,
    padded_constant,
    tiles,
    token_tile,
)
from moeforge.triton_ops.matmul import multiply_rows
from moeforge.triton_ops.matrix import Matrix
from moeforge.triton_ops.routing import Routing
from moeforge.triton_ops.tuning import MatmulTiling, tuned

SORT_TILE_PAIRS = 4096


class Pairs(NamedTuple):
    """What is left of one expert's group."""

    expert: tl.tensor
    first: tl.tensor  # a pointer into the group
    left: tl.tensor


def grouped_experts(
    x: Tensor,
    routing: Routing,
    gate_up: Matrix,
    down: Matrix,
    hidden: Tensor,
    results: Tensor,
    groups: Tensor,
    out: Tensor,
) -> None:
    tokens, top_k, experts = len(x), routing.top_k, routing.experts
    launch(
        _sort,
        (experts,),
        routing.chosen,
        groups,
        tokens,
        top_k,
        max(1, SORT_TILE_PAIRS // padded(top_k)),
        padded(top_k),
    )
    _multiply_groups(x, gate_up, groups, hidden, gated=True)
    _multiply_groups(hidden, down, groups, results, gated=False)

    width = down.outputs
    tile, at_once = min(padded(width), ROW_TILE_ELEMENTS // 2), token_tile(width)
    grid = (tiles(tokens, at_once), tiles(width, tile))
    launch(_combine, grid, results, routing.shares, out, tokens, top_k, width, at_once, tile)


def _multiply_groups(inputs: Tensor, matrix: Matrix, groups: Tensor, products: Tensor, gated: bool) -> None:
    (tokens, top_k, _), experts = products.shape, len(groups)
    pairs = tokens * top_k
    size, candidates = tilings_for(pairs / experts, matrix)
    tiling = tuned(f"{'gate_up' if gated else 'down'} for {size} groups", matrix, candidates)
    # The host does not know the groups' sizes, so it launches enough programs for the worst case.
    in_use = min(experts, pairs)
    most_tiles = min(in_use + (pairs - in_use) // tiling.token_tile, experts * tiles(tokens, tiling.token_tile))
    descriptor, parts = None, 2 if gated else 1
    if tiling.tma:
        by_part = matrix.stored.view(experts * parts, -1, matrix.width)
        descriptor = TensorDescriptor.from_tensor(by_part, [parts, tiling.row_tile // parts, tiling.tile])
    launch(
        _multiply,
        (tiles(matrix.outputs, tiling.row_tile), most_tiles),
        *(inputs, matrix, descriptor, groups, products, tokens, gated, top_k, experts, tiling),
        num_warps=tiling.num_warps,
        num_stages=tiling.num_stages,
    )


def tilings_for(mean_group: float, matrix: Matrix) -> tuple[str, list[MatmulTiling]]:
    """A name for groups of that size, and the candidates for them.

    A tile has room for a group half as large again as the mean, so that most experts are read only once.
    """
    if 1.5 * mean_group <= 16:
        return "small", [MatmulTiling(16, 64, 128, 4, 4), MatmulTiling(16, 64, 128, 4, 4, transposed=True)]
    if 1.5 * mean_group <= 64:
        return "medium", [MatmulTiling(64, 128, 64, 4, 4), MatmulTiling(64, 128, 64, 4, 4, transposed=True)]
    candidates = [MatmulTiling(128, 128, 64, 8, 3), MatmulTiling(128, 128, 64, 8, 3, transposed=True)]
    if capability() == HOPPER and matrix.scales is None and matrix.width % 64 == 0:  # 192 KiB of shared memory
        candidates = [MatmulTiling(128, 256, 64, 8, 4), MatmulTiling(128, 256, 64, 8, 4, tma=True, half_tail=True)]
    return "large" if mean_group <= 128 else "very large", candidates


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
    matrix: Matrix,
    descriptor: tl.tensor,
    groups: tl.tensor,
    products: tl.tensor,
    tokens: tl.tensor,
    gated: tl.constexpr,
    top_k: tl.constexpr,
    experts: tl.constexpr,
    tiling: MatmulTiling,
    overlap: tl.constexpr,
) -> None:
    """One tile of one expert's pairs. If `gated`, the inputs are by token, and SwiGLU halves the products."""
    await_inputs(overlap)
    every = tl.arange(0, padded_constant(experts))
    sizes = tl.load(groups + every * (tokens + 1), every < experts, other=0)
    group_tiles = (sizes + tiling.token_tile - 1) // tiling.token_tile
    earlier = tl.cumsum(group_tiles, 0) <= tl.program_id(1)
    expert = tl.sum(earlier.to(tl.int32), 0)
    if expert >= experts:
        return
    group = groups + expert * (tokens + 1)
    first = (tl.program_id(1) - tl.sum(tl.where(earlier, group_tiles, 0), 0)) * tiling.token_tile
    pairs = Pairs(expert, group + 1 + first, tl.load(group) - first)
    if tiling.half_tail and pairs.left <= tiling.token_tile // 2:
        _multiply_pairs(inputs, matrix, descriptor, products, pairs, tiling.token_tile // 2, gated, top_k, tiling)
    else:
        _multiply_pairs(inputs, matrix, descriptor, products, pairs, tiling.token_tile, gated, top_k, tiling)


@jit
def _multiply_pairs(
    inputs: tl.tensor,
    matrix: Matrix,
    descriptor: tl.tensor,
    products: tl.tensor,
    pairs: Pairs,
    pair_tile: tl.constexpr,
    gated: tl.constexpr,
    top_k: tl.constexpr,
    tiling: MatmulTiling,
) -> None:
    expert, place = pairs.expert, tl.arange(0, pair_tile)
    pair = tl.load(pairs.first + tl.minimum(place, pairs.left - 1)).to(tl.int64)
    channels: tl.constexpr = tiling.row_tile // 2 if gated else tiling.row_tile
    outputs: tl.constexpr = matrix.outputs // 2 if gated else matrix.outputs
    first = tl.program_id(0) * channels
    if descriptor is not None:
        source = inputs + (pair // top_k if gated else pair)[:, None] * matrix.width
        sums = tl.full((pair_tile, tiling.row_tile), 0, tl.float32)
        for start in range(0, matrix.width, tiling.tile):
            x = tl.load(source + start + tl.arange(0, tiling.tile)[None, :])
            weights = descriptor.load([2 * expert if gated else expert, first, start])
            sums = tl.dot(x, tl.trans(tl.reshape(weights, (tiling.row_tile, tiling.tile))), sums)
        result = swiglu(tl.permute(tl.reshape(sums, (pair_tile, 2, channels)), (0, 2, 1))) if gated else sums
    elif gated:
        sums = multiply_rows(
            inputs, pair // top_k, matrix, gate_and_up_rows(expert, first, 2 * channels, outputs), tiling
        )
        result = swiglu(tl.reshape(sums, (pair_tile, channels, 2)))
    else:
        rows = expert * outputs + tl.minimum(first + tl.arange(0, channels), outputs - 1)
        result = multiply_rows(inputs, pair, matrix, rows, tiling)
    output = first + tl.arange(0, channels)[None, :]
    tl.store(products + pair[:, None] * outputs + output, result, (place[:, None] < pairs.left) & (output < outputs))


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
