"""Lowers the traced graph to the standard operators that TensorRT builds well."""

from functools import partial
from importlib import resources
from typing import Literal

import onnx_ir as ir
from onnx_ir.passes import common as passes

from moeforge.engines.gpu_experts import attach_for_kernels, quantize_experts
from moeforge.engines.graph_edits import add_node, inputs, integers, nodes, replace, take_as_inputs, tidy
from moeforge.engines.job import Job
from moeforge.engines.narrow import half_type, narrow, narrow_input
from moeforge.engines.targets import EXPERT_BITS
from moeforge.engines.tensorrt.weight_format import (
    attach_dequantized,
    pad_head,
    untie_lookup,
    widen_one_layer_at_a_time,
)
from moeforge.export.trace import define_ops
from moeforge.runtime.gpu_backend import capacity

Form = Literal["dense", "sparse"]
PLUGIN_DOMAIN = "moeforge.plugins"


def lower(model: ir.Model, job: Job) -> list[str]:
    """What both engines share, the weights among it. Returns notes on where it left the fast path."""
    half = half_type(job.half)
    _sum_float32_products(model)
    narrow(model, half)
    pad_head(model)
    # Only the experts: TensorRT would widen a copy of any other matrix before each product.
    attach = attach_for_kernels if job.experts == "plugin" else partial(attach_dequantized, half)
    notes = quantize_experts(model, EXPERT_BITS.get(job.precision), half, attach)
    if job.experts == "plugin":
        _call_plugins(model, half)
    for node in nodes(model, "KVCacheUpdate"):
        # TensorRT updates a cache in place only if its length is static.
        for cache in (inputs(node)[0], node.outputs[0]):
            assert cache.shape is not None
            cache.shape = ir.Shape([*cache.shape[:2], capacity(job.dimensions.context), cache.shape[3]])
    tidy(model)
    return notes


def engine_graph(stored: ir.Model, experts: Form) -> ir.Model:
    """One engine's graph. Its matrices are inputs, so that the engines share one copy on the GPU."""
    model = stored.clone()
    if experts == "dense":
        widen_one_layer_at_a_time(model)
    spell_out(model, experts)
    take_as_inputs(model)
    untie_lookup(model)
    return ir.external_data.load_to_model(model)  # the small rest: ONNX readers distrust a file that bundles share


def spell_out(model: ir.Model, experts: Form) -> None:
    """Replaces each custom op with standard operators, none of which has a shape that depends on data."""
    define_ops(model, resources.files(__package__).joinpath(f"{experts}_experts.onnxtxt").read_text("utf-8"))
    passes.InlinePass()(model)
    passes.RemoveUnusedOpsetsPass()(model)


def _call_plugins(model: ir.Model, half: ir.DataType) -> None:
    """Those of runtime/triton_plugins.py. In a domain with no function bodies, so that the nodes are not inlined."""
    for node in nodes(model, "TopKRoute", "Experts"):
        node.domain, model.opset_imports[PLUGIN_DOMAIN] = PLUGIN_DOMAIN, 1
        node.attributes.add(ir.AttrString("plugin_namespace", "moeforge"))
        if node.op_type == "TopKRoute":
            node.outputs[1].type = ir.TensorType(ir.DataType.INT32)
        else:
            narrow_input(node, 0, half)
            node.op_type = "QuantizedExperts" if len(node.inputs) > 5 else "Experts"
            node.resize_outputs(4)  # the rest is the kernels' working memory
            for index, room in enumerate(node.outputs[1:]):
                room.name = f"{node.outputs[0].name}.room{index}"


def _sum_float32_products(model: ir.Model) -> None:
    """The routers' and the probes', which are small. TensorRT-RTX has no float32 matrix product for sm75."""
    for node in nodes(model, "Gemm", "MatMul"):
        x, matrix = inputs(node)
        if matrix.is_initializer():
            across, along = (-2, -1) if node.op_type == "Gemm" else (-1, -2)  # a router's matrix is transposed
            (spread,) = add_node(node, "Unsqueeze", [x, integers(node, across)])
            (terms,) = add_node(node, "Mul", [spread, matrix])
            replace(node.outputs[0], *add_node(node, "ReduceSum", [terms, integers(node, along)], keepdims=0))
