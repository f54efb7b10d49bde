"""The few edits that the lowering passes are made of."""

from collections.abc import Iterator, Sequence

import onnx_ir as ir
import torch
from onnx_ir.passes import common as passes

from moeforge.export.lazy_weight import LazyWeight

SENSITIVE = "sensitive"  # calibration marks the Experts nodes that 4 bits would harm


def nodes(model: ir.Model, *op_types: str) -> Iterator[ir.Node]:
    """The nodes of these types as the pass finds them, whatever it then adds."""
    return iter([node for node in model.graph if node.op_type in op_types])


def inputs(node: ir.Node) -> list[ir.Value]:
    """The node's inputs, none of which is omitted in a traced graph."""
    return [value for value in node.inputs if value is not None]


def producer(value: ir.Value) -> ir.Node:
    node = value.producer()
    assert node is not None, f"{value.name} is not computed by the graph"
    return node


def made_by(value: ir.Value, op_type: str) -> bool:
    node = value.producer()
    return node is not None and node.op_type == op_type


def width(value: ir.Value) -> int:
    """The size of the last axis."""
    size = value.shape[-1] if value.shape is not None else None
    assert isinstance(size, int), f"{value.name} has no fixed width"
    return size


class Calibrated(LazyWeight):
    """The source's weight, with the values to round in its place if it gets 4 bits."""

    def __init__(self, source: LazyWeight, rounded: LazyWeight) -> None:
        super().__init__(source.pieces, source.shape.numpy(), source.torch_dtype)
        self.rounded = rounded

    def astype(self, dtype: torch.dtype) -> "Calibrated":
        return Calibrated(super().astype(dtype), self.rounded)


def lazy_weight(value: ir.Value, bits: int | None = None) -> LazyWeight:
    """`bits` are those that it is about to be quantised to."""
    weight = value.const_value
    assert isinstance(weight, LazyWeight), f"{value.name} is not a weight"
    return weight.rounded if bits == 4 and isinstance(weight, Calibrated) else weight


def expert_bits(experts: ir.Node, wanted: int) -> int:
    return 8 if SENSITIVE in experts.metadata_props else wanted


def projections(model: ir.Model) -> Iterator[tuple[ir.Node, ir.Value, ir.Value]]:
    """The node, input and [outputs, inputs] weight of each `x @ weight.T`, routers aside.

    A router traces to Gemm and stays in float32, since its rounding changes which experts run.
    """
    for node in nodes(model, "MatMul"):
        x, transposed = inputs(node)
        if made_by(transposed, "Transpose") and (weight := inputs(producer(transposed))[0]).is_initializer():
            yield node, x, weight


def embedding_lookup(model: ir.Model) -> ir.Node:
    """The graph's first Gather."""
    return next(nodes(model, "Gather"))


def initializer(model: ir.Model, name: str, tensor: ir.TensorProtocol) -> ir.Value:
    """Adds an initializer, unless one of that name is there already."""
    if name not in model.graph.initializers:
        value = ir.Value(
            name=name, shape=ir.Shape(tensor.shape.numpy()), type=ir.TensorType(tensor.dtype), const_value=tensor
        )
        model.graph.register_initializer(value)
    return model.graph.initializers[name]


def add_node(
    before: ir.Node,
    op_type: str,
    node_inputs: Sequence[ir.Value | None],
    *,
    outputs: int = 1,
    **attributes: int | float | str | Sequence[int] | ir.TensorProtocol,
) -> Sequence[ir.Value]:
    """Inserts a node and returns its outputs. `op_type` may start with "domain::"."""
    domain, _, name = op_type.rpartition("::")
    node = ir.node(name, node_inputs, attributes, domain=domain, num_outputs=outputs)
    before.prepend(node)
    return node.outputs


def integers(before: ir.Node, *values: int) -> ir.Value:
    """A constant list, such as axes or a shape."""
    return add_node(before, "Constant", [], value_ints=values)[0]


def replace(old: ir.Value, new: ir.Value) -> None:
    """`new` takes over the uses, name, type and shape of `old`. Its producer is left for dead."""
    new.type, new.shape = old.type, old.shape
    old.name, new.name = new.name, old.name
    old.replace_all_uses_with(new, replace_graph_outputs=True)


def append_node(value: ir.Value, op_type: str, *operands: ir.Value, **attributes: int) -> None:
    """Puts a node between `value` and all that uses it."""
    (result,) = add_node(producer(value), op_type, [None, *operands], **attributes)
    replace(value, result)
    producer(result).replace_input_with(0, value)


def take_as_inputs(model: ir.Model) -> None:
    """Turns the stored weights into inputs, but for the few and small ones that stay in float32."""
    for name, weight in list(model.graph.initializers.items()):
        large = weight.dtype != ir.DataType.FLOAT or name.endswith(".scales")
        if large and weight.dtype != ir.DataType.INT64:
            del model.graph.initializers[name]
            weight.const_value = None
            model.graph.inputs.append(weight)


def tidy(model: ir.Model) -> None:
    """Drops what the passes left for dead."""
    model.graph.sort()
    passes.RemoveUnusedNodesPass()(model)
    passes.RemoveUnusedFunctionsPass()(model)
