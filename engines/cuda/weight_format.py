"""Quantised weights as QMoE reads them: unsigned codes around a zero of 2^(bits-1)."""

import onnx_ir as ir
import torch
from torch import Tensor

from moeforge.engines.graph_edits import initializer
from moeforge.engines.quantize import pack, quantize
from moeforge.export.lazy_weight import LazyWeight


def add_quantized(
    model: ir.Model, name: str, weight: LazyWeight, bits: int, block: int, scale_type: torch.dtype
) -> tuple[ir.Value, ir.Value]:
    """Adds the experts' codes and scales."""

    def unsigned(codes: Tensor) -> Tensor:
        return pack(codes.view(torch.uint8) + 2 ** (bits - 1), bits)

    quantized = quantize(weight, bits, block, scale_type)
    *leading, width = weight.shape.numpy()
    shape = (*leading, width * bits // 8)
    return (
        initializer(model, f"{name}.uint{bits}", quantized.codes.map(unsigned, shape, torch.uint8)),
        initializer(model, f"{name}.scales", quantized.scales),
    )
