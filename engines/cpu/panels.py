"""Quantised matrices as the CPU kernels read them; runtime/cpu/products.py describes the layout."""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import functional

from moeforge.engines.quantize import quantize
from moeforge.export.lazy_weight import LazyWeight
from moeforge.runtime.cpu.program import LANES

SCALE_TYPE = torch.bfloat16
RAISED = {4: 0x0888, 8: 0}  # flipping these bits adds 8 to the fields that are unsigned


def in_panels(name: str, weight: LazyWeight, bits: int, block: int) -> dict[str, LazyWeight]:
    """The codes and the scales, under the names that engines/unpack.py reads."""
    *experts, rows, width = weight.shape.numpy()
    padding = -rows % LANES
    assert not (experts and padding)
    stem = f"{name}.padded{padding}.panels" if padding else f"{name}.panels"
    whole = LazyWeight(lambda: _whole_panels(weight.pieces()), (*experts, rows + padding, width), torch.float32)
    quantized = quantize(whole, bits, block, SCALE_TYPE)
    panels = (*experts, (rows + padding) // LANES)
    codes = quantized.codes.map(lambda piece: to_words(piece, bits), (*panels, LANES * width * bits // 16), torch.int16)
    scales = quantized.scales.map(
        lambda piece: piece.unflatten(0, (-1, LANES)).mT, (*panels, LANES * width // block), SCALE_TYPE
    )
    return {f"{stem}.int{bits}": codes, f"{stem}.scales": scales}


def to_words(codes: Tensor, bits: int) -> Tensor:
    """int8 [rows, width] -> int16 [panels, lines, LANES, 2]."""
    fields = codes.unflatten(1, (-1, 16 // bits, 2)).short().bitwise_and_(2**bits - 1).unbind(2)
    words = fields[0]
    for field in fields[1:]:
        words = (words << bits).bitwise_or_(field)
    pairs: Tensor = (words ^ RAISED[bits]).contiguous().view(torch.int32)  # moved as one
    return pairs.view(-1, LANES, pairs.shape[1]).mT.contiguous().unsqueeze(-1).view(torch.int16)


def from_words(words: Tensor, bits: int) -> Tensor:
    """The reverse, but to int16."""
    by_row = words.view(torch.int32).transpose(1, 2).contiguous().flatten(0, 1).view(torch.int16) ^ RAISED[bits]
    fields = [((by_row << shift) >> (16 - bits)).view(torch.int32) for shift in range(0, 16, bits)]
    return torch.cat(fields, dim=-1).flatten(1).view(torch.int16)


def _whole_panels(pieces: Iterator[Tensor]) -> Iterator[Tensor]:
    """Cuts the pieces anew at the ends of panels, and fills the last panel with zeros."""
    rest = None
    for piece in pieces:
        rows = piece if rest is None else torch.cat([rest, piece])
        whole = len(rows) - len(rows) % LANES
        rest = rows[whole:] if whole < len(rows) else None
        if whole:
            yield rows[:whole]
    if rest is not None:
        yield functional.pad(rest, (0, 0, 0, LANES - len(rest)))
