"""Moves the matrix products and the cache to 16 bits.

The residual stream, norms, rope and routers stay in float32: they cost little, the square of an
activation of 300 overflows float16, and a rounded router picks other experts.
"""

import onnx_ir as ir
from onnx_ir.tensor_adapters import to_torch_dtype

from moeforge.engines.graph_edits import (
    add_node,
    append_node,
    embedding_lookup,
    inputs,
    lazy_weight,
    nodes,
    projections,
)
from moeforge.runtime.manifest import HALF_TYPES


def half_type(half: str) -> ir.DataType:
    return ir.DataType[HALF_TYPES[half]]


def narrow(model: ir.Model, half: ir.DataType) -> None:
    for node, _, weight in list(projections(model)):
        narrow_weight(weight, half)
        inputs(node)[1].type = ir.TensorType(half)
        narrow_input(node, 0, half)
        widen_output(node, half)

    lookup = embedding_lookup(model)
    narrow_weight(inputs(lookup)[0], half)
    widen_output(lookup, half)

    for node in nodes(model, "Experts"):  # its bodies cast for themselves
        for weight in inputs(node)[3:]:
            narrow_weight(weight, half)
    for node in nodes(model, "KVCacheUpdate"):
        inputs(node)[0].type = node.outputs[0].type = ir.TensorType(half)
        narrow_input(node, 1, half)
    for node in nodes(model, "CachedAttention"):
        narrow_input(node, 0, half)
        widen_output(node, half)


def narrow_weight(weight: ir.Value, half: ir.DataType) -> None:
    weight.const_value = lazy_weight(weight).astype(to_torch_dtype(half))
    weight.type = ir.TensorType(half)  # a new type, since clones of the trace share the old one


def narrow_input(node: ir.Node, index: int, half: ir.DataType) -> None:
    node.replace_input_with(index, *add_node(node, "Cast", [node.inputs[index]], to=half))


def widen_output(node: ir.Node, half: ir.DataType) -> None:
    append_node(node.outputs[0], "Cast", to=ir.DataType.FLOAT)
    node.outputs[0].type = ir.TensorType(half)
