"""All between the QKV projection and attention: q/k norms, clipping, rope and the cache update."""

from typing import NamedTuple

import triton.language as tl
from torch import Tensor

from moeforge.triton_ops.launching import (
    ROW_TILE_ELEMENTS,
    await_inputs,
    jit,
    launch,
    padded,
    padded_constant,
    tiles,
    token_tile,
)
from moeforge.triton_ops.norm import inverse_rms
from moeforge.triton_ops.paged_cache import Batch, PagedCache, cache_offset


class Rope(NamedTuple):
    """How a layer's projection [N, (H + 2G) * S] becomes its queries, keys and values."""

    heads: int
    cos: Tensor  # [C, S/2]
    sin: Tensor
    query_gain: Tensor | None = None
    key_gain: Tensor | None = None
    by_head: bool = False  # whether each head is normed by itself, with gains of length S
    epsilon: float = 0.0
    clip: float | None = None


class Heads(NamedTuple):
    """The part of a token's queries, keys or values that a program handles, along the last two axes."""

    head: tl.tensor
    channel: tl.tensor


class Factors(NamedTuple):
    """What a rotation takes from the weights. Rope pairs each channel with its partner in the head's other half."""

    cos: tl.tensor
    signed_sin: tl.tensor
    own_gain: tl.tensor
    partner_gain: tl.tensor


class Operands(NamedTuple):
    """What it takes from the projection. All is loaded before anything is summed, so that the loads overlap."""

    own: tl.tensor
    partner: tl.tensor
    normed_together: tl.tensor


def rope_and_cache(qkv: Tensor, rope: Rope, batch: Batch, cache: PagedCache) -> Tensor:
    """Writes the new keys and values to the cache, and returns the queries [N, H*S]."""
    query = cache.key_pages.new_empty(len(qkv), rope.heads * cache.head_size)
    elements = padded(rope.heads) * padded(cache.head_size)
    tile, warps = token_tile(elements), 4 if elements <= ROW_TILE_ELEMENTS else 8
    launch(_rope_and_cache, (tiles(len(qkv), tile), 2), qkv, rope, batch, cache, query, len(qkv), tile, num_warps=warps)
    return query


@jit
def _rope_and_cache(
    qkv: tl.tensor,
    rope: Rope,
    batch: Batch,
    cache: PagedCache,
    query: tl.tensor,
    tokens: tl.tensor,
    token_tile: tl.constexpr,
    overlap: tl.constexpr,
) -> None:
    """The queries of a few tokens, or their keys and values, as [token, head, channel]."""
    await_inputs(overlap)
    token = tl.minimum(tl.program_id(0) * token_tile + tl.arange(0, token_tile), tokens - 1).to(tl.int64)[:, None, None]
    channel = tl.arange(0, padded_constant(cache.head_size))[None, None, :]
    position, sources = tl.load(batch.positions + token), locate_parts(qkv, rope, cache, token)
    if tl.program_id(1) == 0:
        heads = Heads(tl.arange(0, padded_constant(rope.heads))[None, :, None], channel)
        factors = load_factors(rope, rope.query_gain, heads, rope.heads, cache.head_size, position)
        operands = load_operands(sources[0], rope, heads, rope.heads, cache.head_size)
        at = (token * rope.heads + heads.head) * cache.head_size + channel
        queries = rotate(operands, factors, rope, rope.heads, cache.head_size)
        tl.store(query + at, queries, exists(heads, rope.heads, cache.head_size))
    else:
        kv_heads = Heads(tl.arange(0, padded_constant(cache.kv_heads))[None, :, None], channel)
        key_factors = load_factors(rope, rope.key_gain, kv_heads, cache.kv_heads, cache.head_size, position)
        key_operands = load_operands(sources[1], rope, kv_heads, cache.kv_heads, cache.head_size)
        values = load_values(sources[2], rope, kv_heads, cache.kv_heads, cache.head_size)
        sequence = tl.load(batch.sequences + token)
        entry = cache_offset(batch, cache, tl.maximum(sequence, 0), kv_heads.head, position) + channel
        wanted = (sequence >= 0) & exists(kv_heads, cache.kv_heads, cache.head_size)
        tl.store(
            cache.key_pages + entry, rotate(key_operands, key_factors, rope, cache.kv_heads, cache.head_size), wanted
        )
        tl.store(cache.value_pages + entry, values, wanted)


@jit
def locate_parts(qkv: tl.tensor, rope: Rope, cache: PagedCache, token: tl.tensor) -> tl.tuple:
    """Where the token's queries, keys and values begin."""
    queries = qkv + token * (rope.heads + 2 * cache.kv_heads) * cache.head_size
    keys = queries + rope.heads * cache.head_size
    return queries, keys, keys + cache.kv_heads * cache.head_size


@jit
def exists(heads: Heads, count: tl.constexpr, size: tl.constexpr) -> tl.tensor:
    return (heads.head < count) & (heads.channel < size)


@jit
def load_factors(
    rope: Rope, gain: tl.tensor, heads: Heads, count: tl.constexpr, size: tl.constexpr, position: tl.tensor
) -> Factors:
    half: tl.constexpr = size // 2
    angle, _ = tl.broadcast(position * half + heads.channel % half, heads.head)  # one shape, so one layout
    cos, sin = tl.load(rope.cos + angle), tl.load(rope.sin + angle)
    own, partner = 1.0, 1.0
    if gain is not None:
        own, partner = _load_pairs(gain, heads, count, size, 0 if rope.by_head else size)
    return Factors(cos, tl.where(heads.channel < half, -sin, sin), own, partner)


@jit
def load_operands(source: tl.tensor, rope: Rope, heads: Heads, count: tl.constexpr, size: tl.constexpr) -> Operands:
    own, partner = _load_pairs(source, heads, count, size, size)
    normed_together = own
    if rope.query_gain is not None and not rope.by_head:
        column = tl.arange(0, padded_constant(count * size))[None, :]
        normed_together = tl.load(source + column, column < count * size, other=0).to(tl.float32)
    return Operands(own, partner, normed_together)


@jit
def load_values(source: tl.tensor, rope: Rope, heads: Heads, count: tl.constexpr, size: tl.constexpr) -> tl.tensor:
    values = tl.load(source + heads.head * size + heads.channel, exists(heads, count, size), other=0)
    return _clipped(values.to(tl.float32), rope)


@jit
def rotate(operands: Operands, factors: Factors, rope: Rope, count: tl.constexpr, size: tl.constexpr) -> tl.tensor:
    """Norms, clips and rotates. The result is float32, and zero where a head or a channel does not exist."""
    own, partner, together = operands
    if rope.query_gain is not None:
        if rope.by_head or len(together.shape) > 2:
            squares = tl.sum(together * together, -1, keep_dims=True)
        else:  # as a scalar, which unlike a tensor does not impose its layout on the heads
            squares = tl.sum(together * together)
        scale = inverse_rms(squares, size if rope.by_head else count * size, rope.epsilon)
        own, partner = own * factors.own_gain * scale, partner * factors.partner_gain * scale
    return _clipped(own, rope) * factors.cos + _clipped(partner, rope) * factors.signed_sin


@jit
def _load_pairs(
    source: tl.tensor, heads: Heads, count: tl.constexpr, size: tl.constexpr, stride: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    first, inside = source + heads.head * stride, exists(heads, count, size)
    own = tl.load(first + heads.channel, inside, other=0)
    partner = tl.load(first + (heads.channel + size // 2) % size, inside, other=0)
    return own.to(tl.float32), partner.to(tl.float32)


@jit
def _clipped(x: tl.tensor, rope: Rope) -> tl.tensor:
    if rope.clip is not None:
        x = tl.clamp(x, -rope.clip, rope.clip, tl.PropagateNan.ALL)
    return x
