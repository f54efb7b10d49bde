"""Softmax, top-k and renormalisation in one kernel."""

import torch
import triton.language as tl
from torch import Tensor

from moeforge.triton_ops.launching import await_inputs, jit, launch, padded, tiles, token_tile

RIVAL_TILE = 64


def top_k_route(
    logits: Tensor, top_k: int, renormalize: bool, out: tuple[Tensor, Tensor] | None = None
) -> tuple[Tensor, Tensor]:
    """[N, E] -> float32 weights and int32 experts, both [N, K], the best first. The lower index wins a tie."""
    tokens, experts = logits.shape
    weights, chosen = out or (logits.new_empty(tokens, top_k), logits.new_empty(tokens, top_k, dtype=torch.int32))
    rival_tile = min(padded(experts), RIVAL_TILE)
    tile = token_tile(experts * rival_tile)
    launch(
        _route,
        (tiles(tokens, tile),),
        *(logits, weights, chosen, tokens, experts, top_k, bool(renormalize)),
        *(tile, padded(experts), rival_tile),
    )
    return weights, chosen


@jit
def _route(
    logits: tl.tensor,
    weights: tl.tensor,
    chosen: tl.tensor,
    tokens: tl.tensor,
    experts: tl.constexpr,
    top_k: tl.constexpr,
    renormalize: tl.constexpr,
    token_tile: tl.constexpr,
    expert_tile: tl.constexpr,
    rival_tile: tl.constexpr,
    overlap: tl.constexpr,
) -> None:
    """An expert's rank is the number of rivals that beat it, which takes one round where k maxima take k."""
    await_inputs(overlap)
    token = tl.program_id(0) * token_tile + tl.arange(0, token_tile)[:, None, None]
    expert = tl.arange(0, expert_tile)[None, :, None]
    row = logits + tl.minimum(token, tokens - 1) * experts
    own = tl.load(row + expert, expert < experts, other=float("-inf"))
    # NaN ranks last, so that the experts are still distinct and real. It shows in the weights.
    merit = tl.where(own == own, own, float("-inf"))
    rank = tl.full((token_tile, expert_tile, 1), 0, tl.int32)
    for start in range(0, experts, rival_tile):
        rival = start + tl.arange(0, rival_tile)[None, None, :]
        theirs = tl.load(row + rival, rival < experts, other=float("-inf"))
        theirs = tl.where(theirs == theirs, theirs, float("-inf"))
        beats = (theirs > merit) | ((theirs == merit) & (rival < expert))
        rank += tl.sum(beats.to(tl.int32), 2, keep_dims=True)

    picked = (rank < top_k) & (expert < experts)
    odds = tl.exp(own - tl.max(merit, 1, keep_dims=True))
    total = tl.sum(odds * picked.to(tl.float32) if renormalize else odds, 1, keep_dims=True)
    tl.store(weights + token * top_k + rank, odds / total, picked & (token < tokens))
    tl.store(chosen + token * top_k + rank, expert, picked & (token < tokens))
