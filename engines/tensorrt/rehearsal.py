"""Runs the graphs that TensorRT compiled on the CPU, so that a gate can check them with no GPU."""

from pathlib import Path

import numpy as np
import onnx_ir as ir
import onnxruntime as ort

from moeforge.engines.graph_edits import add_node, nodes
from moeforge.engines.tensorrt.lower import HALF_TYPES
from moeforge.runtime.bundle import Bundle
from moeforge.runtime.cpu_backend import CpuBackend, open_session, session_options
from moeforge.runtime.weight_file import map_weights


def load_rehearsal(bundle: Bundle, max_rows: int) -> CpuBackend:
    """Float32 arithmetic on the bundle's own 16-bit weights, which stay mapped from its file."""
    plan = bundle.manifest.plan
    half = HALF_TYPES[bundle.manifest.recipe.precision]
    weights = {
        name: ort.OrtValue.ortvalue_from_numpy_with_onnx_type(weight.data.view(np.uint16).reshape(weight.shape), half)
        for name, weight in map_weights(bundle.folder).items()
        if weight.dtype == half.name
    }
    options = session_options(threads=None)
    # The default order widens every layer's weights before it uses the first.
    options.execution_order = ort.ExecutionOrder.PRIORITY_BASED
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.enable_mem_pattern = False
    sessions = {
        graph: open_session(_widened(bundle.folder / graph, set(weights), half), options)
        for graph in (plan.graph, plan.decode_graph)
        if graph
    }
    return CpuBackend(bundle.manifest, sessions, max_rows, weights)


def _widened(graph: Path, weights: set[str], half: ir.DataType) -> bytes:
    """ONNX Runtime's CPU provider has almost no bfloat16 kernels."""
    model = ir.external_data.load_to_model(ir.load(graph))
    for cast in nodes(model, "Cast"):
        if cast.attributes["to"].as_int() == half:
            cast.attributes.add(ir.AttrInt64("to", ir.DataType.FLOAT))
    for value in (*model.graph.inputs, *(output for node in model.graph for output in node.outputs)):
        if value.dtype == half and value.name not in weights:
            value.type = ir.TensorType(ir.DataType.FLOAT)

    for weight in (value for value in model.graph.inputs if value.name in weights):
        for node, index in list(weight.uses()):
            if node.op_type == "Gather":  # its few rows are widened by the cast that follows
                node.outputs[0].type = ir.TensorType(half)
            elif node.op_type != "Shape":
                node.replace_input_with(index, *add_node(node, "Cast", [weight], to=ir.DataType.FLOAT))
    return ir.to_proto(model).SerializeToString()
