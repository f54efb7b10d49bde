"""The experts' matrices as the kernels read them: floats, or the quantiser's codes with their scales."""

from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from moeforge.triton_ops.launching import jit


class Matrices(NamedTuple):
    """One [outputs, width] matrix for each expert."""

    values: Tensor  # [E, outputs, width] of floats or int8; at 4 bits, two signed codes to a byte, the first low
    scales: Tensor | None  # [E, outputs, width / block]
    width: int
    bits: int  # 0 for floats
    block: int

    @classmethod
    def of(cls, values: Tensor, scales: Tensor | None, width: int) -> "Matrices":
        if scales is None:
            return cls(values, None, width, bits=0, block=1)
        assert values.dtype == torch.int8
        return cls(values, scales, width, bits=8 * values.shape[2] // width, block=width // scales.shape[2])

    @property
    def outputs(self) -> int:
        return self.values.shape[1]


@jit
def load_weights(
    values: tl.tensor,
    scales: tl.tensor,
    width: tl.constexpr,
    bits: tl.constexpr,
    block: tl.constexpr,
    rows: tl.tensor,
    start: tl.tensor,
    tile: tl.constexpr,
) -> tl.tensor:
    """[rows, tile] from column `start`, and zero past the width. Rows count through all experts, and must exist."""
    row = rows.to(tl.int64)[:, None]
    if bits == 0:
        weights = _load_columns(values, row, start, width, tile)
    else:
        packing: tl.constexpr = 8 // bits
        codes = _load_columns(values, row, start // packing, width // packing, tile // packing).to(tl.int32)
        steps = _as_float(codes, bits)
        if bits == 4:
            steps = tl.interleave(steps, _as_float(codes >> 4, bits))
        scale = _load_columns(scales, row, start // block, width // block, tile // block).to(tl.float32)
        by_block = tl.reshape(steps, (rows.shape[0], tile // block, block)) * scale[:, :, None]
        weights = tl.reshape(by_block, (rows.shape[0], tile))
    return weights


@jit
def swiglu(both: tl.tensor) -> tl.tensor:
    """Along the last axis, of length 2, lie the gate and then the value that it opens."""
    gate, up = tl.split(both)
    return gate / (1 + tl.exp(-gate)) * up


@jit
def _load_columns(
    matrix: tl.tensor, row: tl.tensor, start: tl.tensor, width: tl.constexpr, tile: tl.constexpr
) -> tl.tensor:
    column = tl.multiple_of(start, tile) + tl.arange(0, tile)[None, :]
    if width % tile == 0:
        loaded = tl.load(matrix + row * width + column)
    else:
        loaded = tl.load(matrix + row * width + column, column < width, other=0)
    return loaded


@jit
def _as_float(codes: tl.tensor, bits: tl.constexpr) -> tl.tensor:
    """Sets the low bits into the mantissa of 2^23. The GPU's own conversion is slower than its memory."""
    zero: tl.constexpr = 1 << (bits - 1)
    shifted = (codes & (2 * zero - 1)) ^ (0x4B000000 + zero)
    return shifted.to(tl.float32, bitcast=True) - (8388608.0 + zero)
