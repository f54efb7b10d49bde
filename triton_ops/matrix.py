"""A weight matrix as the kernels read it: floats, or the quantiser's codes with their scales."""

from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from moeforge.triton_ops.launching import await_inputs, jit, launch, padded, tiles, token_tile


class Matrix(NamedTuple):
    """[outputs, width], or one such matrix for each expert. A row's number counts through all experts."""

    stored: Tensor  # [..., outputs, width] of floats or int8; at 4 bits, two signed codes to a byte, the first low
    scales: Tensor | None  # [..., outputs, width / block]
    outputs: int
    width: int
    bits: int  # of a stored weight
    block: int  # weights that share a scale

    @classmethod
    def of_floats(cls, values: Tensor) -> "Matrix":
        return cls(values, None, values.shape[-2], values.shape[-1], bits=8 * values.element_size(), block=1)

    @classmethod
    def of_codes(cls, codes: Tensor, scales: Tensor, bits: int) -> "Matrix":
        assert codes.dtype == torch.int8
        width = codes.shape[-1] * 8 // bits
        return cls(codes, scales, codes.shape[-2], width, bits, block=width // scales.shape[-1])


def dequantize(matrix: Matrix, dtype: torch.dtype, rows: Tensor | None = None) -> Tensor:
    """The matrix as floats, or only those `rows` of it, as a lookup of embeddings takes."""
    count, tile = matrix.outputs if rows is None else len(rows), min(padded(matrix.width), 2048)
    out, row_tile = matrix.stored.new_empty(count, matrix.width, dtype=dtype), token_tile(tile)
    launch(_dequantize, (tiles(count, row_tile), tiles(matrix.width, tile)), matrix, rows, out, count, row_tile, tile)
    return out


@jit
def _dequantize(
    matrix: Matrix,
    wanted: tl.tensor,
    out: tl.tensor,
    tokens: tl.tensor,
    row_tile: tl.constexpr,
    tile: tl.constexpr,
    overlap: tl.constexpr,
) -> None:
    await_inputs(overlap)
    place, start = tl.program_id(0) * row_tile + tl.arange(0, row_tile), tl.program_id(1) * tile
    rows = tl.minimum(place, tokens - 1)
    if wanted is not None:
        rows = tl.maximum(0, tl.load(wanted + rows))  # a step that was queued ahead may be given `NOT_FINITE`
    column = start + tl.arange(0, tile)[None, :]
    inside = (place[:, None] < tokens) & (column < matrix.width)
    tl.store(out + place.to(tl.int64)[:, None] * matrix.width + column, load_weights(matrix, rows, start, tile), inside)


@jit
def load_weights(matrix: Matrix, rows: tl.tensor, start: tl.tensor, tile: tl.constexpr) -> tl.tensor:
    """[rows, tile] from column `start`, and zero past the width. The rows must exist."""
    row = rows.to(tl.int64)[:, None]
    if matrix.scales is None:
        weights = _load_columns(matrix.stored, row, start, matrix.width, tile)
    else:
        packing: tl.constexpr = 8 // matrix.bits
        block: tl.constexpr = matrix.block
        codes = _load_columns(matrix.stored, row, start // packing, matrix.width // packing, tile // packing)
        steps = _as_float(codes.to(tl.int32), matrix.bits)
        if matrix.bits == 4:
            steps = tl.interleave(steps, _as_float(codes.to(tl.int32) >> 4, matrix.bits))
        scale = _load_columns(matrix.scales, row, start // block, matrix.width // block, tile // block)
        by_block = tl.reshape(steps, (rows.shape[0], tile // block, block)) * scale.to(tl.float32)[:, :, None]
        weights = tl.reshape(by_block, (rows.shape[0], tile))
    return weights


@jit
def load_int4_as_bfloat16(matrix: Matrix, rows: tl.tensor, start: tl.tensor, tile: tl.constexpr) -> tl.tensor:
    """`load_weights`, rounded to bfloat16 like the scales. It widens two codes with each instruction."""
    row = rows.to(tl.int64)[:, None]
    codes = _load_columns(matrix.stored, row, start // 2, matrix.width // 2, tile // 2).to(tl.uint8, bitcast=True)
    scale = _load_columns(matrix.scales, row, start // matrix.block, matrix.width // matrix.block, tile // matrix.block)
    # A byte's codes go into the mantissas of two bfloat16 of 128, so that each is 136 more than its code.
    pairs = (codes.to(tl.int32) * 0x1001 & 0x000F000F) ^ 0x43084308
    pairs = tl.inline_asm_elementwise(
        "{ .reg .b32 one, zero, minus136, steps; mov.b32 one, 0x3F803F80; mov.b32 zero, 0x80008000;"
        "mov.b32 minus136, 0xC308C308; fma.rn.bf16x2 steps, $1, one, minus136; fma.rn.bf16x2 $0, steps, $2, zero; }",
        "=r,r,r",
        [
            tl.reshape(pairs, (rows.shape[0], tile // matrix.block, matrix.block // 2)),
            (scale.to(tl.uint16, bitcast=True).to(tl.int32) * 0x10001)[:, :, None],
        ],
        tl.int32,
        is_pure=True,
        pack=1,
    )
    halves = tl.join(pairs.to(tl.int16), (pairs >> 16).to(tl.int16))
    return tl.reshape(halves, (rows.shape[0], tile)).to(tl.bfloat16, bitcast=True)


@jit
def _load_columns(
    values: tl.tensor, row: tl.tensor, start: tl.tensor, width: tl.constexpr, tile: tl.constexpr
) -> tl.tensor:
    column = tl.multiple_of(start, tile) + tl.arange(0, tile)[None, :]
    return load_within(values + row * width + column, column, width, tile)


@jit
def load_within(pointers: tl.tensor, column: tl.tensor, width: tl.constexpr, tile: tl.constexpr) -> tl.tensor:
    """Zero where the column is past the width. Needs no mask if whole tiles make up the width."""
    if width % tile == 0:  # noqa: SIM108
        loaded = tl.load(pointers)
    else:
        loaded = tl.load(pointers, column < width, other=0)
    return loaded


@jit
def _as_float(codes: tl.tensor, bits: tl.constexpr) -> tl.tensor:
    """Sets the low bits into the mantissa of 2^23. The GPU's own conversion is slower than its memory."""
    zero: tl.constexpr = 128 if bits == 8 else 8
    shifted = (codes & (2 * zero - 1)) ^ (0x4B000000 + zero)
    return shifted.to(tl.float32, bitcast=True) - (8388608.0 + zero)
