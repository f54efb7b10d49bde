"""The KV cache, and attention over its live part.

For each head, the cache has a float32 scale for each position and then pages of LANES positions in int16.
A page of keys is [channel, position]. A page of values is [channel // LANES, position, channel % LANES].
"""

import numpy as np
from numpy import float32, int16, int64

from moeforge.runtime.backend import Floats
from moeforge.runtime.cpu import tiles
from moeforge.runtime.cpu.numerics import INT16_MAX, exponentiate, round_to_int16, row_address
from moeforge.runtime.cpu.primitives import array_at, inlined, integer, kernel
from moeforge.runtime.cpu.program import LANES
from moeforge.runtime.cpu.records import Record, Records
from moeforge.runtime.cpu.tiles import ROWS, Addresses


def head_layout(context: int, head_size: int) -> np.dtype[np.void]:
    pages, channels = -(-context // LANES), -(-head_size // LANES) * LANES
    return np.dtype([("scales", float32, (pages, LANES)), ("codes", int16, (pages, channels * LANES))])


def scratch_bytes(context: int, head_size: int) -> int:
    """For each thread: three addresses, the scores and the result of each row of a tile."""
    return ROWS * (3 * 8 + 4 * (context + head_size + 2 * LANES))


@kernel
def store(update: Record, x: Floats, token: Record, as_key: bool, scratch: int) -> None:
    size = update.head_size
    rounded = array_at(scratch, size, int16)
    page, slot = divmod(token.position, LANES)
    for head in range(len(x) // size):
        scales, pages = _head(update.out, token.row, head, size)
        scales[token.position] = round_to_int16(rounded, x[head * size :][:size], INT16_MAX)
        codes = array_at(pages + page * _page_bytes(size), _page_bytes(size) // 2, int16)
        if as_key:
            for channel in range(size):
                codes[channel * LANES + slot] = rounded[channel]
        else:
            for channel in range(size):
                codes[(channel // LANES * LANES + slot) * LANES + channel % LANES] = rounded[channel]


@kernel
def plan_attention(attention: Record, rows: int, length: int) -> int:
    """A task is a tile of the queries that read one head of one row's cache. Each row has `length` new tokens."""
    return int(rows * attention.b.width // attention.head_size * _tiles(attention, length))


@kernel
def run_attention(attention: Record, task: int, tokens: Records, length: int, scratch: int) -> None:
    out, query, size = attention.out, attention.a, attention.head_size
    group = query.width // attention.b.width
    rest, tile = divmod(task, _tiles(attention, length))
    row, head = divmod(rest, attention.b.width // size)
    first, count = tile * ROWS, min(ROWS, length * group - tile * ROWS)
    opening: Record = tokens[row * length]
    key_scales, keys = _head(attention.b, opening.row, head, size)
    value_scales, values = _head(attention.c, opening.row, head, size)

    # The pages that any of the tile's queries can see.
    first_page = max(0, opening.position + first // group + 1 - attention.window) // LANES
    pages = (opening.position + (first + count - 1) // group) // LANES + 1 - first_page
    skipped, span, channels = first_page * LANES, pages * LANES, _page_bytes(size) // (2 * LANES)

    addresses = array_at(scratch, 3 * ROWS, int64)
    queries, scores, results = addresses[:count], addresses[ROWS:][:count], addresses[2 * ROWS :][:count]
    for i in range(count):
        token, member = divmod(first + i, group)
        queries[i] = row_address(query, row * length + token) + 4 * size * (head * group + member)
        results[i] = scratch + addresses.nbytes + 4 * i * (channels + span)
        scores[i] = results[i] + 4 * channels

    _score(queries, scores, keys + first_page * _page_bytes(size), pages, size)
    for i in range(count):
        end = opening.position + (first + i) // group + 1
        start = max(0, end - attention.window)
        weights = array_at(scores[i], span, float32)
        _clear(weights[: start - skipped])
        _softmax(weights[start - skipped : end - skipped], key_scales[start:], value_scales[start:], attention.scale)
        _clear(weights[end - skipped :])
        _clear(array_at(results[i], channels, float32))
    _blend(scores, results, values + first_page * _page_bytes(size), pages, channels)

    for i in range(count):
        token, member = divmod(first + i, group)
        target = array_at(row_address(out, row * length + token) + 4 * size * (head * group + member), size, float32)
        for channel, value in enumerate(array_at(results[i], size, float32)):
            target[channel] = value


@inlined
def _tiles(attention: Record, length: int) -> int:
    return int(-(-length * (attention.a.width // attention.b.width) // ROWS))


@inlined
def _page_bytes(size: int) -> int:
    return 2 * LANES * (-(-size // LANES) * LANES)


@inlined
def _head(cache: Record, row: int, head: int, size: int) -> tuple[Floats, int]:
    """Its scales, and the address of its first page."""
    head_bytes = cache.stride // (cache.width // size)
    positions = LANES * head_bytes // (4 * LANES + _page_bytes(size))
    start = row_address(cache, row) + head * head_bytes
    return array_at(start, positions, float32), start + 4 * positions


@kernel
def _clear(x: Floats) -> None:
    for i in range(len(x)):
        x[i] = 0


@kernel
def _softmax(scores: Floats, key_scales: Floats, value_scales: Floats, scale: float32) -> None:
    """Takes products with the keys' codes, and leaves the weights for the values' codes."""
    for i in range(len(scores)):
        scores[i] *= key_scales[i] * scale
    share = float32(1) / exponentiate(scores)
    for i in range(len(scores)):
        scores[i] *= value_scales[i] * share


@inlined
def _accumulate(total: tiles.Tile, inputs: Addresses, offset: int, codes: int, count: int) -> tiles.Tile:
    """Adds `count` inputs, each times its own LANES codes."""
    for i in range(count):
        total = tiles.add_product(total, tiles.spread(inputs, offset + 4 * i), tiles.load_int16(codes, 2 * LANES * i))
    return total


@tiles.in_tiles
@kernel
def _score(queries: Addresses, scores: Addresses, keys: int, pages: int, size: int) -> None:
    for page in range(pages):
        total = _accumulate(tiles.zeros(queries), queries, integer(0), keys + page * _page_bytes(size), size)
        tiles.store(scores, 4 * LANES * page, total)


@tiles.in_tiles
@kernel
def _blend(weights: Addresses, results: Addresses, values: int, pages: int, channels: int) -> None:
    for page in range(pages):
        for offset in range(0, 4 * channels, 4 * LANES):
            total = _accumulate(tiles.load(results, offset), weights, 4 * LANES * page, values, integer(LANES))
            tiles.store(results, offset, total)
            values += 2 * LANES * LANES
