"""Moves the matrix products and the cache to 16 bits.

The residual stream, norms, rope and routers stay in float32: they cost little, the square of an
activation of 300 overflows float16, and a rounded router picks other experts.
"""

import onnx_ir as ir
from onnx_ir.tensor_adapters import to_torch_dtype

from moeforge.engines.graph_edits import add_node, inputs, lazy_weight, nodes, producer, projections, replace


def narrow(model: ir.Model, half: ir.DataType) -> None:
    for node, _, weight in list(projections(model)):
        _narrow_weight(weight, half)
        inputs(node)[1].dtype = half
        _narrow_input(node, 0, half)
        _widen_output(node, half)

    table = model.graph.initializers["embed_tokens.weight"]
    _narrow_weight(table, half)
    _widen_output(next(node for node in table.consumers() if node.op_type == "Gather"), half)

    for node in nodes(model, "Experts"):  # its bodies cast for themselves
        for weight in inputs(node)[3:]:
            _narrow_weight(weight, half)
    for node in nodes(model, "KVCacheUpdate"):
        inputs(node)[0].dtype = node.outputs[0].dtype = half
        _narrow_input(node, 1, half)
    for node in nodes(model, "CachedAttention"):
        _narrow_input(node, 0, half)
        _widen_output(node, half)


def _narrow_weight(weight: ir.Value, half: ir.DataType) -> None:
    weight.const_value = lazy_weight(weight).astype(to_torch_dtype(half))
    weight.dtype = half


def _narrow_input(node: ir.Node, index: int, half: ir.DataType) -> None:
    node.replace_input_with(index, *add_node(node, "Cast", [node.inputs[index]], to=half))


def _widen_output(node: ir.Node, half: ir.DataType) -> None:
    (output,) = node.outputs
    (wide,) = add_node(node, "Cast", [None], to=ir.DataType.FLOAT)
    replace(output, wide)
    producer(wide).replace_input_with(0, output)
    output.type = ir.TensorType(half)
