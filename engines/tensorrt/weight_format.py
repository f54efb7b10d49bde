"""Stores weights in the forms that TensorRT reads where they lie, without a copy."""

import itertools

import onnx_ir as ir
import torch
from onnx_ir.tensor_adapters import to_torch_dtype

from moeforge.engines.graph_edits import (
    add_node,
    append_node,
    initializer,
    inputs,
    integers,
    lazy_weight,
    nodes,
    projections,
    width,
)
from moeforge.engines.quantize import BLOCK_SIZES, block_size, pack, quantize
from moeforge.export.lazy_weight import LazyWeight
from moeforge.runtime.weight_file import AGAIN

HEAD_MULTIPLE = 8  # rows of 16 bytes


def pad_head(model: ir.Model) -> None:
    """TensorRT pads a head with an odd vocabulary itself, by copying all of it at every step."""
    (product, _, head), logits = list(projections(model))[-1], model.graph.outputs[0]
    weight = lazy_weight(head)
    rows, columns = weight.shape.numpy()
    if not (padding := -rows % HEAD_MULTIPLE):
        return
    zeros = torch.zeros(padding, columns)
    shape = (rows + padding, columns)
    padded = LazyWeight(lambda: itertools.chain(weight.pieces(), [zeros]), shape, weight.torch_dtype)
    head.replace_all_uses_with(initializer(model, f"{head.name}.padded{padding}", padded))

    append_node(logits, "Slice", integers(product, 0), integers(product, rows), integers(product, -1))
    # These are now wider than the trace recorded.
    logits.shape = product.outputs[0].shape = inputs(product)[1].shape = None


def untie_lookup(model: ir.Model) -> None:
    """TensorRT copies an input that it both gathers from and multiplies by, but not two inputs at one address."""
    for table in list(model.graph.inputs):
        if str(table.name).startswith("embed_tokens") and len(table.uses()) > 1:
            again = ir.Value(name=f"{table.name}{AGAIN}", type=table.type, shape=table.shape)
            model.graph.inputs.append(again)
            next(node for node in table.consumers() if node.op_type == "Gather").replace_input_with(0, again)


def widen_one_layer_at_a_time(model: ir.Model) -> None:
    """TensorRT starts with all that needs only weights, and so would hold every layer's experts widened at once.

    Adding a zero that comes from the layer's own routing makes it wait.
    """
    waiting: list[ir.Node] = []
    for node in nodes(model, "Cast", "Experts"):
        if str(inputs(node)[0].name).endswith(".scales"):
            waiting.append(node)
        elif node.op_type == "Experts" and waiting:
            (chosen,) = add_node(waiting[0], "Cast", [inputs(node)[2]], to=ir.DataType.FLOAT)
            (lowest,) = add_node(waiting[0], "ReduceMin", [chosen], keepdims=0)
            (zero,) = add_node(waiting[0], "Min", [lowest, *add_node(waiting[0], "Constant", [], value_float=0.0)])
            while waiting:
                append_node(waiting.pop().outputs[0], "Add", zero)
    model.graph.sort()


def quantize_experts(model: ir.Model, bits: int, half: ir.DataType) -> list[str]:
    """Only the experts: TensorRT would widen a copy of any other matrix before each product."""
    experts = list(nodes(model, "Experts"))
    if not experts:
        return [f"The weights stay at 16 bits: int{bits} on a GPU applies to experts, and this model has none."]
    block = block_size(*(width(weight) for node in experts for weight in inputs(node)[3:]))
    if block is None:
        return [f"The experts stay at 16 bits: their widths are not multiples of {min(BLOCK_SIZES)}."]
    for node, index in itertools.product(experts, (3, 4)):
        node.replace_input_with(index, _dequantized(model, node, inputs(node)[index], bits, block, half))
    return []


def _dequantized(
    model: ir.Model, node: ir.Node, weight: ir.Value, bits: int, block: int, half: ir.DataType
) -> ir.Value:
    """Decode fuses this into its sums. Prefill widens one copy, where other spellings make two or three."""
    scale_type = to_torch_dtype(half) if half == ir.DataType.BFLOAT16 else torch.float32  # fp16's would underflow
    quantized = quantize(lazy_weight(weight), bits, block, scale_type)
    shape = quantized.codes.shape.numpy()
    scales = initializer(model, f"{weight.name}.scales", quantized.scales)
    (wide_scales,) = add_node(node, "Cast", [scales], to=ir.DataType.FLOAT)
    if bits == 4:
        codes = initializer(model, f"{weight.name}.int4", _as_int4(quantized.codes))
        (wide,) = add_node(node, "DequantizeLinear", [codes, wide_scales], axis=2, block_size=block)
    else:
        by_block = quantized.codes.map(lambda rows: rows, (*shape[:2], shape[2] // block, block), torch.int8)
        (steps,) = add_node(node, "Cast", [initializer(model, f"{weight.name}.int8", by_block)], to=ir.DataType.FLOAT)
        (column,) = add_node(node, "Unsqueeze", [wide_scales, integers(node, -1)])
        (blocks,) = add_node(node, "Mul", [steps, column])
        (wide,) = add_node(node, "Reshape", [blocks, integers(node, *shape)])
    return add_node(node, "Cast", [wide], to=half)[0]


def _as_int4(codes: LazyWeight) -> LazyWeight:
    """Written as packed bytes, and described as ONNX's signed 4-bit type, which torch lacks."""
    packed = codes.map(lambda rows: pack(rows.view(torch.uint8) & 15, 4), codes.shape.numpy(), torch.uint8)
    return _Int4Weight(packed.pieces, codes.shape.numpy(), torch.uint8)


class _Int4Weight(LazyWeight):
    dtype = ir.DataType.INT4
