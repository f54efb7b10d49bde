"""Attention for sequences with any number of new tokens, whose keys and values are in the cache already."""

from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from moeforge.triton_ops.launching import HOPPER, await_inputs, capability, jit, launch, padded, tiles
from moeforge.triton_ops.online_softmax import LEAST_TILE, Softmax, empty_softmax, load_entries, take_in
from moeforge.triton_ops.paged_cache import Batch, PagedCache

TILE_ELEMENTS = 8192


class Lanes(NamedTuple):
    """Where a program's queries stand."""

    sequence: tl.tensor
    kv_head: tl.tensor
    positions: tl.tensor  # [lanes, 1]
    end: tl.tensor  # one past the last position


def prefill_attention(query: Tensor, batch: Batch, cache: PagedCache, scale: float, window: int | None) -> Tensor:
    """Each of the queries [N, H*S] attends to the last `window` entries, up to its own. `scale` is to base 2."""
    sequences, channels = len(batch.page_table), max(LEAST_TILE, padded(cache.head_size))
    group = query.shape[1] // (cache.kv_heads * cache.head_size)
    slot_tile = min(64, cache.page_size, max(LEAST_TILE, TILE_ELEMENTS // channels))
    if capability() == HOPPER:
        lane_tile, warps = 2 * slot_tile, 8
    else:  # without Hopper's matrix instructions the keys pass through registers, and a larger tile spills
        lane_tile, slot_tile, warps = slot_tile, max(LEAST_TILE, slot_tile // 2), 4
    out = torch.empty_like(query)
    launch(
        _prefill_attention,
        (sequences * cache.kv_heads, tiles(len(query) * group, lane_tile)),
        *(query, batch, cache, out, scale, window, group, lane_tile, slot_tile, channels),
        num_warps=warps,
        num_stages=3,
    )
    return out


@jit
def _prefill_attention(
    query: tl.tensor,
    batch: Batch,
    cache: PagedCache,
    out: tl.tensor,
    scale: tl.constexpr,
    window: tl.constexpr,
    group: tl.constexpr,
    lane_tile: tl.constexpr,
    slot_tile: tl.constexpr,
    channels: tl.constexpr,
    overlap: tl.constexpr,
) -> None:
    await_inputs(overlap)
    sequence, kv_head = tl.program_id(0) // cache.kv_heads, tl.program_id(0) % cache.kv_heads
    first_token = tl.load(batch.query_starts + sequence)
    tokens = tl.load(batch.query_starts + sequence + 1) - first_token
    first_lane = (tl.num_programs(1) - 1 - tl.program_id(1)) * lane_tile  # the longest work starts first
    if first_lane >= tokens * group:
        return
    lane = first_lane + tl.arange(0, lane_tile)[:, None]
    token, channel = lane // group, tl.arange(0, channels)[None, :]
    place = ((first_token + token).to(tl.int64) * cache.kv_heads + kv_head) * group + lane % group
    inside = (token < tokens) & (channel < cache.head_size)
    queries = tl.load(query + place * cache.head_size + channel, inside, other=0)

    # Every lane sees all of the tiles from `inner` to `outer`, so only those on either side need a mask.
    past = tl.load(batch.positions + first_token)
    earliest, end = past + first_lane // group, past + tl.minimum(tokens, (first_lane + lane_tile - 1) // group + 1)
    oldest, inner, outer = 0, 0, (earliest + 1) // slot_tile * slot_tile
    softmax, where = empty_softmax(lane_tile, channels), Lanes(sequence, kv_head, past + token, end)
    if window is not None:
        oldest = tl.maximum(0, earliest - window + 1)
        inner = tl.minimum(outer, tl.cdiv(tl.maximum(0, end - window), slot_tile) * slot_tile)
        start = oldest // slot_tile * slot_tile
        softmax = _take_in_edge(softmax, queries, batch, cache, where, oldest, start, inner, scale, window, slot_tile)
    for slot in range(inner, outer, slot_tile):
        keys, values = load_entries(batch, cache, sequence, kv_head, slot, None, slot_tile, channels)
        softmax = take_in(softmax, queries, keys, values, None, scale)
    softmax = _take_in_edge(softmax, queries, batch, cache, where, oldest, outer, end, scale, window, slot_tile)
    tl.store(out + place * cache.head_size + channel, softmax.mixed * (1 / softmax.total)[:, None], inside)


@jit
def _take_in_edge(
    softmax: Softmax,
    queries: tl.tensor,
    batch: Batch,
    cache: PagedCache,
    where: Lanes,
    oldest: tl.tensor,
    start: tl.tensor,
    stop: tl.tensor,
    scale: tl.constexpr,
    window: tl.constexpr,
    slot_tile: tl.constexpr,
) -> Softmax:
    """The tiles from `start` to `stop`. Slots before `oldest`, or from `end` on, may hold anything."""
    sequence, kv_head, position, end = where
    for first in range(start, stop, slot_tile):
        slot = first + tl.arange(0, slot_tile)
        live = (slot >= oldest) & (slot < end)
        keys, values = load_entries(batch, cache, sequence, kv_head, first, live, slot_tile, queries.shape[1])
        visible = slot[None, :] <= position
        if window is not None:
            visible &= slot[None, :] > position - window
        softmax = take_in(softmax, queries, keys, values, visible, scale)
    return softmax
