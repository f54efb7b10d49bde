"""The custom ops, as the decoder calls them. They exist only while tracing; ops.onnxtxt defines them.

Shape letters are those of decoder.py.
"""

import torch
from torch import Tensor
from torch.onnx.ops import symbolic, symbolic_multi_out


def top_k_route(logits: Tensor, top_k: int, renormalize: bool) -> tuple[Tensor, Tensor]:
    """[N, E] -> the weights and the indices of each token's experts, both [N, K]."""
    shape = (logits.shape[0], top_k)
    weights, chosen = symbolic_multi_out(
        "moeforge::TopKRoute",
        (logits,),
        {"top_k": top_k, "renormalize": int(renormalize)},
        dtypes=(logits.dtype, torch.int64),
        shapes=(shape, shape),
        version=1,
    )
    return weights, chosen


def experts(x: Tensor, weights: Tensor, chosen: Tensor, gate_up: Tensor, down: Tensor) -> Tensor:
    """[N, D] -> the weighted sum of each token's chosen experts, [N, D]."""
    inputs = (x, weights, chosen, gate_up, down)
    return symbolic("moeforge::Experts", inputs, dtype=x.dtype, shape=x.shape, version=1)


def kv_cache_update(cache: Tensor, new: Tensor, past_lengths: Tensor) -> Tensor:
    """Writes `new` [B, T, G*S] into `cache` [B, G, C, S], after each row's past."""
    inputs = (cache, new, past_lengths)
    return symbolic("moeforge::KVCacheUpdate", inputs, dtype=cache.dtype, shape=cache.shape, version=1)


def cached_attention(
    query: Tensor, keys: Tensor, values: Tensor, positions: Tensor, scale: float, window: int
) -> Tensor:
    """`query` [B, T, H*S] attends to the last `window` cache entries up to its own position."""
    return symbolic(
        "moeforge::CachedAttention",
        (query, keys, values, positions),
        {"scale": float(scale), "window": window},
        dtype=query.dtype,
        shape=query.shape,
        version=1,
    )
