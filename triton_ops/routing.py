"""Softmax, top-k and renormalisation in one kernel."""

from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from moeforge.triton_ops.launching import await_inputs, jit, launch, padded, padded_constant, tiles, token_tile

RIVAL_TILE = tl.constexpr(64)


class Routing(NamedTuple):
    """What a router chooses for each token, the best expert first."""

    shares: Tensor  # [N, K] float32
    chosen: Tensor  # [N, K] int32
    experts: int
    top_k: int
    renormalize: bool = False

    @classmethod
    def empty(cls, logits: Tensor, top_k: int, renormalize: bool) -> "Routing":
        tokens, experts = logits.shape
        shares, chosen = logits.new_empty(tokens, top_k), logits.new_empty(tokens, top_k, dtype=torch.int32)
        return cls(shares, chosen, experts, top_k, bool(renormalize))


def route(logits: Tensor, routing: Routing) -> Routing:
    """Fills in `routing` from the logits [N, E]. The lower index wins a tie."""
    tile = token_tile(routing.experts * min(padded(routing.experts), RIVAL_TILE.value))
    launch(_route, (tiles(len(logits), tile),), logits, routing, len(logits), tile)
    return routing


@jit
def _route(
    logits: tl.tensor, routing: Routing, tokens: tl.tensor, token_tile: tl.constexpr, overlap: tl.constexpr
) -> None:
    await_inputs(overlap)
    token = tl.minimum(tl.program_id(0) * token_tile + tl.arange(0, token_tile)[:, None, None], tokens - 1)
    expert, own, rank = rank_experts(logits + token * routing.experts, routing.experts)
    store_routing(routing, token, expert, own, rank)


@jit
def rank_experts(logits: tl.tensor, experts: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Each expert's number, logit and rank, as [tokens, experts, 1]. `logits` points to each token's first.

    An expert's rank is the number of rivals that beat it, which takes one round where k maxima take k.
    """
    expert = tl.arange(0, padded_constant(experts))[None, :, None]
    own = tl.load(logits + expert, expert < experts, other=float("-inf"))
    rival_tile: tl.constexpr = min(padded_constant(experts), RIVAL_TILE)
    rank = tl.full(own.shape, 0, tl.int32)
    for start in range(0, experts, rival_tile):
        rival = start + tl.arange(0, rival_tile)[None, None, :]
        # Loaded for each expert, which makes Triton share the pairs out and not give every thread all the rivals.
        theirs = _merit(tl.load(tl.broadcast(logits + rival, expert)[0], rival < experts, other=float("-inf")))
        beats = (theirs > _merit(own)) | ((theirs == _merit(own)) & (rival < expert))
        rank += tl.sum(beats.to(tl.int32), 2, keep_dims=True)
    return expert, own, rank


@jit
def store_routing(routing: Routing, token: tl.tensor, expert: tl.tensor, logit: tl.tensor, rank: tl.tensor) -> None:
    picked = rank < routing.top_k
    odds = tl.exp(logit - tl.max(_merit(logit), 1, keep_dims=True))
    total = tl.sum(odds * picked.to(tl.float32) if routing.renormalize else odds, 1, keep_dims=True)
    tl.store(routing.shares + token * routing.top_k + rank, odds / total, picked)
    tl.store(routing.chosen + token * routing.top_k + rank, expert, picked)


@jit
def _merit(logit: tl.tensor) -> tl.tensor:
    """NaN ranks last, so that the chosen experts are still distinct and real. It shows in the shares."""
    return tl.where(logit == logit, logit, float("-inf"))
