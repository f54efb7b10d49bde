"""All between the QKV projection and attention, in one kernel: q/k norms, clipping, rope and the cache update."""

import triton.language as tl
from torch import Tensor

from moeforge.triton_ops.launching import await_inputs, jit, launch, padded, tiles, token_tile


def rope_and_cache(
    qkv: Tensor,
    keys: Tensor,
    values: Tensor,
    past_lengths: Tensor,
    cos: Tensor,
    sin: Tensor,
    query_gain: Tensor | None = None,
    key_gain: Tensor | None = None,
    *,
    epsilon: float = 0.0,
    clip: float | None = None,
) -> Tensor:
    """Takes [N, (H + 2G) * S], writes after each row's past in the caches [B, G, C, S], and returns queries [N, H*S].

    A gain of length S norms each head by itself, and a longer one the whole projection.
    """
    tokens, (rows, kv_heads, capacity, head_size) = len(qkv), keys.shape
    heads = qkv.shape[1] // head_size - 2 * kv_heads
    query = keys.new_empty(tokens, heads * head_size)
    by_head = query_gain is not None and len(query_gain) == head_size
    tile = token_tile(padded(heads) * padded(head_size))
    launch(
        _rope_and_cache,
        (tiles(tokens // rows, tile) * rows, 3),
        *(qkv, query, keys, values, past_lengths, cos, sin, query_gain, key_gain, tokens // rows),
        *(by_head, epsilon, clip, heads, kv_heads, head_size, capacity),
        *(tile, padded(heads), padded(kv_heads), padded(head_size // 2)),
    )
    return query


@jit
def _rope_and_cache(
    qkv: tl.tensor,
    query: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    past_lengths: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    query_gain: tl.tensor,
    key_gain: tl.tensor,
    tokens: tl.tensor,
    by_head: tl.constexpr,
    epsilon: tl.constexpr,
    clip: tl.constexpr,
    heads: tl.constexpr,
    kv_heads: tl.constexpr,
    head_size: tl.constexpr,
    capacity: tl.constexpr,
    token_tile: tl.constexpr,
    head_tile: tl.constexpr,
    kv_head_tile: tl.constexpr,
    tile: tl.constexpr,
    overlap: tl.constexpr,
) -> None:
    """The queries, the keys or the values of a few of one row's `tokens`, as [token, head, channel]."""
    await_inputs(overlap)
    row_tiles = (tokens + token_tile - 1) // token_tile
    row = (tl.program_id(0) // row_tiles).to(tl.int64)
    token = tl.program_id(0) % row_tiles * token_tile + tl.arange(0, token_tile)[:, None, None]
    position = tl.load(past_lengths + row) + token
    channel = tl.arange(0, tile)[None, None, :]
    live = (token < tokens) & (channel < head_size // 2)
    source = qkv + (row * tokens + token) * (heads + 2 * kv_heads) * head_size
    angle = position * (head_size // 2) + channel
    turn = tl.load(cos + angle, live, other=0), tl.load(sin + angle, live, other=0)

    head, kv_head = tl.arange(0, head_tile)[None, :, None], tl.arange(0, kv_head_tile)[None, :, None]
    slot = ((row * kv_heads + kv_head) * capacity + position) * head_size
    if tl.program_id(1) == 0:
        place = query + ((row * tokens + token) * heads + head) * head_size
        _transfer(source, place, head, channel, live, turn, query_gain, by_head, epsilon, clip, heads, head_size)
    elif tl.program_id(1) == 1:
        key = source + heads * head_size
        _transfer(key, keys + slot, kv_head, channel, live, turn, key_gain, by_head, epsilon, clip, kv_heads, head_size)
    else:
        value = source + (heads + kv_heads) * head_size
        _transfer(value, values + slot, kv_head, channel, live, None, None, by_head, epsilon, clip, kv_heads, head_size)


@jit
def _transfer(
    source: tl.tensor,
    destination: tl.tensor,
    head: tl.tensor,
    channel: tl.tensor,
    live: tl.tensor,
    turn: tl.tensor,
    gain: tl.tensor,
    by_head: tl.constexpr,
    epsilon: tl.constexpr,
    clip: tl.constexpr,
    heads: tl.constexpr,
    head_size: tl.constexpr,
) -> None:
    """Norms, clips and turns what it moves. Rope pairs each channel of a head's low half with one of its high half."""
    half: tl.constexpr = head_size // 2
    inside = live & (head < heads)
    low = tl.load(source + head * head_size + channel, inside, other=0).to(tl.float32)
    high = tl.load(source + head * head_size + channel + half, inside, other=0).to(tl.float32)
    if gain is not None:
        mean_square = tl.sum(low * low + high * high, 2, keep_dims=True) / head_size
        gains = gain + channel + head * (0 if by_head else head_size)
        if not by_head:
            mean_square = tl.sum(mean_square, 1, keep_dims=True) / heads
        scale, real = tl.rsqrt(mean_square + epsilon), (head < heads) & (channel < half)
        low *= scale * tl.load(gains, real, other=0)
        high *= scale * tl.load(gains + half, real, other=0)
    if clip is not None:
        low = tl.clamp(low, -clip, clip, tl.PropagateNan.ALL)
        high = tl.clamp(high, -clip, clip, tl.PropagateNan.ALL)
    if turn is not None:
        cos, sin = turn
        low, high = low * cos - high * sin, high * cos + low * sin
    tl.store(destination + channel, low, inside)
    tl.store(destination + channel + half, high, inside)
