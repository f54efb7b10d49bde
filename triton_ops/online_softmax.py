"""Attention's inner loop: takes in the cache a tile at a time, and keeps a running softmax.

A lane is one token's query in one head. Lanes that share a key head share a program, which reads it once.
Exponents are to base 2.
"""

from typing import NamedTuple

import triton.language as tl

from moeforge.triton_ops.launching import jit
from moeforge.triton_ops.paged_cache import Batch, PagedCache, cache_offset

LEAST_TILE = 16  # of a matrix instruction
NOTHING_YET = tl.constexpr(-1e30)  # a peak that is finite, so that a lane that has seen no key makes no NaN


class Softmax(NamedTuple):
    """Of the entries so far, for each lane."""

    peak: tl.tensor  # the highest score, which the odds are relative to
    total: tl.tensor  # of the odds
    mixed: tl.tensor  # [lanes, channels], the values weighted by their odds


@jit
def empty_softmax(lanes: tl.constexpr, channels: tl.constexpr) -> Softmax:
    peak = tl.full((lanes,), NOTHING_YET, tl.float32)
    return Softmax(peak, tl.full((lanes,), 0, tl.float32), tl.full((lanes, channels), 0, tl.float32))


@jit
def load_entries(
    batch: Batch,
    cache: PagedCache,
    sequence: tl.tensor,
    kv_head: tl.tensor,
    start: tl.tensor,
    live: tl.tensor,
    slot_tile: tl.constexpr,
    channels: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The keys and values from position `start`, which is a multiple of the tile. Zero where a slot is not `live`."""
    channel = tl.arange(0, channels)[None, :]
    at = (
        cache_offset(batch, cache, sequence, kv_head, start)
        + tl.arange(0, slot_tile)[:, None] * cache.head_size
        + channel
    )
    wanted = channel < cache.head_size
    if live is not None:
        wanted &= live[:, None]
    return tl.load(cache.key_pages + at, wanted, other=0), tl.load(cache.value_pages + at, wanted, other=0)


@jit
def take_in(
    softmax: Softmax, queries: tl.tensor, keys: tl.tensor, values: tl.tensor, visible: tl.tensor, scale: tl.constexpr
) -> Softmax:
    """`visible` is [lanes, slots], or None if all are."""
    peak, total, mixed = softmax
    scores = tl.dot(queries, tl.trans(keys)) * scale
    if visible is not None:
        scores = tl.where(visible, scores, float("-inf"))
    higher = tl.maximum(peak, tl.max(scores, 1))
    odds, fading = tl.exp2(scores - higher[:, None]), tl.exp2(peak - higher)
    mixed = tl.dot(odds.to(values.dtype), values, mixed * fading[:, None])
    return Softmax(higher, total * fading + tl.sum(odds, 1), mixed)
