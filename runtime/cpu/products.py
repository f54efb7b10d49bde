"""Products with quantised matrices, dense or by expert.

Activations are int16 with one scale for each row. Without VNNI that multiplies as fast as int8 does,
and it leaves all but 1/256 of int8's rounding error out.

A matrix is stored in panels of LANES outputs. A line of a panel has two 16-bit words for each output, and
field f of its word j is the code for input 2f + j of the line. Each block of a panel has LANES bfloat16 scales.

At 4 bits, cutting out the fields would take as long as multiplying by them. So a word is only shifted down, which
leaves field f plus 16 times all above it, and the inputs are prepared to cancel that surplus exactly: each has 16 times
the next field's input taken off, and so must be 17 times smaller. The lower three fields hold their code plus 8,
which each block's sum starts by taking back.
"""

import numpy as np
from numpy import float32, int16, int32, uint16
from numpy.typing import NDArray

from moeforge.runtime.backend import Floats
from moeforge.runtime.cpu import tiles
from moeforge.runtime.cpu.numerics import INT16_MAX, round_to_int16, row_address
from moeforge.runtime.cpu.primitives import array_at, inlined, integer, kernel, prefetch
from moeforge.runtime.cpu.program import LANES, NARROW_LIMIT
from moeforge.runtime.cpu.records import Record
from moeforge.runtime.cpu.tiles import Addresses, Tile

LINE_BYTES = 4 * LANES
SCALES_BYTES = 2 * LANES
STREAMS = 4  # a core reads memory a fifth faster from several places at once than from one
READ_AHEAD = 1024

# The rows of a table that sorts a product's work by expert.
INPUTS, OUTPUTS, ENDS, IN_USE = range(4)
Table = NDArray[np.int64]


@kernel
def round_input(address: int, x: Floats, bits: int, block: int) -> None:
    """Writes the int16 codes, their scale, and at 4 bits the int32 that each block's sum starts from."""
    codes = array_at(address, len(x), int16)
    limit = float32(NARROW_LIMIT) if bits == 4 else INT16_MAX
    array_at(address + codes.nbytes, 1, float32)[0] = round_to_int16(codes, x, limit)
    starts = array_at(address + codes.nbytes + 4, len(x) // block if bits == 4 else 0, int32)
    for number in range(len(starts)):
        lower = 0
        for first in range(number * block, (number + 1) * block, 8):
            line = array_at(address + 2 * first, integer(8), int16)
            for i in range(6):
                lower += line[i + 2]
                line[i] -= 16 * line[i + 2]
        starts[number] = -8 * lower


@kernel
def plan_product(product: Record, tokens: int, table: Table) -> int:
    """Fills the table, and returns the number of tasks: each is STREAMS panels of an expert in use."""
    out, x, chosen, fan = product.out, product.a, product.d, product.out.fan
    ends = table[ENDS, : product.experts]
    for expert in range(len(ends)):
        ends[expert] = 0
    for token in range(tokens):
        for rank in range(fan):
            ends[_expert(chosen, token, rank)] += 1

    in_use = start = 0
    for expert in range(len(ends)):
        if ends[expert]:
            table[IN_USE, in_use] = expert
            in_use += 1
        ends[expert], start = start, start + ends[expert]

    for token in range(tokens):
        for rank in range(fan):
            expert, row = _expert(chosen, token, rank), token * fan + rank
            table[INPUTS, ends[expert]] = row_address(x, row if x.fan == fan else token)
            table[OUTPUTS, ends[expert]] = row_address(out, row)
            ends[expert] += 1
    return in_use * _tasks(product)


@kernel
def run_product(product: Record, task: int, table: Table) -> None:
    width, block, bits = product.a.width, product.block, product.bits
    turn, first = divmod(task, _tasks(product))
    expert = table[IN_USE, turn]
    start, end = table[ENDS, expert - 1] if expert else 0, table[ENDS, expert]
    inputs, outputs = table[INPUTS, start:end], table[OUTPUTS, start:end]

    # The panels lie far apart, so that the next task carries on where each ends. The last may be computed twice.
    gap, last = _tasks(product), _panels(product) - 1
    panels = (first, min(first + gap, last), min(first + 2 * gap, last), min(first + 3 * gap, last))
    codes_bytes, scales_bytes = LANES * width * bits // 8, width // block * SCALES_BYTES
    codes = _spaced(product.b.address + expert * (last + 1) * codes_bytes, panels, codes_bytes)
    scales = _spaced(product.c.address + expert * (last + 1) * scales_bytes, panels, scales_bytes)

    # A tile is several rows times one panel, or else the odd row times all the panels.
    even = len(inputs) & ~1
    if even < len(inputs):
        columns = _spaced(outputs[even], panels, 4 * LANES)
        _multiply((inputs[even],), columns, integer(0), codes, scales, width, block, bits)
    for i in range(STREAMS if even else 0):
        _multiply_rows(inputs[:even], outputs, 4 * LANES * panels[i], (codes[i],), (scales[i],), width, block, bits)


@kernel
def look_up(out: Floats, lookup: Record, index: int) -> None:
    """One row of an 8-bit matrix, so that tied embeddings are stored once."""
    blocks = len(out) // lookup.block
    panel, lane = divmod(index, LANES)
    words = array_at(lookup.a.address + panel * LANES * len(out), LANES * len(out) // 2, int16)
    scales = array_at(lookup.b.address + panel * blocks * SCALES_BYTES, LANES * blocks, uint16)
    for i in range(len(out)):
        line, within = divmod(i, 4)
        code = int16(words[2 * (line * LANES + lane) + within % 2] << (within // 2 * 8)) >> 8
        out[i] = code * int32(scales[i // lookup.block * LANES + lane] << 16).view(float32)


@inlined
def _panels(product: Record) -> int:
    return int(-(-product.out.width // LANES))


@inlined
def _tasks(product: Record) -> int:
    """For each expert."""
    return -(-_panels(product) // STREAMS)


@inlined
def _spaced(start: int, at: tuple[int, ...], size: int) -> Addresses:
    return start + at[0] * size, start + at[1] * size, start + at[2] * size, start + at[3] * size


@inlined
def _expert(chosen: Record, token: int, rank: int) -> int:
    """A dense matrix counts as the only expert."""
    return integer(array_at(row_address(chosen, token), chosen.width, int32)[rank]) if chosen.width else 0


@inlined
def _add_field(sums: Tile, inputs: Addresses, codes: Addresses, line: int, field: int, bits: int) -> Tile:
    left, right = (0, 12 - 4 * field) if bits == 4 else (8 * field, 8)
    weights = tiles.load_shifted(codes, line * LINE_BYTES, left, right)
    return tiles.add_pair_products(sums, weights, tiles.spread_pair(inputs, line * (64 // bits) + 4 * field))


@inlined
def _sum_blocks(
    inputs: Addresses, outputs: Addresses, codes: Addresses, scales: Addresses, blocks: int, lines: int, bits: int
) -> Tile:
    total = tiles.zeros(outputs)
    for block in range(blocks):
        sums = tiles.integer_zeros(outputs)
        if bits == 4:
            sums = tiles.add_integer(sums, inputs, blocks * lines * 16 + 4 + 4 * block)
        for line in range(block * lines, (block + 1) * lines):
            if len(codes) == 1:
                prefetch(codes[0] + line * LINE_BYTES + READ_AHEAD)
            # Numba does not unroll a loop over the fields.
            sums = _add_field(sums, inputs, codes, line, integer(0), bits)
            sums = _add_field(sums, inputs, codes, line, integer(1), bits)
            if bits == 4:
                sums = _add_field(sums, inputs, codes, line, integer(2), bits)
                sums = _add_field(sums, inputs, codes, line, integer(3), bits)
        total = tiles.add_product(total, tiles.to_floats(sums), tiles.load_bfloat16(scales, block * SCALES_BYTES))
    return total


@kernel
def _multiply(
    inputs: Addresses,
    outputs: Addresses,
    column: int,
    codes: Addresses,
    scales: Addresses,
    width: int,
    block: int,
    bits: int,
) -> None:
    blocks, lines = width // block, block * bits // 32
    if bits == 4:  # spelled out, so that each is compiled with a constant
        total = _sum_blocks(inputs, outputs, codes, scales, blocks, lines, integer(4))
    else:
        total = _sum_blocks(inputs, outputs, codes, scales, blocks, lines, integer(8))
    tiles.store(outputs, column, tiles.multiply(total, tiles.spread(inputs, 2 * width)))


_multiply_rows = tiles.in_tiles(_multiply)
