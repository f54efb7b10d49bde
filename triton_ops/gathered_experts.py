"""Experts for few tokens: two kernels that read each chosen expert once for each token that chose it.

Given a router's scores in place of its choice, they also do the norm before them and the routing.
"""

from typing import NamedTuple

import triton.language as tl
from torch import Tensor

from moeforge.triton_ops.activation import gate_and_up_rows, swiglu
from moeforge.triton_ops.launching import await_inputs, jit, launch, tiles
from moeforge.triton_ops.matrix import Matrix
from moeforge.triton_ops.matvec import Shape, by_part, load_tile, multiply_tile, tile_shape
from moeforge.triton_ops.norm import AddNorm
from moeforge.triton_ops.projection import project_rows, store_sum_and_norm
from moeforge.triton_ops.routing import Routing, rank_experts, store_routing
from moeforge.triton_ops.tuning import MATVEC_TILINGS, tuned


class Scores(NamedTuple):
    """The input of kernels that route for themselves, and what they leave for others."""

    unscaled: Tensor  # [N, E], the router's logits but for the norm's scale, which does not change their order
    logits: Tensor  # [N, E]
    normed: Tensor  # [N, D]


def suits_gathering(tokens: int, top_k: int, experts: int) -> bool:
    """Up to here few tokens share an expert, so grouping them would save less than its further launches cost."""
    return tokens == 1 or 2 * tokens * top_k <= experts


def gathered_experts(
    x: AddNorm, routing: Routing, scores: Scores | None, gate_up: Matrix, down: Matrix, hidden: Tensor, out: Tensor
) -> None:
    """With `scores`, they fill in the `routing`."""
    tokens = len(out)
    first = tuned("gate_up", gate_up, MATVEC_TILINGS)
    second = tuned("down", down, MATVEC_TILINGS)
    first_shape, second_shape = tile_shape(gate_up, first), tile_shape(down, second, routing.top_k)
    first_grid = (tiles(gate_up.outputs, first_shape.rows), tokens * routing.top_k)
    second_grid = (tiles(down.outputs, second_shape.rows), tokens)
    launch(_gate_up, first_grid, x, routing, scores, gate_up, first_shape, hidden, num_warps=first.num_warps)
    launch(_down, second_grid, hidden, routing, scores, down, second_shape, out, num_warps=second.num_warps)


@jit
def _gate_up(
    x: AddNorm, routing: Routing, scores: Scores, matrix: Matrix, shape: Shape, hidden: tl.tensor, overlap: tl.constexpr
) -> None:
    """A few channels of one token in one of its experts."""
    await_inputs(overlap)
    channels: tl.constexpr = shape.rows // 2
    width: tl.constexpr = matrix.outputs // 2
    first, pair = tl.program_id(0) * channels, tl.program_id(1)
    token = pair // routing.top_k
    if scores is None:
        expert = tl.load(routing.chosen + pair)
    else:
        every, unscaled, rank = _rank_scores(routing, scores, token)
        expert = tl.sum(tl.where(rank == pair % routing.top_k, every, 0))

    rows = gate_and_up_rows(expert, first, shape.rows, width)
    tile = load_tile(matrix, shape, rows, 0)
    tl.debug_barrier()  # or ptxas saves registers by putting off most of those loads
    sums, scale = project_rows(x, token, matrix, shape, rows, tile)
    channel = first + tl.arange(0, channels)
    tl.store(hidden + pair * width + channel, swiglu(tl.reshape(sums, (channels, 2))), channel < width)

    if scores is not None:  # noqa: SIM102
        if (first == 0) & (pair % routing.top_k == 0):
            store_routing(routing, token, every, unscaled * scale, rank)
            tl.store(scores.logits + token * routing.experts + every, unscaled * scale, every < routing.experts)
            store_sum_and_norm(x, token, matrix.width, shape.columns, scale, None, scores.normed)


@jit
def _down(
    hidden: tl.tensor,
    routing: Routing,
    scores: Scores,
    matrix: Matrix,
    shape: Shape,
    out: tl.tensor,
    overlap: tl.constexpr,
) -> None:
    """A few channels of one token in all of its experts, so that their weighted sum needs no second pass."""
    token, output = tl.program_id(1), tl.program_id(0) * shape.rows + tl.arange(0, shape.rows)
    if scores is None:
        experts = _each_rank(routing.chosen, routing, token)
    else:
        every, _, rank = _rank_scores(routing, scores, token)
        experts = _in_order(every, rank, routing.top_k)
    rows = tl.minimum(output, matrix.outputs - 1)
    tile = load_tile(matrix, shape, rows, 0, experts)
    await_inputs(overlap)  # only now, so that the weights arrive while `_gate_up` ends

    shares = by_part(_each_rank(routing.shares, routing, token), shape.columns, shape.parts)
    sums = multiply_tile(matrix, tile, _side_by_side(hidden, routing, token, matrix.width, shape, 0) * shares)
    for start in range(shape.columns, matrix.width, shape.columns):
        tile = load_tile(matrix, shape, rows, start, experts)
        sums += multiply_tile(matrix, tile, _side_by_side(hidden, routing, token, matrix.width, shape, start) * shares)
    tl.store(out + token * matrix.outputs + output, sums, output < matrix.outputs)


@jit
def _rank_scores(routing: Routing, scores: Scores, token: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    return rank_experts(scores.unscaled + token * routing.experts, routing.experts)


@jit
def _each_rank(numbers: tl.tensor, routing: Routing, token: tl.tensor) -> tl.tuple:
    each = ()
    for rank in tl.static_range(routing.top_k):
        each += (tl.load(numbers + token * routing.top_k + rank),)  # type: ignore[assignment]
    return each


@jit
def _in_order(expert: tl.tensor, rank: tl.tensor, top_k: tl.constexpr) -> tl.tuple:
    """The chosen experts' numbers. One sum finds four of them, with 16 bits for each."""
    chosen = ()
    for place in tl.static_range(top_k):
        if place % 4 == 0:
            four = tl.sum(tl.where(rank // 4 == place // 4, expert.to(tl.int64) << (rank % 4 * 16), 0))
        chosen += ((four >> (place % 4 * 16)).to(tl.int32) & 0xFFFF,)  # type: ignore[assignment]
    return chosen


@jit
def _side_by_side(
    hidden: tl.tensor, routing: Routing, token: tl.tensor, width: tl.constexpr, shape: Shape, start: tl.tensor
) -> tl.tensor:
    """A tile's worth of the token's hidden activations in each of its experts."""
    lane = tl.arange(0, shape.parts * shape.columns)[None, :]
    rank, column = lane // shape.columns, start + lane % shape.columns
    inside = (rank < routing.top_k) & (column < width)
    return tl.load(hidden + (token * routing.top_k + rank) * width + column, inside, other=0).to(tl.float32)
