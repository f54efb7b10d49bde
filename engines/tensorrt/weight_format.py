"""Stores weights in the forms that TensorRT reads where they lie, without a copy."""

import itertools

import onnx_ir as ir
import torch

from moeforge.engines.gpu_experts import packed_codes
from moeforge.engines.graph_edits import (
    add_node,
    append_node,
    initializer,
    inputs,
    integers,
    lazy_weight,
    nodes,
    projections,
)
from moeforge.engines.quantize import Quantized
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


def attach_dequantized(half: ir.DataType, model: ir.Model, node: ir.Node, index: int, quantized: Quantized) -> None:
    """Decode fuses this into its sums. Prefill widens one copy, where other spellings make two or three."""
    name, shape, block = inputs(node)[index].name, quantized.codes.shape.numpy(), quantized.block
    scales = initializer(model, f"{name}.scales", quantized.scales)
    (wide_scales,) = add_node(node, "Cast", [scales], to=ir.DataType.FLOAT)
    if quantized.bits == 4:
        codes = initializer(model, f"{name}.int4", _Int4Weight(packed_codes(quantized).pieces, shape, torch.int8))
        (wide,) = add_node(node, "DequantizeLinear", [codes, wide_scales], axis=2, block_size=block)
    else:
        by_block = quantized.codes.map(lambda rows: rows, (*shape[:2], shape[2] // block, block), torch.int8)
        (steps,) = add_node(node, "Cast", [initializer(model, f"{name}.int8", by_block)], to=ir.DataType.FLOAT)
        (column,) = add_node(node, "Unsqueeze", [wide_scales, integers(node, -1)])
        (blocks,) = add_node(node, "Mul", [steps, column])
        (wide,) = add_node(node, "Reshape", [blocks, integers(node, *shape)])
    node.replace_input_with(index, *add_node(node, "Cast", [wide], to=half))


class _Int4Weight(LazyWeight):
    """Written as packed bytes, and described as ONNX's signed 4-bit type, which torch lacks."""

    dtype = ir.DataType.INT4
