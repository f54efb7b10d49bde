"""Attention over the live part of the cache.

The kernel reads each row's length from the GPU's memory, so one CUDA graph serves every length.
Too few rows to fill the GPU are split along the cache, and a second kernel merges the parts.
"""

import math

import torch
import triton.language as tl
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from moeforge.triton_ops.launching import HOPPER, await_inputs, capability, jit, launch, padded, tiles, token_tile

ENOUGH_PROGRAMS = 256  # two for each multiprocessor of an H100
MOST_SPLITS = 32
LEAST_TILE = 16  # of a matrix instruction
TILE_ELEMENTS = 8192
# Not cuDNN's, which makes a new plan for each length of prompt.
TORCH_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def prompt_attention(query: Tensor, keys: Tensor, values: Tensor, scale: float) -> Tensor:
    """PyTorch's own, for rows with no past whose tokens all lie within the window."""
    rows, _, _, head_size = keys.shape
    tokens = len(query) // rows
    by_head = query.view(rows, tokens, -1, head_size).transpose(1, 2)
    with sdpa_kernel(TORCH_KERNELS):
        attended = functional.scaled_dot_product_attention(
            by_head, keys[:, :, :tokens], values[:, :, :tokens], is_causal=True, scale=scale, enable_gqa=True
        )
    return attended.transpose(1, 2).contiguous().view_as(query)


def cached_attention(
    query: Tensor, keys: Tensor, values: Tensor, past_lengths: Tensor, scale: float, window: int
) -> Tensor:
    """Each of the queries [N, H*S] attends to the last `window` entries of [B, G, C, S], up to its own position."""
    rows, kv_heads, capacity, head_size = keys.shape
    tokens, heads = len(query) // rows, query.shape[1] // head_size
    group, tile = heads // kv_heads, max(LEAST_TILE, padded(head_size))
    slot_tile = min(64, max(LEAST_TILE, TILE_ELEMENTS // tile))
    if tokens == 1:
        wanted = min(MOST_SPLITS, tiles(ENOUGH_PROGRAMS, rows * kv_heads), tiles(min(capacity, window), slot_tile))
        lane_tile, warps, splits = LEAST_TILE, 4, padded(wanted)
    elif capability() == HOPPER:
        lane_tile, warps, splits = 2 * slot_tile, 8, 1
    else:  # without Hopper's matrix instructions the keys pass through registers, and a larger tile spills
        lane_tile, slot_tile, warps, splits = slot_tile, max(LEAST_TILE, slot_tile // 2), 4, 1

    out, lanes = torch.empty_like(query), len(query) * heads
    parts = query.new_empty(lanes, splits, head_size, dtype=torch.float32) if splits > 1 else out
    masses = query.new_empty(lanes, splits, dtype=torch.float32) if splits > 1 else None
    launch(
        _attend,
        (rows * kv_heads, tiles(tokens * group, lane_tile), splits),
        *(query, keys, values, past_lengths, parts, masses, tokens, scale * math.log2(math.e), window),
        *(kv_heads, group, head_size, capacity, splits, lane_tile, slot_tile, tile),
        num_warps=warps,
        num_stages=3,
    )
    if splits > 1:
        at_once = token_tile(splits * tile)
        launch(_merge, (tiles(lanes, at_once),), parts, masses, out, lanes, splits, head_size, at_once, tile)
    return out


@jit
def _attend(
    query: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    past_lengths: tl.tensor,
    parts: tl.tensor,
    masses: tl.tensor,
    tokens: tl.tensor,
    scale: tl.constexpr,
    window: tl.constexpr,
    kv_heads: tl.constexpr,
    group: tl.constexpr,
    head_size: tl.constexpr,
    capacity: tl.constexpr,
    splits: tl.constexpr,
    lane_tile: tl.constexpr,
    slot_tile: tl.constexpr,
    tile: tl.constexpr,
    overlap: tl.constexpr,
) -> None:
    """A lane is one token's query in one head. Those that share a key head share a program, which reads it once.

    Exponents are to base 2. A part's mass is the logarithm of its softmax's denominator.
    """
    await_inputs(overlap)
    row, kv_head, split = tl.program_id(0) // kv_heads, tl.program_id(0) % kv_heads, tl.program_id(2)
    first_lane = (tl.num_programs(1) - 1 - tl.program_id(1)) * lane_tile  # the longest work starts first
    lane = first_lane + tl.arange(0, lane_tile)[:, None]
    token, channel = lane // group, tl.arange(0, tile)[None, :]
    place = ((row * tokens + token) * kv_heads + kv_head) * group + lane % group
    inside = (token < tokens) & (channel < head_size)
    queries = tl.load(query + place * head_size + channel, inside, other=0)

    past = tl.load(past_lengths + row).to(tl.int32)
    oldest = tl.maximum(0, past + first_lane // group - window + 1)
    end = past + tl.minimum(tokens, (first_lane + lane_tile - 1) // group + 1)
    span = (end - oldest + splits * slot_tile - 1) // (splits * slot_tile) * slot_tile
    stop = tl.minimum(end, oldest + (split + 1) * span)
    cache = tl.program_id(0).to(tl.int64) * capacity * head_size

    peak = tl.full((lane_tile,), -1e30, tl.float32)  # finite, so that a lane that has seen nothing yet makes no NaN
    total = tl.full((lane_tile,), 0, tl.float32)
    mixed = tl.full((lane_tile, tile), 0, tl.float32)
    for start in range(oldest + split * span, stop, slot_tile):
        slot = start + tl.arange(0, slot_tile)
        entry = cache + slot[:, None] * head_size + channel
        written = (slot[:, None] < stop) & (channel < head_size)
        scores = tl.dot(queries, tl.trans(tl.load(keys + entry, written, other=0))) * scale
        age = past + token - slot[None, :]
        scores = tl.where((age >= 0) & (age < window), scores, float("-inf"))
        higher = tl.maximum(peak, tl.max(scores, 1))
        odds, fading = tl.exp2(scores - higher[:, None]), tl.exp2(peak - higher)
        entries = tl.load(values + entry, written, other=0)
        mixed = tl.dot(odds.to(entries.dtype), entries, mixed * fading[:, None])
        total, peak = total * fading + tl.sum(odds, 1), higher

    total = tl.where(total == 0, 1.0, total)[:, None]
    tl.store(parts + (place * splits + split) * head_size + channel, mixed / total, inside)
    if splits > 1:
        tl.store(masses + place * splits + split, peak[:, None] + tl.log2(total), token < tokens)


@jit
def _merge(
    parts: tl.tensor,
    masses: tl.tensor,
    out: tl.tensor,
    lanes: tl.tensor,
    splits: tl.constexpr,
    head_size: tl.constexpr,
    lane_tile: tl.constexpr,
    tile: tl.constexpr,
    overlap: tl.constexpr,
) -> None:
    await_inputs(overlap)
    lane = tl.program_id(0) * lane_tile + tl.arange(0, lane_tile)[:, None, None]
    part, channel = lane * splits + tl.arange(0, splits)[None, :, None], tl.arange(0, tile)[None, None, :]
    inside = (lane < lanes) & (channel < head_size)
    attended = tl.load(parts + part * head_size + channel, inside, other=0)
    mass = tl.load(masses + part, lane < lanes, other=0)
    odds = tl.exp2(mass - tl.max(mass, 1, keep_dims=True))
    merged = tl.sum(attended * odds, 1, keep_dims=True) / tl.sum(odds, 1, keep_dims=True)
    tl.store(out + lane * head_size + channel, merged, inside)
