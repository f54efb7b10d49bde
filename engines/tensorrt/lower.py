"""Lowers the traced graph to the standard operators that TensorRT builds well."""

from importlib import resources
from typing import Literal

import onnx_ir as ir
from onnx_ir.passes import common as passes

from moeforge.engines.graph_edits import inputs, nodes, tidy
from moeforge.engines.tensorrt.narrow import narrow
from moeforge.export.trace import define_ops

HALF_TYPES = {"bf16": ir.DataType.BFLOAT16, "fp16": ir.DataType.FLOAT16}


def lower(model: ir.Model, precision: str, context: int) -> None:
    """What both engines share, the weights among it."""
    narrow(model, HALF_TYPES[precision])
    for node in nodes(model, "KVCacheUpdate"):
        # TensorRT updates a cache in place only if its length is static.
        for cache in (inputs(node)[0], node.outputs[0]):
            assert cache.shape is not None
            cache.shape = ir.Shape([*cache.shape[:2], context, cache.shape[3]])
    tidy(model)


def engine_graph(stored: ir.Model, experts: Literal["dense", "sparse"]) -> ir.Model:
    """One engine's graph. Its matrices are inputs, so that the engines share one copy on the GPU."""
    model = stored.clone()
    define_ops(model, resources.files(__package__).joinpath(f"{experts}_experts.onnxtxt").read_text("utf-8"))
    passes.InlinePass()(model)
    passes.RemoveUnusedOpsetsPass()(model)
    for name, weight in list(model.graph.initializers.items()):
        if weight.dtype in HALF_TYPES.values():
            del model.graph.initializers[name]
            weight.const_value = None
            model.graph.inputs.append(weight)
    return model
