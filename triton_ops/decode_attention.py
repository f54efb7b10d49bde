"""Attention for one new token in each sequence: norms, rope, the cache update and attention in one kernel.

It reads each length from the GPU's memory, so one CUDA graph serves them all. If there are too few sequences to fill
the GPU, a long one is split along the cache, and the program that finishes last merges the parts.
"""

from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from moeforge.triton_ops.launching import await_inputs, jit, launch, padded, padded_constant, tiles
from moeforge.triton_ops.online_softmax import LEAST_TILE, Softmax, empty_softmax, load_entries, take_in
from moeforge.triton_ops.paged_cache import Batch, PagedCache, cache_offset
from moeforge.triton_ops.rope import Heads, Rope, load_factors, load_operands, load_values, locate_parts, rotate

ENOUGH_PROGRAMS = 256  # two for each multiprocessor of an H100
MOST_SPLITS = 32
LEAST_PART_TILES = 2  # a merge takes longer than a tile
TILE_ELEMENTS = 8192
MERGE_TILE_ELEMENTS = 4096


class Splits(NamedTuple):
    """Where the parts of split sequences wait for their merge."""

    most: int
    least_tiles: int  # in a part
    merged_at_once: int
    parts: Tensor  # [B, H, most, S] float32
    masses: Tensor  # [B, H, most], the logarithm of each part's softmax denominator
    arrivals: Tensor  # how many parts have finished, for each sequence and key head


def arrival_counters(device: torch.device | str) -> Tensor:
    """What `decode_attention` counts in. It leaves them at zero, so they serve all launches on one stream."""
    return torch.zeros(ENOUGH_PROGRAMS, dtype=torch.int32, device=device)


def decode_attention(
    qkv: Tensor, rope: Rope, batch: Batch, cache: PagedCache, scale: float, window: int | None, arrivals: Tensor
) -> Tensor:
    """Token b is the new one of sequence b. `scale` is to base 2."""
    sequences, channels = len(qkv), max(LEAST_TILE, padded(cache.head_size))
    group = rope.heads // cache.kv_heads
    slot_tile = min(64, cache.page_size, max(LEAST_TILE, TILE_ELEMENTS // channels))
    most = min(MOST_SPLITS, padded(tiles(ENOUGH_PROGRAMS, sequences * cache.kv_heads)))
    parts = qkv.new_empty(sequences, rope.heads, most, cache.head_size, dtype=torch.float32)
    at_once = min(most, max(1, MERGE_TILE_ELEMENTS // (padded(group) * channels)))
    splits = Splits(most, LEAST_PART_TILES, at_once, parts, parts.new_empty(parts.shape[:3]), arrivals)
    out = cache.key_pages.new_empty(sequences, rope.heads * cache.head_size)
    launch(
        _decode_attention,
        (sequences * cache.kv_heads, most),
        *(qkv, rope, batch, cache, splits, out, scale, window, max(LEAST_TILE, padded(group)), slot_tile, channels),
        num_warps=8,
        num_stages=2,
        maxnreg=168,  # left to itself, ptxas stops at 128 and spills
    )
    return out


@jit
def _decode_attention(
    qkv: tl.tensor,
    rope: Rope,
    batch: Batch,
    cache: PagedCache,
    splits: Splits,
    out: tl.tensor,
    scale: tl.constexpr,
    window: tl.constexpr,
    lanes: tl.constexpr,
    slot_tile: tl.constexpr,
    channels: tl.constexpr,
    overlap: tl.constexpr,
) -> None:
    """One part of one sequence's past, for the query heads of one key head. The first part also has the new token."""
    sequence, kv_head, split = tl.program_id(0) // cache.kv_heads, tl.program_id(0) % cache.kv_heads, tl.program_id(1)
    group: tl.constexpr = rope.heads // cache.kv_heads
    position = tl.load(batch.positions + sequence)
    oldest = 0 if window is None else tl.maximum(0, position - window + 1)
    first_tile = oldest // slot_tile
    past_tiles = tl.cdiv(position, slot_tile) - first_tile
    span = tl.maximum(splits.least_tiles, tl.cdiv(past_tiles, splits.most))
    count = tl.maximum(1, tl.cdiv(past_tiles, span))
    if (split >= count) | (tl.load(batch.sequences + sequence) < 0):
        await_inputs(overlap)
        return
    start = (first_tile + split * span) * slot_tile
    stop = tl.minimum(position, start + span * slot_tile)
    slot, new_entry = start + tl.arange(0, slot_tile), cache_offset(batch, cache, sequence, kv_head, position)
    live = (slot >= oldest) & (slot < stop)
    keys, values = load_entries(batch, cache, sequence, kv_head, start, live, slot_tile, channels)
    members: tl.constexpr = 1 if group == 1 else lanes
    column = tl.arange(0, channels)[None, :]
    heads = Heads(kv_head * group + tl.minimum(tl.arange(0, members), group - 1)[:, None], column)
    key_head = Heads(kv_head + tl.full((members, 1), 0, tl.int32), column)  # the same shape, so the same layout
    value_head = Heads(kv_head + tl.full((1, 1), 0, tl.int32), column)
    query_factors = load_factors(rope, rope.query_gain, heads, rope.heads, cache.head_size, position)
    key_factors = load_factors(rope, rope.key_gain, key_head, cache.kv_heads, cache.head_size, position)
    await_inputs(overlap)  # only now: the past was written by earlier steps

    sources = locate_parts(qkv, rope, cache, sequence)
    query_operands = load_operands(sources[0], rope, heads, rope.heads, cache.head_size)
    key_operands = load_operands(sources[1], rope, key_head, cache.kv_heads, cache.head_size)
    new_value = load_values(sources[2], rope, value_head, cache.kv_heads, cache.head_size)
    queries = rotate(query_operands, query_factors, rope, rope.heads, cache.head_size)
    new_key = rotate(key_operands, key_factors, rope, cache.kv_heads, cache.head_size)
    queries, new_key, new_value = queries.to(keys.dtype), new_key.to(keys.dtype), new_value.to(keys.dtype)
    new_scores = tl.sum(queries.to(tl.float32) * new_key.to(tl.float32), 1) * scale
    queries = tl.broadcast_to(queries, (lanes, channels))

    softmax = take_in(empty_softmax(lanes, channels), queries, keys, values, live[None, :], scale)
    for first in range(start + slot_tile, stop, slot_tile):
        live = first + tl.arange(0, slot_tile) < stop
        keys, values = load_entries(batch, cache, sequence, kv_head, first, live, slot_tile, channels)
        softmax = take_in(softmax, queries, keys, values, live[None, :], scale)
    peak, total, mixed = _take_in_one(softmax, tl.where(split == 0, new_scores, float("-inf")), new_value)

    if split == 0:
        member = tl.arange(0, members)[:, None]
        tl.store(cache.key_pages + new_entry + column + 0 * member, new_key, (member == 0) & (column < cache.head_size))
        tl.store(cache.value_pages + new_entry + column, new_value, column < cache.head_size)

    lane = tl.arange(0, lanes)[:, None]
    attended, place = mixed * (1 / total)[:, None], tl.program_id(0) * group + lane
    inside = (lane < group) & (column < cache.head_size)
    if count == 1:
        tl.store(out + place * cache.head_size + column, attended, inside)
    elif splits.most > 1:
        part = place * splits.most + split
        tl.store(splits.parts + part * cache.head_size + column, attended, inside)
        tl.store(splits.masses + part, (peak + tl.log2(total))[:, None], lane < group)
        tl.debug_barrier()  # so that the one thread that counts publishes what all of them stored
        if tl.atomic_add(splits.arrivals + tl.program_id(0), 1, sem="acq_rel") == count - 1:
            tl.store(splits.arrivals + tl.program_id(0), 0)
            _merge(splits, count, out, group, cache.head_size, channels)


@jit
def _take_in_one(softmax: Softmax, score: tl.tensor, value: tl.tensor) -> Softmax:
    """`take_in` for one entry, which is too few for a matrix instruction."""
    peak, total, mixed = softmax
    higher = tl.maximum(peak, score)
    odds, fading = tl.exp2(score - higher), tl.exp2(peak - higher)
    return Softmax(higher, total * fading + odds, mixed * fading[:, None] + odds[:, None] * value.to(tl.float32))


@jit
def _merge(
    splits: Splits, count: tl.tensor, out: tl.tensor, group: tl.constexpr, size: tl.constexpr, channels: tl.constexpr
) -> None:
    """In the order of the parts, whichever finished last. The loads skip the L1 cache, which may be stale."""
    member, channel = tl.arange(0, padded_constant(group))[:, None, None], tl.arange(0, channels)[None, None, :]
    place = tl.program_id(0) * group + tl.minimum(member, group - 1)
    every = tl.arange(0, splits.most)[None, :, None]
    masses = tl.load(splits.masses + place * splits.most + every, every < count, float("-inf"), cache_modifier=".cg")
    highest = tl.max(masses, 1, keep_dims=True)
    merged = tl.full((padded_constant(group), 1, channels), 0, tl.float32)
    for first in range(0, count, splits.merged_at_once):
        split = first + tl.arange(0, splits.merged_at_once)[None, :, None]
        part = place * splits.most + split
        mass = tl.load(splits.masses + part, split < count, float("-inf"), cache_modifier=".cg")
        attended = tl.load(
            splits.parts + part * size + channel, (split < count) & (channel < size), 0, cache_modifier=".cg"
        )
        merged += tl.sum(attended * tl.exp2(mass - highest), 1, keep_dims=True)
    tl.store(
        out + place * size + channel, merged / tl.sum(tl.exp2(masses - highest), 1, keep_dims=True), channel < size
    )
