"""Chooses each sequence's next token from its logits, so that only token ids return to the host."""

from typing import NamedTuple

import triton.language as tl
from torch import Tensor

from moeforge.triton_ops.launching import await_inputs, jit, launch, padded, padded_constant, tiles

NOT_FINITE = tl.constexpr(-1)  # in place of a token, if the highest logit is infinite or any is NaN
ROUNDS = tl.constexpr(48)  # each halves the weight that is left, on average, so they all but never run out
WIDEST_TILE = 4096


class Draws(NamedTuple):
    """How to choose, for each of B sequences: temperature, then top-k, then top-p."""

    inverse_temperatures: Tensor  # float32; 0 takes the likeliest token
    top_ks: Tensor  # int32; the size of the vocabulary keeps every token
    top_ps: Tensor  # float32
    seeds: Tensor  # int64
    positions: Tensor  # int32. A draw depends on only the seed, the position and the logits


class Logits(NamedTuple):
    rows: Tensor  # [B, vocabulary] float32
    vocabulary: int
    tile: int
    tiles: int


def choose_tokens(logits: Tensor, draws: Draws, chosen: Tensor) -> None:
    """Writes `chosen`, [B] int32, and adds one to each position. Together they are the next decode step's inputs."""
    sequences, vocabulary = logits.shape
    tile = min(padded(vocabulary), WIDEST_TILE)
    tiled = Logits(logits, vocabulary, tile, tiles(vocabulary, tile))
    launch(_choose_tokens, (sequences,), tiled, draws, chosen, num_warps=16, maxnreg=128)  # or it spills at 64


@jit
def _choose_tokens(logits: Logits, draws: Draws, chosen: tl.tensor, overlap: tl.constexpr) -> None:
    await_inputs(overlap)
    sequence = tl.program_id(0)
    sharpness = tl.load(draws.inverse_temperatures + sequence)
    top, token = _likeliest(logits)
    if top == float("inf") or top == float("-inf"):
        token = NOT_FINITE
    elif sharpness > 0:
        floor, top_k = float("-inf"), tl.load(draws.top_ks + sequence)
        if top_k < logits.vocabulary:
            floor = _floor_of_top_k(logits, top, top_k)
        token = _draw(logits, draws, top, token, sharpness, floor)
    tl.store(chosen + sequence, token)
    position = tl.load(draws.positions + sequence)
    tl.debug_barrier()  # every thread has read it
    tl.store(draws.positions + sequence, position + 1)


@jit
def _load(logits: Logits, token: tl.tensor) -> tl.tensor:
    row = logits.rows + tl.program_id(0).to(tl.int64) * logits.vocabulary
    return tl.load(row + token, token < logits.vocabulary, other=float("-inf"))


@jit
def _likeliest(logits: Logits) -> tuple[tl.tensor, tl.tensor]:
    """The highest logit, with NaN as infinity, and the first token that has it."""
    lane = tl.arange(0, logits.tile)
    highest, first = tl.full((logits.tile,), float("-inf"), tl.float32), lane
    for index in tl.range(logits.tiles, loop_unroll_factor=4):
        token = index * logits.tile + lane
        values = _load(logits, token)
        values = tl.where(values == values, values, float("inf"))
        first, highest = tl.where(values > highest, token, first), tl.maximum(values, highest)
    top = tl.max(highest, 0)
    return top, tl.min(tl.where(highest == top, first, logits.vocabulary), 0)


@jit
def _floor_of_top_k(logits: Logits, top: tl.tensor, top_k: tl.tensor) -> tl.tensor:
    """A number that just the `top_k` highest logits exceed, and any that tie with the last of them.

    It is found by bisection over the floats in their order, so it takes at most 32 passes.
    """
    low, high = _ordinal(tl.full((), float("-inf"), tl.float32)), _ordinal(top)
    while high - low > 1:
        middle = (low + high) >> 1
        floor, above = _of_ordinal(middle), tl.full((logits.tile,), 0, tl.int32)
        for index in tl.range(logits.tiles, loop_unroll_factor=4):
            above += (_load(logits, index * logits.tile + tl.arange(0, logits.tile)) > floor).to(tl.int32)
        count = tl.sum(above, 0)
        low, high = tl.where(count >= top_k, middle, low), tl.where(count <= top_k, middle, high)
    return _of_ordinal(low)


@jit
def _ordinal(number: tl.tensor) -> tl.tensor:
    """Neighbouring floats have neighbouring ordinals."""
    bits = number.to(tl.int32, bitcast=True)
    return tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits).to(tl.int64)


@jit
def _of_ordinal(ordinal: tl.tensor) -> tl.tensor:
    size = tl.abs(ordinal).to(tl.int32).to(tl.float32, bitcast=True)
    return tl.where(ordinal < 0, -size, size)


@jit
def _draw(
    logits: Logits, draws: Draws, top: tl.tensor, best: tl.tensor, sharpness: tl.tensor, floor: tl.tensor
) -> tl.tensor:
    """Draws above `floor` until a token is in the nucleus, which it is if the likelier ones weigh less than top-p.

    If it is not, only those can be, so the next round draws among them.
    """
    sequence = tl.program_id(0)
    top_p, seed = tl.load(draws.top_ps + sequence), tl.load(draws.seeds + sequence)
    counter = tl.load(draws.positions + sequence) * ROUNDS
    end, token = counter + ROUNDS, best
    weights = _weigh_lanes(logits, top, sharpness, floor)
    nucleus = top_p * tl.sum(weights, 0)
    while counter < end:
        for_lane, for_tile, _, _ = tl.rand4x(seed, counter)
        lane = _find(weights, for_lane)
        in_lane = _load(logits, tl.arange(0, padded_constant(logits.tiles)) * logits.tile + lane)
        drawn = _find(_weight(in_lane, top, sharpness, floor), for_tile) * logits.tile + lane
        is_inside = top_p == 1
        if top_p < 1:
            floor = _load(logits, drawn)
            weights = _weigh_lanes(logits, top, sharpness, floor)
            is_inside = (floor == top) | (tl.sum(weights, 0) < nucleus)
        token, counter = tl.where(is_inside, drawn, token), tl.where(is_inside, end, counter + 1)
    return token


@jit
def _weigh_lanes(logits: Logits, top: tl.tensor, sharpness: tl.tensor, floor: tl.tensor) -> tl.tensor:
    """A lane is the tokens that have the same place in their tiles."""
    weights = tl.full((logits.tile,), 0, tl.float32)
    for index in tl.range(logits.tiles, loop_unroll_factor=4):
        weights += _weight(_load(logits, index * logits.tile + tl.arange(0, logits.tile)), top, sharpness, floor)
    return weights


@jit
def _weight(logit: tl.tensor, top: tl.tensor, sharpness: tl.tensor, floor: tl.tensor) -> tl.tensor:
    return tl.where(logit > floor, tl.exp((logit - top) * sharpness), 0)


@jit
def _find(weights: tl.tensor, uniform: tl.tensor) -> tl.tensor:
    """Where the running sum passes that share of the whole. However the sums round, its weight is not zero."""
    index = tl.arange(0, weights.shape[0])
    passed = (tl.cumsum(weights, 0) > uniform * tl.sum(weights, 0)) & (weights > 0)
    last = tl.max(tl.where(weights > 0, index, 0), 0)
    return tl.min(tl.where(passed, index, last), 0)
