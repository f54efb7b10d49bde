"""A tile of a matrix times one token's vector, which is what decoding spends its time on.

Reading the weights takes longer than the arithmetic. So a program asks for its whole tile at once, and does so before
it waits for the vector if it can. Loading and multiplying are separate functions for that reason.
"""

from typing import NamedTuple

import triton.language as tl

from moeforge.triton_ops.launching import jit, padded
from moeforge.triton_ops.matrix import Matrix
from moeforge.triton_ops.tuning import MatvecTiling

MOST_COLUMNS = 8192  # of a tile. The vector's share of them stays in registers


class Shape(NamedTuple):
    """Of a tile, in weights. It takes `columns` from each of `parts` matrices that stand side by side."""

    rows: int
    columns: int
    parts: int


class Tile(NamedTuple):
    stored: tl.tensor  # floats, or 32-bit words of codes
    scales: tl.tensor  # of each run of codes that one thread loads; unused for floats
    pointers: tl.tensor  # to what is stored


def tile_shape(matrix: Matrix, tiling: MatvecTiling, parts: int = 1) -> Shape:
    """Whole rows, unless they are very wide. At least two, since a gate and its value belong together."""
    columns = min(padded(matrix.width), max(matrix.block, MOST_COLUMNS // padded(parts)))
    rows = 8 * tiling.tile_bytes // (padded(parts) * columns * matrix.bits)
    return Shape(max(2, min(rows, padded(matrix.outputs))), columns, padded(parts))


@jit
def load_tile(matrix: Matrix, shape: Shape, rows: tl.tensor, start: tl.tensor, experts: tl.tuple = None) -> Tile:
    """These `rows` from column `start`: of the one matrix, or of the `experts` side by side."""
    if matrix.scales is None:
        place, inside = _locate(matrix, shape, rows, start, experts, 1, 1)
        pointers = matrix.stored + place
        scales = place
    else:
        run: tl.constexpr = min(matrix.block, 128 // matrix.bits)
        scale_place, has_scale = _locate(matrix, shape, rows, start, experts, run, matrix.block // run)
        # Told that they are unaligned, Triton gives each thread the scales of its own runs, and no others.
        scale_pointers = tl.max_contiguous(tl.multiple_of(matrix.scales + scale_place, (1, 1)), (1, 2))
        scales = _load(scale_pointers, has_scale, matrix.width % shape.columns)
        place, inside = _locate(matrix, shape, rows, start, experts, 32 // matrix.bits, 1)
        pointers = matrix.stored.to(tl.pointer_type(tl.int32)) + place
    return Tile(_load(pointers, inside, matrix.width % shape.columns), scales, pointers)


@jit
def _locate(
    matrix: Matrix,
    shape: Shape,
    rows: tl.tensor,
    start: tl.tensor,
    experts: tl.tuple,
    weights_per_lane: tl.constexpr,
    lanes_per_item: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Where a tile's floats, words of codes or scales lie, and which of them are within the width."""
    lanes: tl.constexpr = shape.columns // weights_per_lane
    width: tl.constexpr = matrix.width // (weights_per_lane * lanes_per_item)
    column = (start // shape.columns * lanes + tl.arange(0, shape.parts * lanes)[None, :] % lanes) // lanes_per_item
    row = rows.to(tl.int64)[:, None]
    if experts is not None:
        row += by_part(experts, lanes, shape.parts) * matrix.outputs
    return row * width + column, column < width


@jit
def by_part(each: tl.tuple, lanes: tl.constexpr, parts: tl.constexpr) -> tl.tensor:
    """[1, parts * lanes], with a part's own number in all of its lanes. Spare parts get the last."""
    part = tl.arange(0, parts * lanes)[None, :] // lanes
    spread = tl.full((1, parts * lanes), 0, each[0].dtype) + each[0]
    for index in tl.static_range(1, len(each)):
        spread = tl.where(part >= index, each[index], spread)
    return spread


@jit
def _load(pointers: tl.tensor, inside: tl.tensor, ragged: tl.constexpr) -> tl.tensor:
    if ragged:  # noqa: SIM108
        loaded = tl.load(pointers, inside, other=0)
    else:
        loaded = tl.load(pointers)
    return loaded


@jit
def multiply_tile(matrix: Matrix, tile: Tile, x: tl.tensor) -> tl.tensor:
    """The sum along each row of the tile times `x`, which is [1, columns] in float32 and zero past the width."""
    # Where two loads' layouts meet, Triton converts the earlier one through shared memory. This load reads nothing,
    # and is here so that the vector is converted and not the tile.
    never = tl.full((1, 1), 0, tl.int32) > tl.program_id(0)
    values, scales = tl.load(tile.pointers, never, other=tile.stored), tile.scales
    if matrix.scales is None:
        sums = tl.sum(values.to(tl.float32) * x, 1)
    else:
        # The bits of a small integer n, read as a float, are the subnormal number n * 2^-149, and the GPU multiplies
        # those at full speed. So a code costs one AND and one FMA. `x` makes up for where in its word the code lies.
        bits: tl.constexpr = matrix.bits
        runs: tl.constexpr = scales.shape[1]
        run: tl.constexpr = x.shape[1] // runs
        place = tl.arange(0, x.shape[1])[None, :] * bits % 16
        boosted = x * ((127 + 90 - place) << 23).to(tl.float32, bitcast=True)  # by 2^(90 - place)
        products = _unsigned_codes(values, bits).to(tl.float32, bitcast=True) * boosted
        by_run = tl.sum(tl.reshape(products, (values.shape[0], runs, run)), 2) * 2.0**59
        zeros = tl.sum(tl.reshape(x, (1, runs, run)), 2) * (128 if bits == 8 else 8)
        sums = tl.sum((by_run - zeros) * scales.to(tl.float32), 1)
    return sums


@jit
def _unsigned_codes(words: tl.tensor, bits: tl.constexpr) -> tl.tensor:
    """Each code plus 2^(bits-1), left where it lies in its half of the word."""
    if bits == 8:
        low = words ^ -0x7F7F7F80  # 0x80808080
        halves = tl.interleave(low, low >> 16)
        codes = tl.interleave(halves & 0xFF, halves & 0xFF00)
    else:
        low = words ^ -0x77777778  # 0x88888888
        halves = tl.interleave(low, low >> 16)
        codes = tl.interleave(
            tl.interleave(halves & 0xF, halves & 0xF00), tl.interleave(halves & 0xF0, halves & 0xF000)
        )
    return codes
