"""Quantises the experts for a GPU, and stores them as our own kernels take them."""

from collections.abc import Callable

import onnx_ir as ir
import torch

from moeforge.engines.graph_edits import expert_bits, initializer, inputs, lazy_weight, nodes, width
from moeforge.engines.quantize import BLOCK_SIZES, Quantized, block_size, pack, quantize
from moeforge.export.lazy_weight import LazyWeight

MATRICES = (3, 4)  # among the inputs of Experts

# Puts a quantised matrix in the place of one input of an Experts node.
Attach = Callable[[ir.Model, ir.Node, int, Quantized], None]


def quantize_experts(model: ir.Model, bits: int | None, half: ir.DataType, attach: Attach) -> list[str]:
    """Only the experts, which are nearly all of the weights. Returns notes on what stays at 16 bits."""
    if bits is None:
        return []
    experts = list(nodes(model, "Experts"))
    if not experts:
        return [f"The weights stay at 16 bits: int{bits} on a GPU applies to experts, and this model has none."]
    block = block_size(*(width(inputs(node)[index]) for node in experts for index in MATRICES))
    if block is None:
        return [f"The experts stay at 16 bits: their widths are not multiples of {min(BLOCK_SIZES)}."]
    for node in experts:
        for index in MATRICES:
            weight = lazy_weight(inputs(node)[index], bits)
            attach(model, node, index, quantize(weight, expert_bits(node, bits), block, scale_type(half)))
    return []


def scale_type(half: ir.DataType) -> torch.dtype:
    return torch.bfloat16 if half == ir.DataType.BFLOAT16 else torch.float32  # fp16's would underflow


def attach_for_kernels(model: ir.Model, node: ir.Node, index: int, quantized: Quantized) -> None:
    """The codes take the matrix's place, and their scales become the node's last input."""
    name, count = inputs(node)[index].name, len(node.inputs)
    node.replace_input_with(index, initializer(model, f"{name}.int{quantized.bits}", packed_codes(quantized)))
    node.resize_inputs(count + 1)
    node.replace_input_with(count, initializer(model, f"{name}.scales", quantized.scales))


def packed_codes(quantized: Quantized) -> LazyWeight:
    """Signed bytes, each of one 8-bit code or of two 4-bit codes."""
    bits, (*leading, codes) = quantized.bits, quantized.codes.shape.numpy()
    return quantized.codes.map(
        lambda rows: pack(rows.view(torch.uint8) & (2**bits - 1), bits).view(torch.int8),
        (*leading, codes * bits // 8),
        torch.int8,
    )
