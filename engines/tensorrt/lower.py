"""Lowers the traced graph to the standard operators that TensorRT builds well."""

from importlib import resources
from typing import Literal

import onnx_ir as ir
from onnx_ir.passes import common as passes

from moeforge.engines.graph_edits import add_node, inputs, integers, nodes, replace, take_as_inputs, tidy
from moeforge.engines.job import Job
from moeforge.engines.narrow import half_type, narrow
from moeforge.engines.targets import EXPERT_BITS
from moeforge.engines.tensorrt.weight_format import pad_head, quantize_experts, untie_lookup, widen_one_layer_at_a_time
from moeforge.export.trace import define_ops
from moeforge.runtime.gpu_backend import capacity

Form = Literal["dense", "sparse"]


def lower(model: ir.Model, job: Job) -> list[str]:
    """What both engines share, the weights among it. Returns notes on where it left the fast path."""
    half = half_type(job.half)
    _sum_float32_products(model)
    narrow(model, half)
    pad_head(model)
    notes = quantize_experts(model, EXPERT_BITS[job.precision], half) if job.precision in EXPERT_BITS else []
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


def _sum_float32_products(model: ir.Model) -> None:
    """The routers' and the probes', which are small. TensorRT-RTX has no float32 matrix product for sm75."""
    for node in nodes(model, "Gemm", "MatMul"):
        x, matrix = inputs(node)
        if matrix.is_initializer():
            across, along = (-2, -1) if node.op_type == "Gemm" else (-1, -2)  # a router's matrix is transposed
            (spread,) = add_node(node, "Unsqueeze", [x, integers(node, across)])
            (terms,) = add_node(node, "Mul", [spread, matrix])
            replace(node.outputs[0], *add_node(node, "ReduceSum", [terms, integers(node, along)], keepdims=0))
