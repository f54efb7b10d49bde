"""Projections become 8-bit MatMulNBits, and the embeddings share the format."""

import onnx_ir as ir

from moeforge.engines.cpu.weight_format import INT8_ACTIVATIONS, add_quantized
from moeforge.engines.graph_edits import add_node, inputs, integers, lazy_weight, projections, replace
from moeforge.engines.quantize import BLOCK_SIZES, block_size

BITS = 8  # at int4 too: these weights are few, and far more sensitive than the experts'


def quantize_projections(model: ir.Model) -> list[str]:
    refused = set()
    for node, x, weight in projections(model):
        outputs, width = lazy_weight(weight).shape.numpy()
        if (block := block_size(width)) is None:
            refused.add(width)
            continue
        (product,) = add_node(
            node,
            "com.microsoft::MatMulNBits",
            [x, *add_quantized(model, str(weight.name), lazy_weight(weight), BITS, block)],
            K=width,
            N=outputs,
            bits=BITS,
            block_size=block,
            accuracy_level=INT8_ACTIVATIONS,
        )
        replace(node.outputs[0], product)
    return [
        f"Projections from width {width} stay in float32: it is not a multiple of {min(BLOCK_SIZES)}."
        for width in sorted(refused)
    ]


def quantize_embeddings(model: ir.Model) -> None:
    """Tied embeddings are looked up in the head's own codes, so the bundle stores them once."""
    table = model.graph.initializers["embed_tokens.weight"]
    lookup = next(node for node in table.consumers() if node.op_type == "Gather")
    _, width = lazy_weight(table).shape.numpy()
    if (block := block_size(width)) is None:
        return
    ids = inputs(lookup)[1]
    codes, scales = add_quantized(model, str(table.name), lazy_weight(table), BITS, block)
    (its_codes,) = add_node(lookup, "Gather", [codes, ids])  # [B, T, blocks, block]
    (its_scales,) = add_node(lookup, "Gather", [scales, ids])
    (floats,) = add_node(lookup, "Cast", [its_codes], to=ir.DataType.FLOAT)
    (steps,) = add_node(lookup, "Sub", [floats, *add_node(lookup, "Constant", [], value_float=2.0 ** (BITS - 1))])
    (column,) = add_node(lookup, "Unsqueeze", [its_scales, integers(lookup, -1)])
    (blocks,) = add_node(lookup, "Mul", [steps, column])
    (rows,) = add_node(lookup, "Reshape", [blocks, integers(lookup, 0, 0, -1)])
    replace(lookup.outputs[0], rows)
