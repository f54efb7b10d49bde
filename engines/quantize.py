"""The one quantiser: symmetric rounding, with a scale for each block of a row."""

from dataclasses import dataclass

import torch
from torch import Tensor

from moeforge.export.lazy_weight import LazyWeight

BLOCK_SIZES = (32, 16)
INT8_BLOCK = 64  # on the CPU, where it divides the width


@dataclass(frozen=True)
class Quantized:
    """The weight is `codes * scales`, with each scale repeated `block` times along the last axis."""

    codes: LazyWeight  # int8, one for each weight, from -2^(bits-1) to 2^(bits-1) - 1
    scales: LazyWeight
    bits: int
    block: int


def block_size(*widths: int) -> int | None:
    """The largest block that divides rows of all these widths."""
    return next((block for block in BLOCK_SIZES if all(width % block == 0 for width in widths)), None)


def quantize(weight: LazyWeight, bits: int, block: int, scale_type: torch.dtype = torch.float32) -> Quantized:
    """`scale_type` must have float32's range. The codes are chosen for the scales as it rounds them."""

    def scales(rows: Tensor) -> Tensor:
        return block_scales(rows.float().unflatten(-1, (-1, block)), bits, scale_type)

    def codes(rows: Tensor) -> Tensor:
        blocks = rows.float().unflatten(-1, (-1, block))
        steps = torch.round_(blocks / block_scales(blocks, bits, scale_type).unsqueeze(-1))
        return steps.clamp_(max=2 ** (bits - 1) - 1).to(torch.int8).flatten(-2)

    *leading, width = shape = weight.shape.numpy()
    return Quantized(
        weight.map(codes, shape, torch.int8),
        weight.map(scales, (*leading, width // block), scale_type),
        bits,
        block,
    )


def block_scales(blocks: Tensor, bits: int, scale_type: torch.dtype) -> Tensor:
    if bits == 8:
        scales = blocks.abs().amax(-1) / 127  # TensorRT needs int8 scales to be positive
    else:
        # With 16 levels the spare one at -8 is worth having: a scale of either sign puts the extreme there.
        lowest, highest = blocks.amin(-1), blocks.amax(-1)
        scales = torch.where(highest > -lowest, highest, lowest) / -8
    return scales.where(scales.abs() >= torch.finfo(torch.float32).tiny, 1.0).to(scale_type)


def pack(codes: Tensor, bits: int) -> Tensor:
    """Unsigned codes as bytes. Of two 4-bit codes, the first takes the low half."""
    return codes if bits == 8 else codes[..., 0::2] | (codes[..., 1::2] << 4)


def unpack(packed: Tensor, bits: int) -> Tensor:
    return packed if bits == 8 else torch.stack([packed & 15, packed >> 4], dim=-1).flatten(-2)
